"""Runs the replays that were asked for, one at a time in the whole installation, each in a process of its own.

A minute of Python in one of the worker's threads would slow all its polls, and its arrays would stay in the worker's
memory. The process only reads. The thread that waits for it does the writing, so no low priority delays a transaction.
"""

import logging
import os
import subprocess
import sys
import threading
import time
import uuid
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
from django.db import IntegrityError, transaction
from django.db.models import F, QuerySet
from django.utils import timezone

from fleet import leases
from fleet.db import retry_during_outage
from jobs.capacity.replay.models import OPEN, Replay, State

logger = logging.getLogger(__name__)

# With -P, a `jobs` or `dashboard` in the working directory is not imported in place of ours.
COMMAND = (sys.executable, "-P", "-m", "dashboard.cli.replay")
LEASE_SECONDS, REPORT_SECONDS, LONGEST_SECONDS = 30, 0.5, 900
MOST_DEATHS = 2
DIED = "Its process was ended twice. The server may be short of memory: try a shorter period."
BROKE = "gpudeck could not replay this period. An admin finds the reason in the poll worker's log."
TOO_SLOW = (
    f"It was stopped after {LONGEST_SECONDS // 60} minutes. Try a shorter period, or when the server is less busy."
)

stopping = threading.Event()


class Report(msgspec.Struct, omit_defaults=True):
    """One line that the process prints. The last has a result or an error."""

    progress: float = 0
    result: str = ""
    error: str = ""


def work_off() -> None:
    while not stopping.is_set() and Replay.objects.filter(state__in=OPEN).exists():
        running = Replay.objects.filter(state=State.RUNNING)
        _note_death(running.filter(leases.unleased()))
        if running.exists() or not (claimed := _claim()):
            return
        _run(*claimed)


def _claim() -> tuple[int, QuerySet[Replay]] | None:
    """With the row, for as long as it is ours and not cancelled."""
    queued, lease = Replay.objects.filter(state=State.QUEUED), uuid.uuid4().hex
    if (pk := queued.order_by("pk").values_list("pk", flat=True).first()) is None:
        return None
    until = timezone.now() + timedelta(seconds=LEASE_SECONDS)
    try:
        with transaction.atomic():
            taken = queued.filter(pk=pk).update(state=State.RUNNING, lease=lease, leased_until=until)
    except IntegrityError:  # another worker has just begun one
        return None
    return (pk, Replay.objects.filter(pk=pk, state=State.RUNNING, lease=lease)) if taken else None


def _note_death(rows: QuerySet[Replay]) -> None:
    if rows.exists():
        _end(rows.filter(deaths__gte=MOST_DEATHS - 1), State.FAILED, error=DIED)
        rows.update(state=State.QUEUED, progress=0, deaths=F("deaths") + 1)


def _end(rows: QuerySet[Replay], state: State, **values: Any) -> None:
    retry_during_outage(partial(rows.update, state=state, ended_at=timezone.now(), **values))


def _run(pk: int, ours: QuerySet[Replay]) -> None:
    """The process ends when its input does, and so with this worker, however that dies."""
    theirs, lifeline = os.pipe()
    try:
        with subprocess.Popen([*COMMAND, str(pk)], stdin=theirs, stdout=subprocess.PIPE) as process:
            try:
                _follow(process, ours)
            finally:
                process.kill()
    except OSError:
        logger.exception("Replay %d could not be started", pk)
        _end(ours, State.FAILED, error=BROKE)
    finally:
        os.close(theirs)
        os.close(lifeline)


def _follow(process: "subprocess.Popen[bytes]", ours: QuerySet[Replay]) -> None:
    give_up_at = time.monotonic() + LONGEST_SECONDS
    while True:
        try:
            report = _last_report(process.communicate(timeout=REPORT_SECONDS)[0])
            break
        except subprocess.TimeoutExpired as so_far:
            progress = _last_report(so_far.output or b"").progress
        if stopping.is_set():
            ours.update(state=State.QUEUED, progress=0)
        elif time.monotonic() > give_up_at:
            _end(ours, State.FAILED, error=TOO_SLOW)
        if not retry_during_outage(partial(leases.renew, ours, LEASE_SECONDS, progress=progress)):
            return
    if report.result:
        _end(ours, State.DONE, progress=1, stored_result=report.result)
    elif process.returncode < 0:
        _note_death(ours)
    else:
        _end(ours, State.FAILED, error=report.error or BROKE)


def _last_report(output: bytes) -> Report:
    whole = output.split(b"\n")[:-1]
    return msgspec.json.decode(whole[-1], type=Report) if whole else Report()
