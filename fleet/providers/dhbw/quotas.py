"""Projects' budgets, limits and storage."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from fleet.providers.dhbw import wire
from fleet.providers.dhbw.api import UNNAMED_OWNER, DhbwApi
from fleet.providers.json_api import Records
from fleet.providers.reports import QuotaListing, QuotaReport
from fleet.providers.utils.text import parse_time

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


def project_listing(api: DhbwApi) -> QuotaListing:
    projects = api.projects()
    quotas = [quota for project in projects.items for quota in _of_project(project, api.me.email)]
    # The keys of a project that cannot be read are not known, so no quota is taken for gone.
    return QuotaListing(quotas=quotas, complete=projects.complete, notices=projects.notices)


def _of_project(project: wire.Project, owner: str) -> Iterator[QuotaReport]:
    ends_at = parse_time(project.ends_at)
    about = {"Project": project.name or project.slug} | ({"Project ends": f"{ends_at:%Y-%m-%d}"} if ends_at else {})
    base = QuotaReport(key="", subject=project.slug, scope="project", title="", project=project.slug, details=about)
    seen = Counter[str]()
    for quota in (
        *(_budget(base, project, item, owner) for item in project.budget_status or ()),
        *_limits(base, project),
    ):
        seen[quota.key] += 1  # a project's managers can add a budget like one that it was given
        suffix = f"/{seen[quota.key]}" if seen[quota.key] > 1 else ""
        yield replace(quota, key=f"{project.slug}/{quota.key}{suffix}")


def _budget(base: QuotaReport, project: wire.Project, budget: wire.Budget, owner: str) -> QuotaReport:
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


def _limits(base: QuotaReport, project: wire.Project) -> Iterator[QuotaReport]:
    for name, count in (project.gpus_by_class or {}).items():
        title = f"GPUs at once on {name}"
        yield replace(base, key=f"gpus/{name}", title=title, unit="GPUs", limit=count or None, unlimited=not count)
    limits = project.limits or wire.Limits()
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


def storage_listing(api: DhbwApi) -> QuotaListing:
    storage = api.get("/v1/workspaces/storage", wire.Storage)
    if (measured_at := parse_time(storage.dirs_at)) is None or storage.dirs is None:
        return QuotaListing(quotas=[], complete=False, notices=["The platform has not measured its storage yet."])

    def quota(folder: wire.Directory) -> QuotaReport:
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

    records = Records[QuotaReport]().read(storage.dirs, wire.Directory, quota, lambda plain: "storage:" + plain["dir"])
    return QuotaListing(quotas=records.items, **records.caveats())
