"""The exposition format: a parser for Prometheus's text pages that spends next to nothing on unused metrics."""

import re
from dataclasses import dataclass
from functools import lru_cache

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.utils.metric_names import Metric, metric
from fleet.providers.utils.series import Row, normal_labels

_NAME = re.compile(r"[a-zA-Z_:][a-zA-Z0-9_:]*")
_PAIR = r'([a-zA-Z_][a-zA-Z0-9_]*+)[ \t]*+=[ \t]*+"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_LABEL = re.compile(_PAIR)
_LABELS = re.compile(rf"[ \t]*+(?:{_PAIR}[ \t]*+(?:,[ \t]*+|\Z))*")
_ESCAPE = re.compile(r'\\([\\"n])')
_VALUE = re.compile(
    r"[ \t]*+([-+]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[-+]?[0-9]++)?|inf(?:inity)?|nan))"
    r"(?:[ \t]++-?[0-9.]++)?[ \t\r]*+",  # a timestamp
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True)
class Page:
    rows: list[Row]
    open_end: str = ""  # the last metric's name, if no line break follows: its value may have lost digits


def cut_short(detail: str) -> ProviderError:
    return ProviderError(Cause.BAD_REPLY, f"The page is cut short: {detail}.")


def parse(body: bytes | bytearray) -> Page:
    text = body.decode("utf-8-sig", "replace")
    if text[:200].lstrip().startswith("<"):
        raise ProviderError(Cause.BAD_REPLY, "This is an HTML page, not metrics. The address usually ends in /metrics.")
    lines = text.split("\n")
    rows: dict[tuple[str, int], Row] = {}
    repeats: dict[tuple[str, str], int] = {}
    skip = "#"
    for number, line in enumerate(lines, 1):
        if line.startswith(skip) or not (line := line.strip()) or line[0] == "#":
            continue
        try:
            name, rest = _name(line)
            known = _known(name)
            if not known:
                skip = name + "{"
                if rest[0] != "{":
                    _sample(rest)  # or any sentence would pass for a metric
            elif known.field != "cpu_seconds" or "idle" in rest:
                labels, value = _sample(rest)
                row = rows.get((labels, 0)) or rows.setdefault((labels, 0), _row(labels))
                if name in row.values:  # cards that no label tells apart
                    repeat = repeats[name, labels] = repeats.get((name, labels), 0) + 1
                    row = rows.get((labels, repeat)) or rows.setdefault((labels, repeat), Row(row.labels, {}, repeat))
                row.values[name], row.lines[name] = value, number - 1
        except ValueError:
            if number == len(lines) and number > 1:
                raise cut_short("it stops in the middle of a line") from None
            raise ProviderError(Cause.BAD_REPLY, f"This is not a metrics page: line {number} is unreadable.") from None
    return Page(list(rows.values()), _check_end(lines))


def _name(line: str) -> tuple[str, str]:
    name, brace, rest = line.partition("{")
    if brace:
        return name.rstrip(), brace + rest
    name, rest = line.split(None, 1)
    return name, rest


@lru_cache(maxsize=4096)
def _known(name: str) -> Metric | None:
    if not _NAME.fullmatch(name):
        raise ValueError(name)
    return None if ":" in name else metric(name)


def _sample(rest: str) -> tuple[str, float]:
    """The text of the labels and the value, from what follows a metric's name."""
    labels = ""
    if rest.startswith("{"):
        labels, rest = rest[1:].rsplit("}", 1)
    value = _VALUE.fullmatch(rest)
    if not value:
        raise ValueError(rest)
    return labels, float(value[1])


def _row(labels: str) -> Row:
    if not _LABELS.fullmatch(labels):
        raise ValueError(labels)
    pairs = _LABEL.findall(labels)
    if "\\" in labels:
        pairs = [(name, _ESCAPE.sub(lambda match: match[1].replace("n", "\n"), value)) for name, value in pairs]
    return Row(normal_labels(pairs), {})


def _check_end(lines: list[str]) -> str:
    """The last line is checked in full even if its metric is not read, since that is where a cut shows."""
    last = next((line.strip() for line in reversed(lines) if line.strip()), None)
    unfinished = bool(lines[-1].strip())
    if last is None:
        raise ProviderError(Cause.BAD_REPLY, "The page is empty.")
    if last.startswith("#"):
        if last.startswith(("# HELP", "# TYPE")) or (unfinished and last != "# EOF"):
            raise cut_short("it stops at the heading of a metric")
        return ""
    try:
        name, rest = _name(last)
        _row(_sample(rest)[0])
    except ValueError:
        raise cut_short("it stops in the middle of a line") from None
    return name if unfinished else ""
