"""The quotas that are nearest to their limits."""

from django.db.models import F, Q
from django.db.models.functions import Coalesce, NullIf

from dashboard.pages.live import Context
from dashboard.pages.quotas import QuotaRow, quota_rows
from dashboard.wall.panels import MOST_ROWS
from dashboard.wall.scope import Scope
from fleet.models import Quota
from fleet.people import Actor, Role

_ONLOOKER = Actor(0, "", Role.VIEWER)


def quotas_panel(scope: Scope) -> Context:
    measured = Q(limit__gt=0, used__isnull=False) | Q(remaining__isnull=False)
    limiting = Quota.objects.filter(measured, provider__in=scope.names, unlimited=False)
    share = (F("used") + Coalesce("reserved", 0.0)) / NullIf("limit", 0.0)
    quotas = list(limiting.order_by(share.desc(nulls_last=True), "pk")[:MOST_ROWS])
    rows = [_row(scope, *pair) for pair in zip(quotas, quota_rows(_ONLOOKER, quotas, scope.sources), strict=True)]
    return {"rows": rows, "total": limiting.count(), "empty": not rows}


def _row(scope: Scope, quota: Quota, row: QuotaRow) -> Context:
    provider = scope.names[quota.provider_id]
    # A title can hold a name too, as in "GPUs in PROJECT".
    title, about = (
        (f"One {quota.scope}", provider) if scope.hide_names else (quota.subject, f"{quota.title} · {provider}")
    )
    return {
        "title": title,
        "about": about,
        "percent": None if quota.share is None else int(min(999, 100 * quota.share + 1e-9)),  # 100 only when spent
        "left": quota.left,
        "unit": "GPU" if (quota.left, quota.unit) == (1, "GPUs") else quota.unit,
        "tone": row.tone,
        "bar": row.bar,
        "stale": row.stale,
    }
