"""Balances, incidents, and what the token can reach."""

from collections.abc import Callable
from typing import Any

import msgspec

from fleet.providers.base import Finding
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT, Records, all_pages, read_where_allowed
from fleet.providers.lightning import wire
from fleet.providers.lightning.api import PAGE_SIZE, Lightning, Project
from fleet.providers.lightning.clusters import list_machines
from fleet.providers.reports import Incident, QuotaListing, QuotaReport, Report
from fleet.providers.utils.text import clean

MAX_INCIDENTS = 10
_OVER = ("RESOLVED", "CLOSED")


def list_balances(api: Lightning) -> QuotaListing:
    def read(project: Project) -> QuotaReport:
        return _quota(project, api.get(f"{project.path}/billing/balance", wire.Balance))

    projects = api.projects()
    quotas, refusals = read_where_allowed(read, projects.items)
    # A member who may not read the billing may still be told the balance.
    quotas += [_quota(each, wire.Balance(each.balance)) for each, _ in refusals if each.balance is not None]
    if refusals and not quotas:
        raise refusals[0][1]
    projects.unreadable |= {f"balance:{project.id}" for project, _ in refusals}
    return QuotaListing(quotas=quotas, **projects.caveats())


def _quota(project: Project, balance: wire.Balance) -> QuotaReport:
    limit = balance.balance_limit
    return QuotaReport(
        key=f"balance:{project.id}",
        subject=project.name,
        scope="project",
        title="Credit balance",
        remaining=balance.balance,
        accumulates=True,
        project=project.name,
        details={"Balance limit (its meaning is not published)": f"{limit:,.2f}"} if limit else {},
    )


def learn_incidents(api: Lightning, facts: dict[str, Any]) -> Report:
    def read(project: Project) -> list[msgspec.Raw]:
        def page(token: str | None) -> tuple[list[msgspec.Raw], str | None]:
            query = {"projectId": project.id, "pageSize": PAGE_SIZE, "pageToken": token}
            reply = api.page("/v1/incidents", query)
            return reply.incidents or [], reply.next_page_token or None

        return all_pages(page)

    lists, refusals = read_where_allowed(read, api.projects().items)
    if refusals and not lists:
        error = refusals[0][1]
        error.learned = {"incidents": []}  # nothing would ever say that they are over
        raise error
    raws = [raw for each in lists for raw in each]
    found = Records[Incident]().read(raws, wire.Incident, _open_incident, lambda record: record["id"])
    distinct = sorted(dict.fromkeys(found.items), key=lambda incident: not incident.critical)  # projects share them
    facts["incidents"] = msgspec.json.decode(msgspec.json.encode(distinct[:MAX_INCIDENTS]))
    more = len(distinct) - MAX_INCIDENTS
    return Report(notices=found.notices + ([f"{more:,} more incidents are not shown."] if more > 0 else []))


def _open_incident(record: wire.Incident) -> Incident | None:
    if wire.moment(record.ended_at) or (record.status or "").upper().rpartition("_")[2] in _OVER:
        return None
    critical = record.severity == "INCIDENT_SEVERITY_CRITICAL"
    title = clean(record.title or "Incident", 120)
    return Incident(title, clean(record.message or "", 300), critical, wire.moment(record.started_at))


def diagnose(api: Lightning) -> list[Finding]:
    try:
        user = api.get("/v1/auth/user", wire.User)
        projects = api.projects().items
    except ProviderError as error:
        hint = " Check user_id and token: an API key goes with its own user's id." if error.cause is Cause.AUTH else ""
        return [Finding("error", f"{error}{hint}")]
    findings = [Finding("ok", f"Signed in as {clean(user.username or user.id or 'an unnamed user', 80)}.")]

    def jobs() -> list[Finding]:
        query = {"standalone": True, "limit": 1}
        read, refusals = read_where_allowed(lambda project: api.page(f"{project.path}/jobs", query), projects)
        text = f"The jobs of {len(read)} of {len(projects)} projects can be read."
        named = [Finding("warning", f"{clean(project.name, 80)}: {error}") for project, error in refusals[:5]]
        return [Finding("ok" if read else "error", text), *named]

    def nodes() -> list[Finding]:
        return [Finding("ok", f"Nodes found: {len(list_machines(api, {}).items):,}.")]

    def balances() -> list[Finding]:
        return [Finding("ok", f"Balances found: {len(list_balances(api).quotas):,}.")]

    return findings + _tried("Jobs", jobs) + _tried("Nodes", nodes) + _tried("Balances", balances)


def _tried(what: str, check: Callable[[], list[Finding]]) -> list[Finding]:
    try:
        return check()
    except ProviderError as error:
        return [Finding("warning" if error.cause in ABSENT else "error", f"{what} cannot be shown. {error}")]
