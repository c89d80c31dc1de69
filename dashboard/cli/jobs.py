"""`gpudeck jobs`."""

from datetime import datetime
from typing import Annotated, Any

import typer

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
from fleet.providers.utils.text import duration

PAGE = 1000
STATE_HELP = "active, ended, all, or one state such as queued. The default is active, or all with --since or --until."
SINCE_HELP = "Waiting or running then or later: 2026-03-01, 2026-03-01T14:30 (in the server's zone) or now-2days."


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
        state_of(job),
        size_of(job),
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


def state_of(job: dict[str, Any]) -> str:
    return f"{job['state']} (stale)" if job["stale"] else str(job["state"])


def size_of(job: dict[str, Any]) -> str:
    return f"{job['tasks']} x {plain(job['gpus'])}" if (job["tasks"] or 0) > 1 else plain(job["gpus"])
