"""Projects' budgets, limits and storage, and the GPU-hours used in the last week."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from fleet.providers.dhbw import schemas
from fleet.providers.dhbw.client import UNNAMED_OWNER, DhbwClient
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, Records, read_where_allowed, suppress_absent
from fleet.providers.reports import QuotaListing, QuotaReport
from fleet.providers.utils.text import clean, parse_time

_UNITS = {
    "gpu_hours": "GPU-hours",
    "server_hours": "server-hours",
    "vcpu_hours": "vCPU-hours",
    "ram_gb_hours": "RAM GB-hours",
}
_WINDOWS = {"24h": "today", "7d": "the last 7 days", "30d": "the last 30 days", "total": "in all"}
# The field, its title and unit, and whether 0 means that there is no limit.
_LIMITS = (
    ("gpus_per_person", "GPUs at once per person", "GPUs", False),
    ("servers_per_person", "Servers at once per person", "servers", True),
    ("cpu_per_person", "CPU cores at once per person", "cores", True),
    ("ram_gb_per_person", "Memory at once per person", "GB", True),
    ("jobs_per_person", "Batch jobs at once per person", "jobs", False),
)

HOURS_DAYS = 7
HOURS_COLUMNS = ("GPU class", "Capacity", "Workspaces", "Inference", "Occupancy", "Hours waited", "Most waiting")
_HOURS_USED = QuotaReport(
    key="", subject="", scope="project", title="GPU-hours used", unit="GPU-hours", window=f"the last {HOURS_DAYS} days"
)


def list_quotas(client: DhbwClient, projects: Records[schemas.Project]) -> QuotaListing:
    quotas = [quota for project in projects.items for quota in _project_quotas(project, client.me.email)]
    # The keys of a project that cannot be read are not known, so no quota is taken for gone.
    return QuotaListing(quotas=quotas, complete=projects.complete, notices=projects.notices)


def _project_quotas(project: schemas.Project, owner: str) -> Iterator[QuotaReport]:
    ends_at = parse_time(project.ends_at)
    about = {"Project": project.name or project.slug} | ({"Project ends": f"{ends_at:%Y-%m-%d}"} if ends_at else {})
    base = QuotaReport(key="", subject=project.slug, scope="project", title="", project=project.slug, details=about)
    seen = Counter[str]()
    for quota in (
        *(_budget_report(base, project, item, owner) for item in project.budget_status or ()),
        *_limit_reports(base, project),
    ):
        seen[quota.key] += 1  # a project's managers can add a budget like one that it was given
        suffix = f"/{seen[quota.key]}" if seen[quota.key] > 1 else ""
        yield replace(quota, key=f"{project.slug}/{quota.key}{suffix}")


def _budget_report(base: QuotaReport, project: schemas.Project, budget: schemas.Budget, owner: str) -> QuotaReport:
    """It gets no reset time, because the time zone of the platform's days is not published."""
    unit = _UNITS.get(budget.unit, budget.unit)
    title = (unit if unit.startswith("vCPU") else unit[:1].upper() + unit[1:]) + (
        budget.gpu_class and f" on {budget.gpu_class}"
    )
    quota = replace(
        base,
        key="/".join(filter(None, (budget.unit, budget.gpu_class, budget.window, "person" * budget.per_person))),
        title=title,
        unit=unit,
        limit=budget.amount or None,
        unlimited=not budget.amount,
        used=budget.used,
        reserved=budget.reserved,
        # A forecast for any other window would need to know when use drops out of it, and how much.
        accumulates=budget.window == "total",
        window=_WINDOWS.get(budget.window, budget.window),
    )
    if not budget.per_person:
        return quota
    if project.role in ("", "admin"):  # an admin who is no member, and whose own share says nothing
        return replace(quota, title=f"{title} per person", used=None, reserved=None)
    return replace(
        quota, subject=owner or UNNAMED_OWNER, scope="user", title=f"{title} in {project.slug}", members=(owner,)
    )


def _limit_reports(base: QuotaReport, project: schemas.Project) -> Iterator[QuotaReport]:
    for name, count in (project.gpus_by_class or {}).items():
        title = f"GPUs at once on {name}"
        yield replace(base, key=f"gpus/{name}", title=title, unit="GPUs", limit=count or None, unlimited=not count)
    limits = project.limits or schemas.Limits()
    for name, title, unit, zero_is_unlimited in _LIMITS:
        if (value := getattr(limits, name)) is not None:
            unlimited = zero_is_unlimited and not value
            yield replace(
                base, key=name, title=title, unit=unit, limit=None if unlimited else value, unlimited=unlimited
            )
    if limits.job_max_hours is not None and limits.jobs_per_person != 0:
        note = {} if limits.job_max_hours else {"Limit": "The service's default, which it does not report"}
        yield replace(
            base,
            key="job_max_hours",
            title="Run time of one batch job",
            unit="hours",
            limit=limits.job_max_hours or None,
            details=base.details | note,
        )


def list_storage(client: DhbwClient) -> QuotaListing:
    storage = client.get("/v1/workspaces/storage", schemas.Storage)
    if (measured_at := parse_time(storage.dirs_at)) is None or storage.dirs is None:
        return QuotaListing(quotas=[], complete=False, notices=["The platform has not measured its storage yet."])

    def quota(folder: schemas.Directory) -> QuotaReport:
        return QuotaReport(
            key=f"storage:{folder.dir}",
            subject=folder.project or folder.dir,
            scope="project" if folder.project else "folder",
            title="Storage",
            unit="GiB",
            limit=folder.quota_gib or None,
            unlimited=not folder.quota_gib,
            used=folder.used_gib,
            accumulates=True,
            falls=True,
            project=folder.project,
            details={"Measured": f"{measured_at:%Y-%m-%d %H:%M} UTC"}
            | ({"Project": folder.name} if folder.name else {}),
        )

    records = Records[QuotaReport]().read(
        storage.dirs, schemas.Directory, quota, lambda plain: "storage:" + plain["dir"]
    )
    return QuotaListing(quotas=records.items, **records.caveats())


# GPU-hours, as far as the token may see them: by class, by project, and its owner's own


def list_gpu_hours(client: DhbwClient) -> QuotaListing:
    today = datetime.now(UTC).date()
    # Both are given, since the usage report's own period ends yesterday.
    period = {"from": str(today - timedelta(days=HOURS_DAYS - 1)), "to": str(today)}
    reports, complete = _managed_hours(client, period)
    own = _own_hours(client, period)
    if own is None and not reports:
        raise ProviderError(Cause.NOT_OFFERED, f"{client.title} reports no GPU-hours to this token.")
    classes = defaultdict(list)
    for hour in (hour for report in reports for hour in report.hours or ()):
        classes[hour.gpu_class].append(hour)
    totals = [_class_total(name, classes[name]) for name in sorted(classes)]
    client.facts["hours"] = {**period, "rows": [_hours_row(total) for total in totals]}
    quotas = [
        replace(
            _HOURS_USED,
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
    for project, used in _hours_by_project(share for report in reports for share in report.people or ()).items():
        quotas.append(replace(_HOURS_USED, key=f"hours:project/{project}", subject=project, project=project, used=used))
    mine = replace(_HOURS_USED, subject=client.me.email or UNNAMED_OWNER, scope="user", members=(client.me.email,))
    for project, used in _hours_by_project(own or ()).items():
        title = f"GPU-hours used in {project}"
        quotas.append(replace(mine, key=f"hours:own/{project}", title=title, project=project, used=used))
    return QuotaListing(quotas=quotas, complete=complete and own is not None)


def _managed_hours(client: DhbwClient, period: Mapping[str, str]) -> tuple[list[schemas.GpuHours], bool]:
    """The reports that the token may read, and whether it got them all."""

    def read(slug: str | None) -> schemas.GpuHours:
        return client.get("/v1/workspaces/gpu-hours", schemas.GpuHours, {**period, "project": slug})

    slugs: list[str | None] = [None]
    projects = Records[schemas.Project](complete=client.me.is_admin)
    if not client.me.is_admin:
        with suppress_absent():
            projects = client.projects()
        slugs = [project.slug for project in projects.items if project.role == "manager"]
    reports, refusals = read_where_allowed(read, slugs)
    return reports, projects.complete and not refusals


def _own_hours(client: DhbwClient, period: Mapping[str, str]) -> list[schemas.Share] | None:
    try:
        return client.get("/v1/workspaces/usage/me", schemas.Usage, period).entries or []
    except ProviderError as error:
        if error.cause in ABSENT:
            return None
        raise


def _hours_by_project(shares: Iterable[schemas.Share]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for share in shares:
        totals[share.project or "no project"] += share.gpu_hours
    return {project: round(total, 2) for project, total in totals.items()}


def _class_total(name: str, hours: list[schemas.Hour]) -> schemas.Hour:
    sums = ("capacity", "workspace_hours", "inference_hours", "wait_hours")
    return schemas.Hour(
        gpu_class=name,
        max_waiting=max(hour.max_waiting for hour in hours),
        **{field: round(sum(getattr(hour, field) for hour in hours), 2) for field in sums},
    )


def _hours_row(total: schemas.Hour) -> list[str]:
    return [
        clean(total.gpu_class),
        *(f"{value:,.1f}" for value in (total.capacity, total.workspace_hours, total.inference_hours)),
        f"{total.workspace_hours / total.capacity:.0%}" if total.capacity else "",
        f"{total.wait_hours:,.1f}",
        f"{total.max_waiting:g}",
    ]
