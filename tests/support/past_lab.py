"""A Slurm lab that lives some days ago and can jump ahead, since sreport knows only whole hours that have passed."""

import os
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.support.lab import SYSTEM, Lab, start
from tests.support.tools import unavailable, wait_for

_STAMP = "%Y-%m-%dT%H:%M:%S"


class PastLab(Lab):
    """Its `day` begins at a midnight of UTC, two or three days ago. It starts an hour before that."""

    def __init__(self, suite):
        self.library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        if self.library is None:
            unavailable("a Slurm lab in the past needs libfaketime")
        super().__init__(suite)
        self.day = (datetime.now(UTC) - timedelta(days=2)).replace(hour=0, minute=0, second=0, microsecond=0)

    def up(self):
        self.folder.joinpath(".lab-slurm").touch()  # the script refuses a folder with files unless it is its own
        self.jump_to(-1)
        with mock.patch.dict(os.environ, LAB_FAKETIME=str(self.library)):
            super().up()

    def jump_to(self, hour):
        """Sets the clock, which runs on from there. Only ever go forward."""
        self.offset = round((self.day + timedelta(hours=hour)).timestamp() - time.time())
        (new := self.folder / "clock.new").write_text(f"{self.offset:+d}\n")
        new.replace(self.folder / "clock")

    def now(self):
        return datetime.now(UTC) + timedelta(seconds=self.offset)

    def sreport(self, *words, hours=(0, 24)):
        """Its lines for these hours of the `day`, split into columns. Times are seconds."""
        first, last = ((self.day + timedelta(hours=hour)).strftime(_STAMP) for hour in hours)
        self.settle()
        self.run("env", "TZ=UTC", "sacctmgr", "-i", "rollup", first, last)
        command = ["sreport", "-n", "-P", "-t", "seconds", *words, f"start={first}", f"end={last}"]
        text = self.run("env", "TZ=UTC", *command)
        return [line.split("|") for line in text.splitlines()]

    def settle(self):
        """Waits until accounting has all that the controller has to tell it."""

        def caught_up():
            live = dict(line.split() for line in self.run("squeue", "-h", "-t", "R,PD", "-o", "%A %T").splitlines())
            command = ["sacct", "-nXP", "-j", ",".join(self.submitted), "-o", "JobIDRaw,State,Eligible,AllocTRES"]
            rows = [line.split("|") for line in self.run(*command).splitlines()] if self.submitted else []
            return (
                len(rows) == len(self.submitted)
                and {job: state for job, state, *_ in rows if state in ("RUNNING", "PENDING")} == live
                # 22.05 sends this time last, and its rollup passes over a job that has none.
                and all(eligible[0].isdigit() for _, _, eligible, held in rows if held)
                and "DBD Agent queue size: 0" in self.run("sdiag")
            )

        wait_for(caught_up, "accounting to catch up")


@contextmanager
def past_lab(suite=SYSTEM):
    """As `empty_lab`. Meanwhile gpudeck, in this process, goes by the lab's clock."""
    with closing(PastLab(suite)) as lab:
        start(lab).run("scancel", "--partition=gpu")
        wait_for(lambda: not lab.run("squeue", "-h"), "the seeded jobs to end")

        class Clock(datetime):
            now = staticmethod(lambda zone: lab.now())

        with (
            mock.patch("django.utils.timezone.now", lab.now),
            mock.patch("fleet.providers.slurm.nodes.datetime", Clock),
            mock.patch("fleet.providers.slurm.jobs.history.time", SimpleNamespace(time=lambda: lab.now().timestamp())),
        ):
            yield lab
