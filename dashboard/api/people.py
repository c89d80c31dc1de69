"""People and their use, and for admins their linking, imports and invitations."""

from datetime import date, datetime
from typing import Any, Literal

from django.http import Http404, HttpResponseBase
from ninja import Field, Query, Router, Schema

from dashboard.accounts import linking
from dashboard.accounts.models import User
from dashboard.api.alerts import REFUSALS, Body
from dashboard.api.auth import ApiRequest, require_admin
from dashboard.api.responses import Out
from dashboard.api.usage import CSV_FILE
from dashboard.directory import Directory, period
from dashboard.people import invitations
from dashboard.people.models import Invitation
from dashboard.people.onboarding import applying, files
from dashboard.people.onboarding.forms import FileForm, ProviderUsersForm, RosterForm, providers_with_users
from dashboard.people.onboarding.plans import Plan, plan
from dashboard.people.profile import Profile
from fleet.actions.targets import Invalid, Refusal
from fleet.cache import one_version
from fleet.models import Provider
from jobs.usage.lines import Line
from jobs.usage.people import Person
from jobs.usage.selections import BadPeriod, Selection

router = Router(tags=["people"])

_TEXT = r"^[^\x00]*$"


class Days(Schema):
    first: date | None = Field(None, alias="from", description="By default the last 30 days")
    last: date | None = Field(None, alias="to")

    def selection(self) -> Selection:
        try:
            return period(self.first, self.last)
        except BadPeriod as error:
            raise Invalid(str(error)) from None


class PeopleQuery(Days):
    q: str = Field("", max_length=200)
    unlinked: bool = Field(False, description="Only those with no account. For admins")
    limit: int = Field(100, ge=1, le=1000)
    cursor: str = Field("", pattern=r"^[0-9]{0,9}$", description="`next` of the previous reply")


class NameOut(Out):
    provider: str
    name: str


class AccountOut(Out):
    username: str
    role: str
    status: str
    email: str
    last_login: datetime | None


class UseOut(Out):
    gpu_hours: float | None = 0
    used_gpu_hours: float | None = None
    idle_gpu_hours: float | None = None
    cost: dict[str, float] = {}
    jobs: int = 0
    failed: int = 0


class PersonOut(UseOut):
    key: str = Field(description="For `people/{key}`, and the filter `person` of jobs and usage")
    name: str
    full_name: str
    names: list[NameOut]
    has_account: bool | None = Field(description="Null, like `account`, unless you are an admin or this person")
    account: AccountOut | None


class PersonList(Out):
    items: list[PersonOut]
    next: str | None


class InvolvementOut(UseOut):
    name: str
    role: Literal["lead", "coordinator", "member"] | None


class PersonDetail(PersonOut):
    projects: list[InvolvementOut]
    running: int
    waiting: int
    failures: dict[str, int] = Field(description="Failed jobs by the kind of their cause")
    quota_ids: list[int]
    budget_ids: list[int]


class AccountIn(Body):
    account: str = Field(max_length=150, pattern=_TEXT, description="Its user name")


class LinkIn(AccountIn):
    provider: str = Field(max_length=64, pattern=_TEXT)
    name: str = Field(max_length=linking.MAX_NAME, pattern=_TEXT)
    unseen: bool = Field(False, description="Needed for a name that the provider has not shown")


class LinkOut(Out):
    seen: bool
    jobs: int
    gpu_hours: float | None
    leads: list[str] = Field(description="The projects that they lead through this name, as its coordinator")
    message: str


class SeenNames(Out):
    items: list[NameOut]


class ImportIn(Body):
    """With `csv`, the people of that file. Without it, the users of `provider`."""

    csv: str | None = Field(None, description="The text of a CSV file")
    provider: str | None = Field(None, max_length=64, pattern=_TEXT)
    pattern: str | None = Field(None, description="Such as {name}@uni.example. Like the next two, as stored by default")
    left_out: list[str] | None = None
    automatic: bool | None = Field(None, description="Also links later owners")
    owners_only: bool = False
    invite: bool = False
    namesakes: bool = Field(False, description="An account with the same user name is the same person")


class ApplyIn(ImportIn):
    fingerprint: str = Field(max_length=64, description="Of the preview")


class ImportRow(Out):
    line: int | None
    provider: str | None
    name: str
    outcome: Literal["bad", "change", "left out", "unchanged"]
    account: str | None
    email: str | None
    steps: list[Literal["create", "link", "set address", "invite"]]
    leads: list[str]
    notes: list[str]


class ImportOut(Out):
    fingerprint: str
    counts: dict[str, int]
    notices: list[str]
    rows: list[ImportRow]


class InvitationOut(Out):
    account: str
    email: str
    state: Literal["waiting", "sent", "failed", "not mailed", "expired"]
    error: str | None
    made_at: datetime
    expires_at: datetime
    link: str | None = Field(description="To pass on, where no mail has brought it")


class InvitationList(Out):
    items: list[InvitationOut]


@router.get("/people", response={200: PersonList, **REFUSALS})
def list_people(request: ApiRequest, query: Query[PeopleQuery]) -> dict[str, Any]:
    """With the most GPU-hours first."""
    if query.unlinked:
        require_admin(request)
    with one_version():
        directory, start = Directory(request.auth), int(query.cursor or 0)
        entries = directory.ranking(query.selection(), q=query.q, unlinked=query.unlinked)
        chosen = directory.lines(query.selection(), entries[start : (end := start + query.limit)])
    accounts = User.objects.in_bulk([person.user_id for person, _ in chosen if person.user_id])
    items = [_person(directory, person, accounts.get(person.user_id)) | _use(line) for person, line in chosen]
    return {"items": items, "next": str(end) if end < len(entries) else None}


@router.get("/people/{path:key}", response={200: PersonDetail, **REFUSALS})
def get_person(request: ApiRequest, key: str, days: Query[Days]) -> dict[str, Any]:
    with one_version():
        directory = Directory(request.auth)
        if (person := directory.get(key)) is None:
            raise Http404
        profile = Profile(directory, person, days.selection())
        usage = profile.usage()
        return {
            **_person(directory, person, profile.account),
            **_use(usage.total),
            **profile.live_counts(),
            "projects": [
                {"name": it.name, "role": it.role or None} | _use(it.line) for it in profile.involvements(usage)
            ],
            "failures": {kind.value: count for kind, count in profile.causes()},
            "quota_ids": [quota.pk for quota in profile.quotas()],
            "budget_ids": [budget.pk for budget in profile.budgets()],
        }


def _use(line: Line | None) -> dict[str, Any]:
    return {name: getattr(line, name) for name in UseOut.model_fields} if line else {}


def _person(directory: Directory, person: Person, account: User | None) -> dict[str, Any]:
    shown = directory.sees_account_of(person)
    return {
        "key": directory.key_of(person),
        "name": person.name,
        "full_name": account.get_full_name() if account else "",
        "names": [{"provider": provider, "name": name} for provider, name in directory.labelled_names(person)],
        "has_account": account is not None if shown else None,
        "account": account if shown else None,
    }


# A person's key can be any text, so the admins' routes are under another name.


@router.get("/accounts/unlinked", response={200: SeenNames, **REFUSALS})
def list_unlinked_names(request: ApiRequest) -> dict[str, Any]:
    """The names that providers have shown, and that belong to no account."""
    require_admin(request)
    found = linking.unclaimed(providers_with_users())
    return {"items": [{"provider": provider.name, "name": name} for provider in found for name in found[provider]]}


@router.get("/accounts/unlinked.csv", openapi_extra=CSV_FILE)
def get_unlinked_file(request: ApiRequest) -> HttpResponseBase:
    """The same, as a file to fill in and import."""
    require_admin(request)
    return files.download("people-without-an-account.csv", files.to_fill_in(list(providers_with_users())))


@router.post("/accounts/link", response={200: LinkOut, **REFUSALS})
def link_name(request: ApiRequest, body: LinkIn) -> dict[str, Any]:
    require_admin(request)
    person, provider, name = _account(body), _provider(body.provider), body.name.strip()
    if not name:
        raise Invalid("name: Give their name at the provider.")
    if taken := linking.why_taken(provider, name):
        raise Refusal(taken)
    prospect = linking.Prospect.of(provider, name)
    if not (prospect.seen or body.unseen):
        raise Refusal(f"{prospect.doubt} To link it all the same, send unseen.")
    former = linking.link(person, prospect)
    message = f"{prospect.outcome(person)} {former}".strip()
    brings = {"jobs": 0, "gpu_hours": 0} | _use(prospect.usage)
    return brings | {"seen": prospect.seen, "leads": prospect.coordinates, "message": message}


@router.post("/accounts/import/preview", response={200: ImportOut, **REFUSALS})
def preview_import(request: ApiRequest, body: ImportIn) -> dict[str, Any]:
    """It changes nothing."""
    require_admin(request)
    form = _form(body)
    return _plan(plan(form.roster, form.options))


@router.post("/accounts/import", response={200: ImportOut, **REFUSALS})
def apply_import(request: ApiRequest, body: ApplyIn) -> dict[str, Any]:
    """Send what was previewed, with its fingerprint. A bad row gives 422, and a change since the preview 409."""
    require_admin(request)
    form = _form(body)
    return _plan(applying.apply(form.roster, form.options, body.fingerprint))


@router.get("/accounts/invitations", response={200: InvitationList, **REFUSALS})
def list_invitations(request: ApiRequest) -> dict[str, Any]:
    """Those that are unanswered."""
    require_admin(request)
    return {"items": [_invitation(item) for item in invitations.unanswered()]}


@router.post("/accounts/invite", response={200: InvitationOut, **REFUSALS})
def invite(request: ApiRequest, body: AccountIn) -> dict[str, Any]:
    """It replaces any earlier invitation."""
    require_admin(request)
    invitations.invite([person := _account(body)])
    return _invitation(invitations.unanswered().get(user=person))


@router.post("/accounts/uninvite", response={200: dict[str, str], **REFUSALS})
def withdraw_invitation(request: ApiRequest, body: AccountIn) -> dict[str, str]:
    require_admin(request)
    invitations.withdraw(_account(body))
    return {"account": body.account}


def _account(body: AccountIn) -> User:
    if found := User.objects.filter(username=body.account).first():
        return found
    raise Invalid("account: Nobody has this user name.")


def _provider(name: str | None) -> Provider:
    if found := providers_with_users().filter(name=name or "").first():
        return found
    raise Invalid("provider: No provider of this name lists jobs.")


def _form(body: ImportIn) -> RosterForm:
    form: RosterForm
    given = body.model_dump(exclude_none=True)
    if body.csv is None:
        given |= {} if body.left_out is None else {"left_out": "\n".join(body.left_out)}
        form = ProviderUsersForm(ProviderUsersForm.stored_for(_provider(body.provider)) | given)
    elif given.keys() & {"pattern", "left_out", "automatic"} or body.owners_only:
        raise Invalid("pattern, left_out, automatic and owners_only are for a provider's users, and not for csv.")
    else:
        form = FileForm(given | {"text": body.csv})
    form.require_valid()
    return form


def _plan(found: Plan) -> dict[str, Any]:
    rows = [
        {
            "line": row.entry.line,
            "provider": row.entry.provider and row.entry.provider.name,
            "name": row.entry.name,
            "account": row.account and row.account.username,
            "email": (row.account and row.account.email) or None,
            **{name: getattr(row, name) for name in ("outcome", "steps", "leads", "notes")},
        }
        for row in found.rows
    ]
    return {"fingerprint": found.fingerprint, "counts": found.counts, "notices": found.notices, "rows": rows}


def _invitation(item: Invitation) -> dict[str, Any]:
    return {
        "account": item.user.username,
        "email": item.user.email,
        "state": invitations.state_of(item),
        "error": invitations.trouble_of(item) or None,
        "made_at": item.made_at,
        "expires_at": item.expires_at,
        "link": invitations.link_to_pass_on(item) or None,
    }
