"""`gpudeck free`."""

from typing import Annotated, Any

import typer

from dashboard.cli.client import (
    ApiClient,
    Json,
    Token,
    Url,
    first_few,
    minutes_in,
    plain,
    print_json,
    table,
    time_until,
)
from fleet.providers.utils.text import duration, exact_minutes, screen_lines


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
