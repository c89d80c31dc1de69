"""Open alerts, as facts. Those about machines join the facts that are read from the fleet itself."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from dashboard.alerts.checks.findings import Detail
from dashboard.alerts.kinds import KINDS
from dashboard.alerts.models import TOPIC, Alert
from dashboard.attention.facts import Caption, Fact, OpenAlert, Readers, mark, subject_of_job
from dashboard.links import link
from fleet.cache import shared
from fleet.providers.utils.text import counted

AlertKey = tuple[str, str]  # its kind and key

_STEPS = {
    "idle": "Check it",
    "deadline": "Get more time",
    "late": "See what to do",
    "never_starts": "See why",
    "quota": "See the quota",
    "budget": "See the budget",
    "provider_stale": "See the provider",
}
_COLUMNS = (
    *("pk", "kind", "key", "severity", "title", "anonymous_title", "detail", "detail_time", "detail_time_index"),
    *("path", "provider", "node", "job", "job__provider", "job__owner", "job__project", "job__sweep", "gpus"),
    *("raised_at", "unknown", "acknowledged_by", "silenced_until", "clear_since"),
)


@shared(TOPIC)
def _open_rows() -> list[Any]:
    return list(Alert.objects.open().order_by("pk").values_list(*_COLUMNS, named=True))


@shared(TOPIC)
def machine_alerts() -> dict[AlertKey, OpenAlert]:
    return {(row.kind, row.key): _state(row) for row in _open_rows() if not KINDS[row.kind].personal}


def alerts_among(*keys: AlertKey) -> tuple[OpenAlert, ...]:
    known = machine_alerts()
    return tuple(known[key] for key in dict.fromkeys(keys) if key in known)


@shared(TOPIC)
def machine_alert_facts() -> list[Fact]:
    """Those that the fleet's state cannot speak for: heat has a threshold, and the rest have no current data."""
    rows = (row for row in _open_rows() if not KINDS[row.kind].personal and not row.clear_since)
    return [_fact(row, Readers.EVERYONE) for row in rows if row.unknown or row.kind == "overheating"]


@shared(TOPIC)
def work_alert_facts() -> list[Fact]:
    """One whose condition is clear only waits to be resolved, and needs nobody."""
    rows = [row for row in _open_rows() if KINDS[row.kind].personal and not row.clear_since]
    people = defaultdict(list)
    for alert, user in _owners() if rows else ():
        people[alert].append(user)
    return [_fact(row, Readers.OWNERS, tuple(people[row.pk])) for row in rows]


def _owners() -> Iterator[tuple[int, int]]:
    links = Alert.people.through.objects.filter(alert__in=Alert.objects.open()).order_by("pk")
    return iter(links.values_list("alert", "user"))


@lru_cache(maxsize=4096)
def _job_page(pk: int) -> str:
    """Making thousands of addresses anew would be half the cost of reading the alerts."""
    return link("job", pk)


def _state(row: Any) -> OpenAlert:
    job = (row.job__provider, row.job__owner, row.job__project) if row.job else None
    return OpenAlert(row.pk, row.acknowledged_by, row.silenced_until, job)


def _fact(row: Any, readers: Readers, people: tuple[int, ...] = ()) -> Fact:
    subject, path = f"alert-{row.pk}", row.path
    if row.job:  # its page has the button that suits the reader
        subject, path = subject_of_job(row.job, row.job__sweep), _job_page(row.job)
    elif row.node:
        subject, path = f"node-{row.node}", link("node", row.node)
    at = row.detail_time_index if row.detail_time else len(row.detail)
    waiting = (
        f" The jobs that wait for it ask for {counted(row.gpus, 'GPU')}." if row.kind == "quota" and row.gpus else ""
    )
    return Fact(
        subject=subject,
        part=row.job,
        kind=row.kind,
        severity=row.severity,
        title=row.title,
        detail=Detail(row.detail[:at], row.detail_time, row.detail[at:] + waiting),
        anonymous=Caption(row.anonymous_title),
        path=path,
        step=_STEPS.get(row.kind, "See the node"),
        gpus=row.gpus,
        since=row.raised_at,
        provider_id=row.provider,
        readers=readers,
        people=people,
        stale=row.unknown,
        alerts=(_state(row),),
        marks=(mark("alert", row.pk, row.severity),),
    )
