"""The GPU-hours of the last week, as far as the token may see: by class, by project, and its owner's own."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from fleet.providers.dhbw import wire
from fleet.providers.dhbw.api import UNNAMED_OWNER, DhbwApi
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, Records, read_where_allowed, suppress_absent
from fleet.providers.reports import QuotaListing, QuotaReport
from fleet.providers.utils.text import clean

DAYS = 7
COLUMNS = ("GPU class", "Capacity", "Workspaces", "Inference", "Occupancy", "Hours waited", "Most waiting")
_USED = QuotaReport(
    key="", subject="", scope="project", title="GPU-hours used", unit="GPU-hours", window=f"the last {DAYS} days"
)


def hours_listing(api: DhbwApi) -> QuotaListing:
    today = datetime.now(UTC).date()
    # Both are given, since the usage report's own period ends yesterday.
    period = {"from": str(today - timedelta(days=DAYS - 1)), "to": str(today)}
    reports, complete = _overseen(api, period)
    own = _own(api, period)
    if own is None and not reports:
        raise ProviderError(Cause.NOT_OFFERED, f"{api.title} reports no GPU-hours to this token.")
    classes = defaultdict(list)
    for hour in (hour for report in reports for hour in report.hours or ()):
        classes[hour.gpu_class].append(hour)
    totals = [_total(name, classes[name]) for name in sorted(classes)]
    api.facts["hours"] = {**period, "rows": [_row(total) for total in totals]}
    quotas = [
        replace(
            _USED,
            key=f"hours:class/{total.gpu_class}",
            subject=total.gpu_class,
            scope="GPU class",
            title="GPU-hours held by workspaces, of its capacity",
            limit=total.capacity,
            used=total.workspace_hours,
        )
        for total in totals
        if total.capacity
    ]
    for project, used in _by_project(share for report in reports for share in report.people or ()).items():
        quotas.append(replace(_USED, key=f"hours:project/{project}", subject=project, project=project, used=used))
    mine = replace(_USED, subject=api.me.email or UNNAMED_OWNER, scope="user", members=(api.me.email,))
    for project, used in _by_project(own or ()).items():
        title = f"GPU-hours used in {project}"
        quotas.append(replace(mine, key=f"hours:own/{project}", title=title, project=project, used=used))
    return QuotaListing(quotas=quotas, complete=complete and own is not None)


def _overseen(api: DhbwApi, period: Mapping[str, str]) -> tuple[list[wire.GpuHours], bool]:
    """The reports that the token may read, and whether it got them all."""

    def read(slug: str | None) -> wire.GpuHours:
        return api.get("/v1/workspaces/gpu-hours", wire.GpuHours, {**period, "project": slug})

    slugs: list[str | None] = [None]
    projects = Records[wire.Project](complete=api.me.is_admin)
    if not api.me.is_admin:
        with suppress_absent():
            projects = api.projects()
        slugs = [project.slug for project in projects.items if project.role == "manager"]
    reports, refusals = read_where_allowed(read, slugs)
    return reports, projects.complete and not refusals


def _own(api: DhbwApi, period: Mapping[str, str]) -> list[wire.Share] | None:
    try:
        return api.get("/v1/workspaces/usage/me", wire.Usage, period).entries or []
    except ProviderError as error:
        if error.cause in ABSENT:
            return None
        raise


def _by_project(shares: Iterable[wire.Share]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for share in shares:
        totals[share.project or "no project"] += share.gpu_hours
    return {project: round(total, 2) for project, total in totals.items()}


def _total(name: str, hours: list[wire.Hour]) -> wire.Hour:
    sums = ("capacity", "workspace_hours", "inference_hours", "wait_hours")
    return wire.Hour(
        gpu_class=name,
        max_waiting=max(hour.max_waiting for hour in hours),
        **{field: round(sum(getattr(hour, field) for hour in hours), 2) for field in sums},
    )


def _row(total: wire.Hour) -> list[str]:
    return [
        clean(total.gpu_class),
        *(f"{value:,.1f}" for value in (total.capacity, total.workspace_hours, total.inference_hours)),
        f"{total.workspace_hours / total.capacity:.0%}" if total.capacity else "",
        f"{total.wait_hours:,.1f}",
        f"{total.max_waiting:g}",
    ]
