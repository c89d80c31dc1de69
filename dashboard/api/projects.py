"""Projects in the API, and what admins say about them."""

from collections.abc import Callable
from datetime import date, datetime
from typing import Annotated, Any, Literal

from ninja import Field, Query, Router, Schema, Status

from dashboard.api.alerts import REFUSALS, Body
from dashboard.api.auth import ApiRequest, require_admin
from dashboard.projects import changes
from dashboard.projects.access import Access
from dashboard.projects.allocations import Allocation, allocations_of, quotas_within
from dashboard.projects.changes import Accept, Effect, Missing, Settings
from dashboard.projects.fair_share import Part, fair_shares
from dashboard.projects.figures import NO_LOADS, NO_USE, Loads, Use, loads_for, uses_for
from dashboard.projects.forms import MAX_GROUPS, MAX_LEADS, NewProjectForm, SettingsForm, initial_of
from dashboard.projects.listing import matching
from dashboard.projects.profile import Profile
from fleet.actions.targets import Invalid
from fleet.cache import one_version
from fleet.polling.freshness import freshness
from fleet.projects import Project
from jobs.usage.lines import Line
from jobs.usage.selections import BadPeriod, Selection

router = Router(tags=["projects"])

Name = Annotated[str, Field(min_length=1, max_length=255)]


class Days(Schema):
    first: date | None = Field(None, alias="from", description="By default the first of the last day's month")
    last: date | None = Field(None, alias="to", description="By default today")


class ProjectQuery(Days):
    limit: int = Field(100, ge=1, le=1000)
    cursor: str = Field("", pattern=r"^([0-9a-f]{2})*$", max_length=8000, description="`next` of the previous reply")
    q: str = Field("", max_length=200, description="Words of a name, the description or the cost centre")
    provider: str = ""
    mine: bool = Field(False, description="Only those that you lead, are in or have run in")


class SourceOut(Schema):
    provider: str
    name: str
    kind: str | None = Field(description="Such as `account` or `namespace`. Null if only jobs name it")


class AllocationOut(Schema):
    project: str = Field(description="On which it is set")
    kind: Literal["budget", "quota"]
    id: int = Field(description="Of the budget or the quota")
    title: str
    unit: str
    limit: float
    used: float | None
    remaining: float | None
    state: Literal["spent", "runs out", "lasts", "unknown"]
    runs_out_at: datetime | None
    ends_at: datetime | None = Field(description="Or starts afresh")


class ProjectOut(Schema):
    name: str
    parent: str | None
    description: str | None
    cost_centre: str | None
    joined: list[str] = Field(description="Its other names")
    sources: list[SourceOut]
    members: list[str] = Field(description="With those of the projects below it")
    leads: list[str] = Field(description="With coordinators, and with the leads of the projects above it")
    extent: Literal["all", "part", "own"] = Field(description="Whose work is counted and named, under privacy")
    running_jobs: int
    running_gpus: int
    waiting_jobs: int
    waiting_gpus: int
    gpu_hours: float | None
    idle_gpu_hours: float | None
    cost: dict[str, float] = Field(description="By currency")
    allocations: list[AllocationOut]


class ProjectList(Schema):
    items: list[ProjectOut]
    next: str | None


class LeadOut(Schema):
    name: str
    reasons: list[str]


class PersonUse(Schema):
    name: str
    member: bool
    gpu_hours: float | None
    use_pct: float | None
    idle_gpu_hours: float | None
    jobs: int
    failed: int
    cost: dict[str, float]


class IdleRunOut(Schema):
    job_id: int | None = Field(description="Null once the job is pruned")
    label: str
    name: str
    owner: str
    idle_gpu_hours: float = Field(description="Of the whole run")
    measured_gpu_hours: float


class WasteOut(Schema):
    idle_cost: dict[str, float] = Field(description="At the average price that it paid for each model")
    failed_gpu_hours: float
    idlest: list[IdleRunOut]


class ShareOut(Schema):
    name: str
    is_project: bool
    due: float | None = Field(description="From 0 to 1, of the account that holds it")
    used: float | None
    cluster_due: float | None = Field(description="From 0 to 1, of the whole cluster")
    cluster_used: float | None
    factor: float | None
    standing: Literal["over", "under", "about"] | None


class FairShareOut(ShareOut):
    provider: str
    siblings: list[ShareOut]
    inside: list[ShareOut] = Field(description="Its members, and the projects just below it")


class StatementOut(Schema):
    month: str
    closed: bool
    gpu_hours: float
    cost: dict[str, float]


class SettingsOut(Schema):
    description: str
    cost_centre: str
    parent: str | None
    follow_providers: bool
    leads: list[str]
    lead_groups: list[str]


class ProjectDetail(ProjectOut):
    first_day: date
    last_day: date
    children: list[str]
    rival_parents: dict[str, list[str]] = Field(
        description="If providers disagree: each parent, with those who give it"
    )
    lead_reasons: list[LeadOut]
    usage: list[PersonUse]
    waste: WasteOut
    quota_ids: list[int]
    fair_shares: list[FairShareOut]
    statements: list[StatementOut]
    settings: SettingsOut | None = Field(description="What admins have set. Null for everyone else")


class Change(Body):
    preview: bool = Field(False, description="Only say what would follow")


class SettingsIn(Change):
    description: str | None = Field(None, max_length=255)
    cost_centre: str | None = Field(None, max_length=64)
    parent: Name | None = Field(None, description="Null puts it at the top")
    follow_providers: bool = Field(False, description="In place of `parent`")
    leads: list[Name] | None = Field(None, max_length=MAX_LEADS, description="Usernames. They replace the named leads")
    lead_groups: list[Annotated[Name, Field(pattern=r"^[^\r\n]*$")]] | None = Field(None, max_length=MAX_GROUPS)


class NewProject(SettingsIn):
    name: Name


class Named(Change):
    name: Name


class JoinIn(Named):
    into: Name


class ShiftOut(Schema):
    who: str = Field(description="A username, or a sign-on group")
    is_group: bool
    gains: list[str]
    loses: list[str]


class EffectOut(Schema):
    name: str
    saved: bool
    shifts: list[ShiftOut] = Field(description="Who leads more or less by it")
    notes: list[str]


@router.get("/projects", response={200: ProjectList, 422: REFUSALS[422]})
@one_version()
def list_projects(request: ApiRequest, query: Query[ProjectQuery]) -> dict[str, Any]:
    """By name. Figures include the projects below. Usage and the use of budgets can be a minute old."""
    access, after = Access(request.auth), bytes.fromhex(query.cursor).decode(errors="replace")
    found = [project for project in matching(access, query.q) if project.key > after]
    if query.provider:
        ids = {pk for pk, name in access.provider_names.items() if name == query.provider}
        found = [project for project in found if any(it.provider_id in ids for it in access.sources_of(project))]
    if query.mine:
        own = set(access.own_projects)
        found = [project for project in found if project in own or request.auth.leadership(project)]
    shown, loads, uses = found[: query.limit], loads_for(access), uses_for(access, _days(query))
    allocations = allocations_of(access, shown, freshness(), recent=True)
    items = [
        _project(access, it, loads.get(it, NO_LOADS), uses.get(it, NO_USE), allocations.get(it, [])) for it in shown
    ]
    return {"items": items, "next": shown[-1].key.encode().hex() if len(found) > query.limit else None}


@router.post("/projects", response={frozenset({200, 201}): EffectOut, **REFUSALS})
def add_project(request: ApiRequest, body: NewProject) -> Status[dict[str, Any]]:
    """Adds one that no provider has, such as a department."""
    require_admin(request)
    form = _checked(NewProjectForm, Settings(), body)
    effect = _made(request, body, lambda accept: changes.create(form.cleaned_data["name"], form.settings(), accept))
    return Status(200 if body.preview else 201, effect)


@router.get("/projects/{path:name}", response={200: ProjectDetail, 404: REFUSALS[404], 422: REFUSALS[422]})
@one_version()
def get_project(request: ApiRequest, name: str, query: Query[Days]) -> dict[str, Any]:
    """By any of its names, in any case. `allocations` also has those of the projects above it."""
    access = Access(request.auth)
    if (project := access.get(name)) is None:
        raise Missing("There is no such project.")
    profile = Profile(access, project, _days(query), freshness())
    total, waste, leads = profile.usage.total, profile.waste(), access.leads(project)
    use = Use(total.gpu_hours, idle_gpu_hours=total.idle_gpu_hours, cost=total.cost)
    labels = access.labels(lead.person for lead in leads)
    return _project(access, project, profile.loads.get(project, NO_LOADS), use, profile.allocations) | {
        "first_day": profile.days.first,
        "last_day": profile.days.last,
        "children": [child.name for child in project.children if access.sees(child)],
        "rival_parents": dict(access.rival_parents(project)),
        "lead_reasons": [{"name": labels[lead.person], "reasons": lead.reasons} for lead in leads],
        "usage": [{"name": it.label, "member": it.is_member, **_use(it.line)} for it in profile.members() if it.line],
        "waste": waste._asdict() | {"idlest": [run._asdict() for run in waste.idlest]},
        "quota_ids": list(quotas_within(access, project).values_list("pk", flat=True)),
        "fair_shares": [
            _share(item.own)
            | {
                "provider": item.provider,
                "siblings": [_share(part) for part in item.siblings.parts if not part.is_this],
                "inside": [_share(part) for part in item.inside.parts],
            }
            for item in fair_shares(access, project)
        ],
        "statements": [
            {"month": f"{it.first_day:%Y-%m}", "closed": it.closed, "gpu_hours": it.gpu_hours, "cost": it.cost}
            for it in profile.statements()
        ],
        "settings": _settings(changes.settings_of(access.tree, project)) if request.auth.is_admin else None,
    }


@router.post("/projects/{path:name}", response={200: EffectOut, **REFUSALS})
def change_project(request: ApiRequest, name: str, body: SettingsIn) -> dict[str, Any]:
    """A field that is left out stays as it is, and `null` empties one."""

    def settings_from(stored: Settings) -> Settings:
        return _checked(SettingsForm, stored, body).settings()

    return _made(request, body, lambda accept: changes.edit(name, settings_from, accept))


# A name can be any text, so nothing more fits under /projects/.
@router.post("/project_settings/join", response={200: EffectOut, **REFUSALS})
def join_projects(request: ApiRequest, body: JoinIn) -> dict[str, Any]:
    return _made(request, body, lambda accept: changes.join(body.name, body.into, accept))


@router.post("/project_settings/separate", response={200: EffectOut, **REFUSALS})
def separate_project(request: ApiRequest, body: Named) -> dict[str, Any]:
    return _made(request, body, lambda accept: changes.separate(body.name, accept))


@router.post("/project_settings/remove", response={200: EffectOut, **REFUSALS})
def remove_project(request: ApiRequest, body: Named) -> dict[str, Any]:
    """Forgets what admins have set for it. A project that a provider has stays."""
    return _made(request, body, lambda accept: changes.remove(body.name, accept))


def _days(query: Days) -> Selection:
    try:
        return Selection.of(query.first, query.last)
    except BadPeriod as problem:
        raise Invalid(str(problem)) from None


def _project(access: Access, project: Project, loads: Loads, use: Use, allocations: list[Allocation]) -> dict[str, Any]:
    members, leads = access.members(project), [lead.person for lead in access.leads(project)]
    labels = access.labels([*members, *leads])
    return {
        "name": project.name,
        "parent": project.parent and project.parent.name,
        "description": project.description or None,
        "cost_centre": (access.sees_whole(project) and project.cost_centre) or None,
        "joined": access.names_of(project)[1:],
        "sources": [
            {"provider": access.provider_names.get(it.provider_id, ""), "name": it.name, "kind": it.kind or None}
            for it in access.sources_of(project)
        ],
        "members": sorted(map(labels.__getitem__, members)),
        "leads": sorted(map(labels.__getitem__, leads)),
        "extent": access.extent(project),
        "running_jobs": loads.running.jobs,
        "running_gpus": loads.running.gpus,
        "waiting_jobs": loads.waiting.jobs,
        "waiting_gpus": loads.waiting.gpus,
        "gpu_hours": use.gpu_hours,
        "idle_gpu_hours": use.idle_gpu_hours,
        "cost": use.cost,
        "allocations": [_allocation(item) for item in allocations],
    }


def _allocation(item: Allocation) -> dict[str, Any]:
    plain = {
        name: getattr(item, name) for name in ("title", "unit", "limit", "used", "state", "runs_out_at", "ends_at")
    }
    kind = "budget" if item.is_budget else "quota"
    return plain | {"project": item.project.name, "kind": kind, "id": item.id, "remaining": item.left}


def _use(line: Line) -> dict[str, Any]:
    return {name: getattr(line, name) for name in ("gpu_hours", "use_pct", "idle_gpu_hours", "jobs", "failed", "cost")}


def _share(part: Part) -> dict[str, Any]:
    given = {"cluster_due": part.share.due, "cluster_used": part.share.used, "factor": part.share.factor}
    return part._asdict() | given | {"standing": part.standing or None}


def _settings(stored: Settings) -> dict[str, Any]:
    parent = {"parent": stored.parent or None, "follow_providers": stored.parent is None}
    return stored._asdict() | parent | {"leads": [user.username for user in stored.leads]}


def _checked(kind: type[SettingsForm], stored: Settings, body: SettingsIn) -> SettingsForm:
    given = body.model_dump(exclude_unset=True)
    if body.follow_providers and body.parent:
        raise Invalid("Give either parent or follow_providers.")
    if body.follow_providers or "parent" in given:
        stored = stored._replace(parent=None if body.follow_providers else body.parent or "")
    if "lead_groups" in given:
        given["lead_groups"] = "\n".join(body.lead_groups or ())
    form = kind(stored, initial_of(stored) | {name: value for name, value in given.items() if name != "parent"})
    if not form.is_valid():
        problems = ((name.removeprefix("new_"), " ".join(map(str, errors))) for name, errors in form.errors.items())
        raise Invalid(" ".join(f"{name}: {text}" for name, text in problems))
    return form


def _made(request: ApiRequest, body: Change, change: Callable[[Accept], Effect]) -> dict[str, Any]:
    require_admin(request)
    effect = change(lambda effect: not body.preview)
    return vars(effect) | {"shifts": [shift._asdict() for shift in effect.shifts]}
