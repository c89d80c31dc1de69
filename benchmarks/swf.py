"""Reads a log in the Standard Workload Format of the Parallel Workloads Archive."""

import gzip
import math
import re
import zlib
from array import array
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from jobs.queue.forecast.state import Floats, Jobs, Log

FIELDS = 18
NEEDED = 12  # up to the user
MAX_LINE = 10_000
MAX_JOBS = 5_000_000
MAX_VALUE = 1e15
CANCELLED = 5
PARTS_OF_A_RUN = (2, 3, 4)  # the statuses of lines that repeat a part of a job that was swapped out
_HEADER = re.compile(r";\s*(MaxProcs|UnixStartTime)\s*:\s*(\d{1,15})(?!\S)")


class BadLog(Exception):
    pass


class Trace(NamedTuple):
    """In the order of submission, and within a second in that of the jobs' numbers."""

    ids: list[int]
    log: Log


def read_swf(path: Path) -> Trace:
    try:
        with path.open("rb") as raw:
            zipped = raw.read(2) == b"\x1f\x8b"
        with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            header, table = _parse(file)
    except (OSError, EOFError, zlib.error) as error:
        raise BadLog(f"It cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    table = table[~(np.isin(table[:, 10], PARTS_OF_A_RUN) & _is_repeated(table[:, 0]))]
    if not len(table):
        raise BadLog("It has no jobs.")
    table = table[np.lexsort((table[:, 0], table[:, 1]))]
    ids, submit, wait, run, given, _, _, asked, limit, _, status, user, _, _, queue, partition, _, _ = table.T
    submit = submit + header.get("UnixStartTime", 0)
    # Without a wait, nobody knows when the job left the queue, so it is in nobody's way.
    left = submit + np.maximum(wait, 0)
    ran = (wait >= 0) & ((run > 0) | (status != CANCELLED))
    jobs = Jobs.of(
        np.where(asked > 0, asked, np.where(given > 0, given, 1)),
        limit=limit,
        eligible=submit,
        start=np.where(ran, left, np.nan),
        end=left + np.maximum(run, 0) * ran,
        user=np.where(user < 0, 0, _numbered(user.tolist())),
        queue=_numbered(zip(queue.tolist(), partition.tolist(), strict=True)),
    )
    return Trace(ids.astype(np.int64).tolist(), Log(jobs, header.get("MaxProcs") or None))


def _parse(file: IO[str]) -> tuple[dict[str, int], Floats]:
    header, values = {}, array("d")
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise BadLog(f"Line {number} has more than {MAX_LINE:,} characters.")
        if "\0" in line:
            raise BadLog(f"Line {number} is not plain text. Save the log as ASCII or UTF-8.")
        if found := _HEADER.match(line.strip()):
            header[found[1]] = int(found[2])
        if not (words := line.partition(";")[0].split()[:FIELDS]) or words[0].startswith("#"):
            continue
        row = [_number(word, number) for word in words]
        if len(row) < NEEDED:
            raise BadLog(f"Line {number} has {len(row)} of a job's {FIELDS} fields.")
        if row[1] < 0:
            raise BadLog(f"The job in line {number} has no time of submission.")
        values.extend(row + [-1] * (FIELDS - len(row)))
        if len(values) > MAX_JOBS * FIELDS:
            raise BadLog(f"It has more than {MAX_JOBS:,} jobs.")
    return header, np.array(values).reshape(-1, FIELDS)


def _number(word: str, line: int) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not abs(value) < MAX_VALUE:
        raise BadLog(f"Line {line} has {word[:20]!r} where a number of up to 15 digits should be.")
    return value


def _is_repeated(values: Floats) -> np.ndarray:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[places] > 1


def _numbered(values: Iterable[Hashable]) -> list[int]:
    """From 1, in the order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers) + 1) for value in values]
