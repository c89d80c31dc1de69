"""The process in which a worker has one replay computed. It takes the replay's id, and prints `Report`s."""

import logging
import os
import sys
import threading
from typing import BinaryIO

import msgspec

from dashboard.cli.startup import start_django

NICENESS = 10

logger = logging.getLogger("dashboard.capacity.replay")


def main() -> None:
    os.nice(NICENESS)
    threading.Thread(target=_end_with_worker, daemon=True).start()
    with os.fdopen(os.dup(1), "wb") as reports:
        os.dup2(2, 1)  # whatever else is printed belongs in the worker's log
        start_django(migrate=False)
        _replay(int(sys.argv[1]), reports)


def _end_with_worker() -> None:
    os.read(0, 1)
    os._exit(1)


def _replay(pk: int, reports: BinaryIO) -> None:
    from dashboard.capacity.replay.worker import BROKE, Report
    from jobs.capacity.replay.history import answer
    from jobs.capacity.replay.models import Replay
    from jobs.capacity.replay.runs import CannotReplay

    def tell(report: Report) -> None:
        reports.write(msgspec.json.encode(report) + b"\n")
        reports.flush()

    try:
        result = answer(Replay.objects.get(pk=pk), lambda share: tell(Report(share)))
        tell(Report(1, msgspec.json.encode(result).decode()))
    except CannotReplay as error:
        tell(Report(error=str(error)))
    except Exception:
        logger.exception("Replay %d failed", pk)
        tell(Report(error=BROKE))


if __name__ == "__main__":
    main()
