"""Text for a terminal. Whoever names a job must not be able to move another person's cursor."""

import json
import unicodedata
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any

import typer

from fleet.providers.utils.text import clean, duration, screen_lines

UNKNOWN = "-"


def plain(value: object, limit: int = 1000) -> str:
    if value is None or value == "":
        return UNKNOWN
    lines = screen_lines(str(value).replace("\r", " ").replace("\b", ""))
    return "".join(char if char.isprintable() else " " for char in clean(" ".join(lines), limit))


def time_until(moment: str | None) -> str | None:
    return duration((datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds()) if moment else None


def first_few(names: Sequence[str], shown: int = 3) -> str:
    return ",".join(names[:shown]) + (f" +{len(names) - shown}" if len(names) > shown else "")


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))  # ASCII only, so escapes come out spelled


def table(titles: Sequence[str], rows: Sequence[Sequence[object]], numbers: Collection[str] = ()) -> str:
    cells = [list(titles), *([plain(value, 255) for value in row] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(text: str, title: str, width: int) -> str:
        space = " " * (width - _width(text))
        return space + text if title in numbers else text + space

    return "\n".join("  ".join(map(padded, row, titles, widths)).rstrip() for row in cells)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
