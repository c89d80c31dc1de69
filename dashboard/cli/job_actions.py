"""The commands that act on a job."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

import typer

from dashboard.cli.actions import WAIT_SECONDS, Reason, Wait, Yes, confirm, send
from dashboard.cli.client import (
    ApiClient,
    Json,
    Token,
    Url,
    first_few,
    minutes_in,
    plain,
    table,
    time_until,
)
from dashboard.cli.jobs import size_of, state_of
from dashboard.cli.startup import fail
from fleet.providers.utils.text import exact_minutes

Name = Annotated[str, typer.Argument(metavar="JOB", help="As 'gpudeck jobs' shows it, or the provider's own id.")]
Id = Annotated[int | None, typer.Option("--id", min=1, help="gpudeck's own id, as in /jobs/ID/, instead of JOB.")]
ProviderName = Annotated[str, typer.Option(help="Needed where several providers have such a job.")]
Params = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A value that the provider asks for.")]

FLAGS = {"true": True, "yes": True, "false": False, "no": False}


def stop(
    job: Name = "",
    job_id: Id = None,
    provider: ProviderName = "",
    reason: Reason = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Stop a job."""
    _ActionRequest(ApiClient(url, token), "stop", {"reason": reason}, yes, wait, as_json).make(job, job_id, provider)


def extend(
    job: Name = "",
    by: Annotated[str, typer.Option("--by", "--minutes", help="Time to add: 90 (minutes), 2h, 1d12h.")] = "",
    override: Annotated[bool, typer.Option("--override", help="Operators: pass wall limits and reservations.")] = False,
    job_id: Id = None,
    provider: ProviderName = "",
    reason: Reason = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Give a job more time."""
    body = {"reason": reason, "minutes": minutes_in(by, "the time to add with --by"), "override": override}
    _ActionRequest(ApiClient(url, token), "extend", body, yes, wait, as_json).make(job, job_id, provider)


def shorten(
    job: Name = "",
    by: Annotated[str, typer.Option("--by", "--minutes", help="Time to take off: 90 (minutes), 2h, 1d12h.")] = "",
    to: Annotated[str, typer.Option("--to", help="The new time limit, instead.")] = "",
    job_id: Id = None,
    provider: ProviderName = "",
    reason: Reason = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Lower a job's time limit. A shorter job can start sooner."""
    if bool(by) == bool(to):
        fail("give either the time to take off with --by, or the new time limit with --to.")
    body = {
        "reason": reason,
        "minutes": minutes_in(by or to, "the time to take off with --by" if by else "the new time limit with --to"),
    }
    _Shortening(ApiClient(url, token), "shorten", body, yes, wait, as_json, is_new_limit=bool(to)).make(
        job, job_id, provider
    )


def hold(
    job: Name = "",
    job_id: Id = None,
    provider: ProviderName = "",
    reason: Reason = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Keep a waiting job from starting."""
    _ActionRequest(ApiClient(url, token), "hold", {"reason": reason}, yes, wait, as_json).make(job, job_id, provider)


def unhold(
    job: Name = "",
    job_id: Id = None,
    provider: ProviderName = "",
    reason: Reason = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Let a held job start."""
    _ActionRequest(ApiClient(url, token), "unhold", {"reason": reason}, yes, wait, as_json).make(job, job_id, provider)


def rerun(
    job: Name = "",
    param: Params = None,
    job_id: Id = None,
    provider: ProviderName = "",
    reason: Reason = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Run a job again. If it is running, this kills the run."""
    request = _ActionRequest(ApiClient(url, token), "rerun", {"reason": reason}, yes, wait, as_json, param or [])
    request.make(job, job_id, provider)


@dataclass
class _ActionRequest:
    api: ApiClient
    verb: str
    body: dict[str, Any]
    yes: bool
    wait: int
    as_json: bool
    params: list[str] = field(default_factory=list)

    def make(self, name: str, job_id: int | None, provider: str) -> None:
        job = self._find(name.strip(), job_id, provider)
        typer.echo(_jobs_table([job]), err=True)
        if job["blocked"]:
            fail(f"cannot {self.verb} it: {plain(job['blocked'])}")
        body, most = self._body_for(job), job.get("most_minutes")
        if most is not None and body.get("minutes", 0) > most and not body.get("override"):
            fail(f"cannot {self.verb} it: {plain(job['limit'])} See {self.api.url}/jobs/{job['id']}/")
        if values := _values(self.params, job["params"]):
            body["params"] = values
        self._confirm(job, body)
        send(self.api, f"jobs/{job['id']}/{self.verb}", body, self.verb, self.wait, self.as_json)

    def _body_for(self, job: dict[str, Any]) -> dict[str, Any]:
        return {**self.body, "attempt": job["attempt"]}

    def _find(self, name: str, job_id: int | None, provider: str) -> dict[str, Any]:
        if bool(name) == (job_id is not None):
            fail("name one job: JOB as 'gpudeck jobs' shows it, or --id with gpudeck's own id.")
        found, _ = self.api.items("jobs/preview", verb=self.verb, job=name, id=job_id, provider=provider)
        if not found:
            which = f"'{plain(name, 255)}'" if name else f"with the id {job_id}"
            fail(f"there is no job {which}{f' on {plain(provider)}' if provider else ''}. See: gpudeck jobs")
        if len(found) > 1:
            typer.echo(_jobs_table(found), err=True)
            apart = len({job["provider"] for job in found}) == len(found)
            fail(f"several jobs go by that name. Choose one with {'--provider or ' if apart else ''}--id.")
        return found[0]

    def _confirm(self, job: dict[str, Any], body: dict[str, Any]) -> None:
        for warning in (job["consequence"], "This spends money." if job["spends"] else ""):
            if warning:
                typer.echo(plain(warning), err=True)
        if self.yes:
            return
        amount = f" by {exact_minutes(body['minutes'])}" if "minutes" in body else ""
        if "from_limit" in body:
            amount += f", to {exact_minutes(body['from_limit'] - body['minutes'])}"
        confirm(f"{plain(job['verb_label'])} {plain(job['label'])}{amount}?")


@dataclass
class _Shortening(_ActionRequest):
    is_new_limit: bool = False  # the minutes are what is to stay, not what is to go

    def _body_for(self, job: dict[str, Any]) -> dict[str, Any]:
        body, limit = super()._body_for(job), job["time_limit"] or 0
        minutes = limit - body["minutes"] if self.is_new_limit else body["minutes"]
        if limit and minutes < 1:
            fail(f"cannot shorten it: its time limit is already {exact_minutes(limit)}.")
        return {**body, "minutes": max(1, minutes), "from_limit": limit}


def _jobs_table(jobs: list[dict[str, Any]]) -> str:
    rows = [
        [
            *(job[name] for name in ("label", "provider", "owner")),
            state_of(job),
            size_of(job),
            time_until(job["deadline"]) if job["state"] == "running" else None,
            plain(job["name"], 60),
            first_few(job["nodes"]),
            f"--id {job['id']}",
        ]
        for job in jobs
    ]
    return table(("JOB", "PROVIDER", "OWNER", "STATE", "GPUS", "LEFT", "NAME", "NODES", ""), rows, {"GPUS", "LEFT"})


def _values(given: list[str], asked: list[dict[str, Any]]) -> dict[str, Any]:
    """The server checks them; here they only get their types."""
    types = {param["name"]: param["type"] for param in asked}
    values: dict[str, Any] = {}
    for name, equals, text in (item.partition("=") for item in given):
        if not equals:
            fail("give each --param as NAME=VALUE.")
        is_number = types.get(name) == "integer" and re.fullmatch(r"[0-9]{1,19}", text)
        values[name] = int(text) if is_number else FLAGS.get(text.lower(), text) if types.get(name) == "flag" else text
    for param in asked:
        if param["required"] and param["type"] != "flag" and param["name"] not in values:
            choices = "|".join(value for value, _ in param["choices"][:20]) or param["expected"] or "VALUE"
            fail(plain(f"its provider asks for '{param['label']}'. Add: --param {param['name']}={choices}"))
    return values
