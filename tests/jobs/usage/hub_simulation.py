"""One person's server on a hub and a scheduler, played step by step, with a note of who saw what."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec

from fleet import config
from fleet.models import Provider
from fleet.polling import engine
from fleet.providers.base import Evidence
from fleet.providers.jupyterhub.client import UserServer
from fleet.providers.jupyterhub.jobs import ended_report, live_report
from fleet.providers.jupyterhub.schemas import Server
from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from jobs.actions import JobTargets
from jobs.sync.change_detection import DatabaseJobs
from jobs.sync.ingest import store_jobs
from tests.jobs.usage.helpers import at
from tests.jobs.usage.hub import ALIASES, CONFIG, POD, raw

STILL_LISTED = timedelta(minutes=5)  # Slurm's MinJobAge


@dataclass
class Run:
    number: int
    asked: datetime
    placed: datetime | None = None
    ended: datetime | None = None
    hub_saw: list = field(default_factory=list)  # when it was live
    hub_dated: datetime | None = None  # the end that the hub gave it, which can be a later run's
    scheduler_saw: list = field(default_factory=list)
    found_gone: datetime | None = None
    recorded: bool = False  # the scheduler has reported the whole run

    def running_at(self, times):
        return [moment for moment in times if self.placed and moment >= self.placed]


class HubSimulation:
    """`scheduler` is "slurm", "kubernetes", or "unnamed" for a hub that does not say which pod it uses."""

    def __init__(self, scripts, clock, scheduler):
        self.scripts, self.clock, self.slurm, self.named = scripts, clock, scheduler == "slurm", scheduler != "unnamed"
        self.now, self.runs = at("2024-03-10 10:00"), []

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
        self.clock(str(self.now.replace(tzinfo=None)))

    @property
    def live(self):
        return self.runs[-1] if self.runs and not self.runs[-1].ended else None

    def advance(self):
        """The next thing in a server's life."""
        if not self.live:
            self.runs.append(Run(len(self.runs), self.now))
        elif not self.live.placed:
            self.live.placed = self.now
        else:
            self.live.ended = self.now

    def stop(self):
        if self.live:
            self.live.ended = self.now

    def poll_hub(self):
        if provider := self._active("hub"):
            self._poll(provider, self._hub_reports(provider))

    def act_on_hub(self):
        if (provider := self._active("hub")) and provider.jobs.exists():
            JobTargets().store(provider, Evidence(None, jobs=self._hub_reports(provider)), self.now)

    def poll_scheduler(self):
        if not (provider := self._active("scheduler")):
            return
        shown = [run for run in self.runs if not run.ended or (self.slurm and self.now - run.ended < STILL_LISTED)]
        listed = set(provider.jobs.filter(listed=True).values_list("native_id", flat=True))
        asked_about = [run for run in self.runs if self.slurm and run not in shown and str(run.number) in listed]
        self.scripts["scheduler"].outcomes = [self._job(run, listed=False) for run in asked_about]
        self._poll(provider, [self._job(run) for run in shown])
        for run in self.runs:
            if not run.ended:
                run.scheduler_saw.append(self.now)
            else:
                run.found_gone = run.found_gone or self.now
                run.recorded |= run in shown or run in asked_about

    def poll_history(self):
        if self.slurm and (provider := self._active("scheduler")):
            self.poll_scheduler()  # only a listing ends a job
            ended = [run for run in self.runs if run.ended]
            store_jobs(provider, [self._job(run, listed=False) for run in ended], self.now)
            for run in ended:
                run.recorded = True

    def archive_or_restore_hub(self):
        self._toggle("hub")

    def archive_or_restore_scheduler(self):
        self._toggle("scheduler")

    def _toggle(self, name):
        provider = Provider.objects.get(name=name)
        config.set_archived(provider, archived=not provider.archived_at)

    def _active(self, name):
        return Provider.objects.filter(name=name, archived_at=None).first()

    def _poll(self, provider, reports):
        self.scripts[provider.name].jobs = reports
        feed = provider.feeds.get(name="jobs")
        engine.poll(feed.pk, force=True)
        feed.refresh_from_db()
        assert not feed.error

    def _hub_reports(self, provider):
        if not self.runs:
            return []
        run, known = self.runs[-1], DatabaseJobs(provider).jobs(["alice/"]).get("alice/")
        options = raw({"profile": "small"})
        if run.ended:
            server = Server(False, True, last_activity=run.ended, user_options=options)
            if last_seen := next((old for old in reversed(self.runs) if old.hub_saw), None):
                last_seen.hub_dated = last_seen.hub_dated or run.ended
            return [ended_report(UserServer("alice", "", [], server), known, CONFIG, None)]
        run.hub_saw.append(self.now)
        state = raw({"job_id": str(run.number)} if self.slurm else POD if self.named else {})
        server = Server(bool(run.placed), False, started=run.asked, user_options=options, state=state)
        server = msgspec.structs.replace(server, pending=None if run.placed else "spawn")
        return [live_report(UserServer("alice", "", [], server), known, CONFIG)]

    def _job(self, run, listed=True):
        return JobReport(
            native_id=str(run.number),
            kind=JobKind.BATCH if self.slurm else JobKind.SERVER,
            state=JobState.STOPPED if run.ended else JobState.RUNNING if run.placed else JobState.QUEUED,
            name="jupyter-alice",
            owner="alice",
            gpus=1,
            gpu_model="a100",
            holdings=(Holding("gpu01", 1),) if run.placed else (),
            aliases=() if self.slurm else ALIASES,
            submitted_at=run.asked + timedelta(seconds=1),
            started_at=run.placed,
            ended_at=run.ended,
            listed=listed,
        )
