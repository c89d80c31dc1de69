"""`gpudeck reservation`: listing, creating, moving and cancelling, through the API."""

from datetime import datetime
from typing import Annotated, Any

import typer

from dashboard.cli.actions import WAIT_SECONDS, Reason, Wait, Yes, confirm, send
from dashboard.cli.client import (
    ApiClient,
    Json,
    NoAnswer,
    Refused,
    Token,
    Url,
    first_few,
    minutes_in,
    plain,
    print_json,
    table,
)
from dashboard.cli.jobs import PAGE
from dashboard.cli.startup import fail
from fleet.providers.utils import hostlist
from fleet.providers.utils.text import counted, gpu_hours

reservations = typer.Typer(help="Plan maintenance, and ask for or make reservations.", no_args_is_help=True)

TIME = "as in 2030-01-31T08:00, in the server's zone unless it has an offset."
Name = Annotated[str, typer.Argument(metavar="NAME")]
ProviderName = Annotated[str, typer.Option(help="Needed where several providers could be meant.")]
Names = list[str] | None
JOBS_SHOWN = 20


@reservations.command("list")
def list_reservations(
    provider: str = "",
    ended: Annotated[bool, typer.Option("--ended", help="Also those that are over or cancelled.")] = False,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Show what is coming or under way."""
    found = every(ApiClient(url, token), "reservations", provider=provider, ended=ended)
    if as_json:
        print_json(found)
    else:
        typer.echo(_table(found) if found else "Nothing is planned.")


@reservations.command()
def create(
    name: Name,
    end: Annotated[str, typer.Option(help=f"The end, {TIME}", show_default=False)],
    start: Annotated[str, typer.Option(help="The start. Default: now.")] = "",
    nodes: Annotated[Names, typer.Option(help="A host list, such as 'gpu[01-04]'.")] = None,
    rack: Annotated[Names, typer.Option(help="All the nodes of this rack.")] = None,
    project: Annotated[Names, typer.Option(help="Keep the nodes for this project. Default: maintenance.")] = None,
    user: Annotated[Names, typer.Option(help="Keep the nodes for this user.")] = None,
    maintenance: Annotated[bool, typer.Option("--maintenance", help="Even with --project or --user.")] = False,
    cordon_ahead: Annotated[str, typer.Option(help="Where there are no reservations: 0, 90 (minutes), 2h, 1d.")] = "",
    provider: ProviderName = "",
    reason: Annotated[str, typer.Option(help="For the audit log. Everyone can read that of maintenance.")] = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Plan maintenance, or keep nodes for some people. It first shows what that would hit."""
    api = ApiClient(url, token)
    body: dict[str, Any] = {
        "name": name,
        "provider": provider,
        "nodes": nodes or [],
        "racks": rack or [],
        **given_times(start, end),
        "maintenance": maintenance or not (project or user),
        "projects": project or [],
        "users": user or [],
        "reason": reason,
    }
    if cordon_ahead:
        body["cordon_minutes"] = 0 if cordon_ahead == "0" else minutes_in(cordon_ahead, "a time with --cordon-ahead")
    seen = preview(api, "reservations/preview", body, "create")
    show_effect(seen)
    ask_first(seen, "Create", yes)
    exact = {"provider": seen["provider"], "nodes": seen["nodes"], "racks": []}
    send(api, "reservations", body | exact, "create", wait, as_json)


@reservations.command()
def move(
    name: Name,
    start: Annotated[str, typer.Option(help=f"The new start, {TIME}")] = "",
    end: Annotated[str, typer.Option(help="The new end. A time that is not given stays as it is.")] = "",
    provider: ProviderName = "",
    reason: Reason = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Give one another start or end."""
    api, times = ApiClient(url, token), given_times(start, end)
    if not times:
        fail("give the new times with --start, --end or both.")
    found = _find(api, name, provider)
    seen = preview(api, f"reservations/{found['id']}/preview", times, "move")
    show_effect(seen)
    ask_first(seen, "Move", yes)
    body = times | {"reason": reason, "attempt": found["attempt"]}
    send(api, f"reservations/{found['id']}/move", body, "move", wait, as_json)


@reservations.command()
def cancel(
    name: Name,
    provider: ProviderName = "",
    reason: Reason = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Cancel one, or end it now."""
    api = ApiClient(url, token)
    found = _find(api, name, provider)
    ask_first(preview(api, f"reservations/{found['id']}/preview", {"verb": "cancel"}, "cancel"), "Cancel", yes)
    body = {"reason": reason, "attempt": found["attempt"]}
    send(api, f"reservations/{found['id']}/cancel", body, "cancel", wait, as_json)


def given_times(start: str, end: str) -> dict[str, str]:
    found = {}
    for option, text in (("start", start), ("end", end)):
        if text:
            try:
                found[f"{option}s_at"] = datetime.fromisoformat(text.strip()).isoformat()
            except ValueError:
                fail(f"give --{option} {TIME}")
    return found


def every(api: ApiClient, route: str, **filters: Any) -> list[dict[str, Any]]:
    found, cursor = api.items(route, **filters, limit=PAGE)
    while cursor:
        page, cursor = api.items(route, **filters, limit=PAGE, cursor=cursor)
        found += page
    return sorted(found, key=lambda item: datetime.fromisoformat(item["starts_at"]))


def _find(api: ApiClient, name: str, provider: str) -> dict[str, Any]:
    found = [item for item in every(api, "reservations", provider=provider) if item["name"] == name]
    if not found:
        where = f" on {plain(provider)}" if provider else ""
        fail(f"there is no reservation '{plain(name, 255)}'{where}. See: gpudeck reservation list")
    typer.echo(_table(found), err=True)
    if len(found) > 1:
        fail("several reservations go by that name. Choose one with --provider.")
    return found[0]


def preview(api: ApiClient, route: str, body: dict[str, Any], verb: str) -> dict[str, Any]:
    try:
        seen = api.call("POST", route, "consequences", json=body)
    except Refused as refusal:
        fail(f"cannot {verb} it: {refusal}")
    except NoAnswer as error:
        fail(f"{error} Nothing was sent.")
    if seen["blocked"]:
        instead = f"\nOn the cluster, type: {plain(seen['command'], 200_000)}" if seen["command"] else ""
        fail(f"cannot {verb} it: {plain(seen['blocked'])}{instead}")
    return seen


def show_effect(seen: dict[str, Any]) -> None:
    nodes, hours = plain(hostlist.compress(seen["nodes"]), 200), seen["gpu_hours"]
    lines = [
        f"It would take {nodes} on {plain(seen['provider'])} from {clock(seen['starts_at'])} to "
        f"{clock(seen['ends_at'])}" + ("." if hours is None else f": {gpu_hours(hours)} GPU-hours."),
        f"It hits {counted(seen['running_count'], 'running job')}, and "
        f"{counted(seen['waiting_count'], 'waiting job')} would run into it.",
    ]
    if jobs := seen["running"][:JOBS_SHOWN]:
        rows = [
            [job["label"], job["owner"], job["gpus"], clock(job["deadline"]) or "no limit", plain(job["name"], 40)]
            for job in jobs
        ]
        lines.append(table(("JOB", "OWNER", "GPUS", "MAY RUN UNTIL", "NAME"), rows, {"GPUS"}))
        lines += [f"And {more:,} more."] if (more := seen["running_count"] - len(jobs)) else []
    typer.echo("\n".join(lines), err=True)


def ask_first(seen: dict[str, Any], label: str, yes: bool) -> None:
    for sentence in seen["consequences"]:
        typer.echo(plain(sentence), err=True)
    if not yes:
        confirm(f"{label} {plain(seen['name'])}?")


def clock(moment: str | None) -> str | None:
    return moment and datetime.fromisoformat(moment).astimezone().isoformat(timespec="minutes")


def _table(found: list[dict[str, Any]]) -> str:
    rows = [
        [
            item["name"],
            item["provider"],
            item["state"],
            clock(item["starts_at"]),
            clock(item["ends_at"]),
            "maintenance" if item["maintenance"] else first_few(item["projects"] + item["users"] + item["groups"]),
            plain(hostlist.compress(item["nodes"]), 60),
        ]
        for item in found
    ]
    return table(("NAME", "PROVIDER", "STATE", "START", "END", "FOR", "NODES"), rows)
