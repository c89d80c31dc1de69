"""`gpudeck free`, `jobs`, and the actions on a job. An action exits 0 only once the provider shows its effect."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any

import typer

from dashboard.cli.actions import WAIT_SECONDS, Reason, Wait, Yes, confirm, send
from dashboard.cli.client import (
    ApiClient,
    Json,
    Token,
    Url,
    first_few,
    plain,
    print_json,
    table,
    time_until,
)
from dashboard.cli.startup import fail
from fleet.providers.utils.text import duration, exact_minutes, screen_lines

Name = Annotated[str, typer.Argument(metavar="JOB", help="As 'gpudeck jobs' shows it, or the provider's own id.")]
Id = Annotated[int | None, typer.Option("--id", min=1, help="gpudeck's own id, as in /jobs/ID/, instead of JOB.")]
ProviderName = Annotated[str, typer.Option(help="Needed where several providers have such a job.")]
Params = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A value that the provider asks for.")]

PAGE = 1000
STATE_HELP = "active, ended, all, or one state such as queued. The default is active, or all with --since or --until."
SINCE_HELP = "Waiting or running then or later: 2026-03-01, 2026-03-01T14:30 (in the server's zone) or now-2days."
FLAGS = {"true": True, "yes": True, "false": False, "no": False}


def free(
    gpus: Annotated[int, typer.Option(min=1, help="How many you need.")] = 1,
    memory: Annotated[float, typer.Option(min=0, help="GB on each, at least.")] = 0,
    one_node: Annotated[bool, typer.Option("--one-node", help="All on the same node.")] = False,
    limit: Annotated[str, typer.Option("--time", "-t", help="For how long, as in 90 (minutes), 12h or 1d12h.")] = "",
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Show where GPUs are free to you and for how long, when a job would start elsewhere, and how to ask."""
    minutes = minutes_in(limit, "the time with --time") if limit else None
    places, _ = ApiClient(url, token).items("free", gpus=gpus, memory_gb=memory, one_node=one_node, minutes=minutes)
    if as_json:
        print_json(places)
    elif places:
        titles = ("PROVIDER", "PARTITION", "MODEL", "MEMORY", "FREE", "FITS NOW", "WAITING", "USUAL WAIT", "FREE ON")
        typer.echo(table(titles, [_place_row(place) for place in places], {"MEMORY", "FREE", "WAITING", "USUAL WAIT"}))
        if notes := list(filter(None, map(_place_note, places))):
            typer.echo("\n" + "\n".join(notes))
        if snippet := places[0].get("snippet"):
            typer.echo(f"\nThe {plain(snippet['title'], 80)} for the first:")
            typer.echo("\n".join(screen_lines(snippet["text"])))
    else:
        typer.echo("No known place is large enough for that.")


def _place_row(place: dict[str, Any]) -> list[object]:
    memory, wait = place.get("memory_gb"), place["typical_wait_seconds"]
    yes = f"yes, in reservation {place['reservation']}" if place.get("reservation") else "yes"
    return [
        place["provider"],
        place["partition"],
        place.get("model_label", place["model"]),  # an older server has no label
        f"{memory:g} GB" if memory else None,
        place["free"],
        None if place["free"] is None else yes if place["fits_now"] else "no",
        place["waiting_jobs"],
        None if wait is None else duration(wait),
        first_few([f"{node}:{count}" for node, count in place["free_on"].items()]),
    ]


def _place_note(place: dict[str, Any]) -> str:
    """What the table has no room for. An older server says none of it."""
    longest = place.get("for_minutes")
    sentences = [
        longest and f"Free for up to {exact_minutes(longest)}.",
        place.get("reason"),
        _start_note(place),
        *place.get("doubts", ()),
        "Your quota and access here are not known." if place.get("limits_checked") is False else "",
    ]
    where = " ".join(filter(None, (place["provider"], place["partition"], place.get("model_label"))))
    return plain(f"{where}: {said}", 1000) if (said := " ".join(filter(None, sentences))) else ""


def _start_note(place: dict[str, Any]) -> str:
    if forecast := place.get("forecast"):
        likely, latest = time_until(forecast["start_p50"]), time_until(forecast["start_p90"])
        if likely == latest:
            return f"Nine times in ten it starts within {latest}."
        return f"It probably starts within {likely}; nine times in ten within {latest}."
    if place.get("not_before"):
        return f"It cannot start for {time_until(place['not_before'])}."
    if place.get("opens_at"):
        return f"These GPUs open again in {time_until(place['opens_at'])}, and others may come free sooner."
    return ""


def jobs(
    search: Annotated[list[str] | None, typer.Argument(help="Words of a name, id, owner, project or node.")] = None,
    mine: Annotated[bool, typer.Option("--mine", help="Only your own.")] = False,
    state: Annotated[str, typer.Option(help=STATE_HELP)] = "",
    provider: str = "",
    owner: str = "",
    project: str = "",
    since: Annotated[str, typer.Option("--since", "-S", help=SINCE_HELP)] = "",
    until: Annotated[
        str, typer.Option("--until", "-E", help="The same, before that time. A date includes that day.")
    ] = "",
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="The newest so many.")] = 200,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """List jobs, the newest first."""
    api = ApiClient(url, token)
    state = state or ("all" if since or until else "active")
    filters = {"q": " ".join(search or ()), "mine": mine, "state": state, "owner": owner, "project": project}
    filters |= {"since": since, "until": until}
    found: list[dict[str, Any]] = []
    cursor = None
    while len(found) < limit and (cursor or not found):
        size = min(PAGE, limit - len(found))
        page, cursor = api.items("jobs", **filters, provider=provider, limit=size, cursor=cursor)
        if not page:
            break
        found += page
    if provider and not found and not api.items("providers", provider=provider)[0]:
        fail(f"there is no provider '{plain(provider, 64)}'.")
    if as_json:
        print_json(found)
    elif found:
        ends = ["ENDED"] if any(job["ended_at"] for job in found) else []
        titles = ("JOB", "PROVIDER", "OWNER", "STATE", "GPUS", "RUN TIME", "LEFT", *ends, "NAME", "NODES OR REASON")
        typer.echo(table(titles, [_job_row(job, bool(ends)) for job in found], {"GPUS", "RUN TIME", "LEFT"}))
    else:
        typer.echo("No job matches.")
    if cursor:
        typer.echo(f"gpudeck: there are more than these {limit:,}. See --limit.", err=True)


def _job_row(job: dict[str, Any], with_end: bool) -> list[object]:
    ended = job["ended_at"] and datetime.fromisoformat(job["ended_at"]).astimezone().isoformat(timespec="minutes")
    where = first_few(job["nodes"]) if job["state"] == "running" else job["reason"] or first_few(job["nodes"])
    return [
        job["label"],
        job["provider"],
        job["owner"],
        _state(job),
        _size(job),
        None if job["run_seconds"] is None else duration(job["run_seconds"]),
        time_until(job["deadline"]) if job["state"] == "running" else None,
        *([ended] if with_end else []),
        plain(job["name"], 40),
        _wait(job) if job.get("why_it_waits") else plain(where, 60),
    ]


def _wait(job: dict[str, Any]) -> str:
    why, forecast = plain(job["why_it_waits"], 60), job["forecast"]
    if not forecast:
        return why
    likely, latest = (time_until(forecast[name], at_least=60) for name in ("start_p50", "start_p90"))
    start = (
        f"probably within {likely}, nine times in ten within {latest}"
        if latest
        else f"the scheduler's estimate: in {likely}"
    )
    return f"{why} ({start})"


def _state(job: dict[str, Any]) -> str:
    return f"{job['state']} (stale)" if job["stale"] else str(job["state"])


def _size(job: dict[str, Any]) -> str:
    return f"{job['tasks']} x {plain(job['gpus'])}" if (job["tasks"] or 0) > 1 else plain(job["gpus"])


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
    body = {"reason": reason, "minutes": minutes_in(by), "override": override}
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


def minutes_in(text: str, what: str = "the time to add with --by") -> int:
    parts = re.fullmatch(r"(?:(\d{1,6})d)?(?:(\d{1,6})h)?(?:(\d{1,6})(?:m|min)?)?", text.strip().lower(), re.ASCII)
    days, hours, minutes = (int(part or 0) for part in parts.groups()) if parts else (0, 0, 0)
    return (days * 24 + hours) * 60 + minutes or fail(f"give {what}, as in 90 (minutes), 2h or 1d12h.")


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
            _state(job),
            _size(job),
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
