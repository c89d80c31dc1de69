"""What a token can see, for the connection test."""

from fleet.providers.base import Finding
from fleet.providers.dhbw.api import DhbwApi
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import ABSENT

# What is shown, its route, and who may read it.
_PARTS = (
    ("Servers", "/v1/gpu/servers", "a project"),
    ("Batch jobs", "/v1/gpu/jobs", "a project"),
    ("Budgets", "/v1/workspaces/projects", "a project"),
    ("GPU nodes", "/v1/gpu/fleet", "the admin role"),
    ("Storage figures", "/v1/workspaces/storage", "the admin role"),
    ("Inference machines", "/v1/fleet", "the fleet-admin role"),
)
_USE_THE_API_HOST = " Give the address of the API, not that of the web interface."
_HINTS = {
    Cause.AUTH: " A token lasts 24 hours unless a longer life was chosen for it.",
    Cause.BAD_REPLY: _USE_THE_API_HOST,
    Cause.NOT_FOUND: _USE_THE_API_HOST,
}


def diagnose(api: DhbwApi) -> list[Finding]:
    try:
        me = api.me
    except ProviderError as error:
        return [Finding("error", f"{error}{_HINTS.get(error.cause, '')}")]
    role = me.role and f" ({me.role})"
    whose = me.email or "a person whom the platform does not name"
    findings = [Finding("ok", f"The token is that of {whose}{role}. Only their own servers can be seen.")]
    for what, path, needs in _PARTS:
        try:
            if path == "/v1/fleet":
                api.machines()
            else:
                api.call("GET", path, query={"limit": 1} if needs == "a project" else None)
        except ProviderError as error:
            if error.cause not in ABSENT:
                return [*findings, Finding("error", f"{what} cannot be read. {error}")]
            why = f"the token's owner lacks {needs}" if error.cause is Cause.FORBIDDEN else "this installation has none"
            findings.append(Finding("warning", f"{what} are not shown: {why}."))
    return findings
