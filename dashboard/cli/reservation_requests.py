"""The commands of `gpudeck reservation` that ask for GPUs and decide on that, through the API."""

from typing import Annotated, Any

import typer

from dashboard.cli.actions import WAIT_SECONDS, Wait, Yes, send
from dashboard.cli.client import ApiClient, Json, NoAnswer, Refused, Token, Url, plain, print_json, table
from dashboard.cli.reservations import TIME, Names, ask_first, clock, every, given_times, preview, show_effect
from dashboard.cli.startup import fail
from fleet.providers.utils.text import gpu_hours

requests = typer.Typer()

ROUTE = "reservation_requests"
RequestId = Annotated[int, typer.Argument(metavar="ID", min=1, help="From: gpudeck reservation requests")]
IfSeveral = Annotated[str, typer.Option(help="Needed only if there are several.")]


@requests.command()
def ask(
    gpus: Annotated[int, typer.Option(show_default=False)],
    start: Annotated[str, typer.Option(help=f"The start, {TIME}", show_default=False)],
    end: Annotated[str, typer.Option(help="Your deadline.", show_default=False)],
    reason: Annotated[str, typer.Option(help="Only operators read it.", show_default=False)],
    model: IfSeveral = "",
    partition: IfSeveral = "",
    provider: IfSeveral = "",
    project: Annotated[str, typer.Option(help="For everyone in this project of yours. Default: only you.")] = "",
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Ask an operator to keep GPUs free for you."""
    body = {"gpus": gpus, "model": model, "partition": partition, "provider": provider, "project": project}
    item = _post(ApiClient(url, token), ROUTE, body | given_times(start, end) | {"reason": reason}, "ask for")
    _say(item, "waits for an operator", as_json)


@requests.command("requests")
def list_requests(
    everything: Annotated[bool, typer.Option("--all", help="Also those that are decided.")] = False,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Show the requests for GPUs that wait: yours, or everyone's for an operator."""
    found = every(ApiClient(url, token), ROUTE, state="" if everything else "pending")
    if as_json:
        print_json(found)
    else:
        typer.echo(_table(found) if found else "There is no request." if everything else "No request is waiting.")


@requests.command()
def approve(
    request: RequestId,
    nodes: Annotated[Names, typer.Option(help="A host list. Default: gpudeck chooses.")] = None,
    start: Annotated[str, typer.Option(help=f"Another start, {TIME}")] = "",
    end: Annotated[str, typer.Option(help="Another end.")] = "",
    yes: Yes = False,
    wait: Wait = WAIT_SECONDS,
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Make the reservation that a request asks for. It first shows what that would hit."""
    api, times = ApiClient(url, token), given_times(start, end)
    seen = preview(api, f"{ROUTE}/{request}/preview", times | {"nodes": nodes or []}, "approve")
    show_effect(seen)
    ask_first(seen, "Create", yes)
    send(api, f"{ROUTE}/{request}/approve", times | {"nodes": seen["nodes"]}, "approve", wait, as_json)


@requests.command()
def decline(
    request: RequestId,
    note: Annotated[str, typer.Option(help="For whoever asked.")] = "",
    as_json: Json = False,
    url: Url = "",
    token: Token = "",
) -> None:
    """Decline a request for GPUs."""
    _say(_post(ApiClient(url, token), f"{ROUTE}/{request}/decline", {"note": note}, "decline"), "is declined", as_json)


@requests.command()
def withdraw(request: RequestId, as_json: Json = False, url: Url = "", token: Token = "") -> None:
    """Take back your request for GPUs."""
    _say(_post(ApiClient(url, token), f"{ROUTE}/{request}/withdraw", {}, "withdraw"), "is withdrawn", as_json)


def _post(api: ApiClient, route: str, body: dict[str, Any], verb: str) -> dict[str, Any]:
    try:
        return api.call("POST", route, "state", json=body)
    except Refused as refusal:
        fail(f"cannot {verb} it: {refusal}")
    except NoAnswer as error:
        fail(f"{error} " + ("Nothing was sent." if error.unsent else "See: gpudeck reservation requests --all"))


def _say(item: dict[str, Any], outcome: str, as_json: bool) -> None:
    if as_json:
        print_json(item)
    else:
        typer.echo(f"Request {plain(item['id'])} {outcome}.")


def _table(found: list[dict[str, Any]]) -> str:
    rows = [
        [
            *(item[name] for name in ("id", "state", "requester", "gpus", "model", "provider")),
            clock(item["starts_at"]),
            clock(item["ends_at"]),
            item["reservation_name"],
            None if item["unused_gpu_hours"] is None else gpu_hours(item["unused_gpu_hours"]),
            plain(item["reason"], 60),
        ]
        for item in found
    ]
    titles = ("ID", "STATE", "BY", "GPUS", "MODEL", "PROVIDER", "START", "END", "RESERVATION", "UNUSED GPU-H", "REASON")
    return table(titles, rows, {"ID", "GPUS", "UNUSED GPU-H"})
