"""Testing a connection, with reads only."""

from fleet.providers.base import Finding
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.nosana import wire
from fleet.providers.nosana.api import NosanaApi, deployment_path, job_path
from fleet.providers.nosana.credits import read_credits

_FEW = {"limit": 10}
_HINTS = {
    Cause.AUTH: " Give an API key, which starts with nos_.",
    Cause.FORBIDDEN: " Watching needs the scopes deployments:read and jobs:read.",
    Cause.NOT_FOUND: " Check the address: Nosana's older host needs /api at its end, and the current one does not.",
}


def diagnose(api: NosanaApi) -> list[Finding]:
    try:
        findings = [Finding("ok", _read_some(api))]
    except ProviderError as error:
        return [Finding("error", f"{error}{_HINTS.get(error.cause, '')}")]
    try:
        left = read_credits(api).remaining or 0
    except ProviderError as error:
        hint = " It needs the scope credits:read." if error.cause is Cause.FORBIDDEN else ""
        return [*findings, Finding("warning", f"The credit balance cannot be shown. {error}{hint}")]
    if left <= 0:
        return [*findings, Finding("warning", "No credits are left, so nothing can be started or extended.")]
    return [*findings, Finding("ok", f"${left:,.2f} of credits are left.")]


def _read_some(api: NosanaApi) -> str:
    raws = api.get("/deployments", wire.DeploymentPage, _FEW).deployments
    for deployment in Records[str]().read(raws, wire.Deployment, lambda item: item.id, lambda raw: "").items[:3]:
        page = api.find(deployment_path(deployment, "/jobs"), wire.JobPage, _FEW)
        rows = Records[str]().read(page.jobs if page else [], wire.JobRow, lambda row: row.job, lambda raw: "")
        if rows.items and api.find(job_path(rows.items[0]), wire.Job) is not None:
            return "The key can read deployments and their jobs."
    return "The key can read deployments. There was no job to try the scope jobs:read on."
