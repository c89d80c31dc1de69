"""Servers as jobs. Names are reused, so each run of a name is a job of its own, told apart by `started`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from fleet.providers.base import StoredJobs
from fleet.providers.dhbw import wire
from fleet.providers.dhbw.api import DhbwApi, may_be_same_person
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records, segment
from fleet.providers.reports import ENDED_STATES, Event, JobKind, JobListing, JobReport, JobState, JobUpdates, Stage
from fleet.providers.utils.progress import read_progress, stage_of
from fleet.providers.utils.text import parse_time

PATH = "/v1/gpu/servers"
LEFT_THE_LIST = "It left the platform's list, which does not say who or what stopped it"
_PENDING = {"spawn": JobState.STARTING, "stop": JobState.STOPPING}


class Servers:
    """The servers as of one read of their list."""

    def __init__(self, api: DhbwApi, stored_jobs: StoredJobs) -> None:
        self.api = api
        self.stored_jobs = stored_jobs

    @cached_property
    def _records(self) -> Records[wire.Server]:
        return Records[wire.Server]().read(
            self.api.pages(PATH),
            wire.Server,
            lambda server: server if server.ready or server.pending else None,  # otherwise it is stopped
            lambda plain: plain["name"] or "-",
        )

    def all(self) -> list[wire.Server]:
        """For actions, which must not take a record that cannot be read for a server that is not there."""
        if self._records.notices:
            raise ProviderError(Cause.BAD_REPLY, f"The list of servers is not complete. {self._records.notices[0]}")
        return self._records.items

    def named(self, name: str) -> wire.Server | None:
        found = next((server for server in self._records.items if server.id == name), None)
        if found is None and (name in self._records.unreadable or not self._records.complete):
            self.all()
        return found

    def is_run(self, job: JobReport, server: wire.Server) -> bool:
        if not may_be_same_person(job.owner, self.api.me.email):
            return False
        if job.ref.get("started") and stamp(server):
            return bool(job.ref["started"] == stamp(server))
        # The hub has no `started` in the first moments of a start and the last of a stop.
        if server.pending == "stop":
            return True
        begun_anew = server.pending == "spawn" and job.state is not JobState.STARTING
        alike = (job.project, job.partition) == (server.project, server.profile)
        return alike and not begun_anew and job.state not in ENDED_STATES

    def listing(self) -> JobListing:
        servers = self._records.items
        known = self.stored_jobs.jobs([server.id for server in servers])
        jobs = [report for server in servers for report in self.reports(server, known.get(server.id))]
        return JobListing(jobs=jobs, kinds=(JobKind.SERVER,), **self._records.caveats())

    def reports(self, server: wire.Server, known: JobReport | None, gpu_class: str = "") -> list[JobReport]:
        """The server's own comes last, after the end of a run whose name it has taken."""
        if known and self.is_run(known, server):
            # The list can still show a start that has failed.
            is_over = known.state in (JobState.FAILED, JobState.STOPPED) and not server.ready
            return [] if is_over else [self.report(server, known, gpu_class)]
        new = self.report(server, None, gpu_class)
        if known is None or known.state in ENDED_STATES:
            return [new]
        if known.state is JobState.STARTING or not may_be_same_person(known.owner, self.api.me.email):
            return [ended(known, JobState.LOST, "Another server has its name, and how it ended is not known"), new]
        return [ended(known, JobState.STOPPED, LEFT_THE_LIST), new]

    def report(self, server: wire.Server, same: JobReport | None, gpu_class: str = "") -> JobReport:
        state = _PENDING.get(server.pending or "", JobState.RUNNING if server.ready else JobState.STARTING)
        asked_at = (same and same.submitted_at) or parse_time(server.started) or datetime.now(UTC)
        before = same.ref if same else {}
        ref = {
            "started": stamp(server) or before.get("started", ""),
            "gpu_class": gpu_class or before.get("gpu_class", ""),
            "image": server.image,
        }
        return JobReport(
            native_id=server.id,
            label=server.name or "default",
            attempt=asked_at.isoformat(),
            kind=JobKind.SERVER,
            name=server.name or "default",
            owner=self.api.me.email,
            project=server.project,
            partition=server.profile,
            state=state,
            native_state=server.pending or "ready",
            gpus=0 if server.profile in self.api.facts.get("gpuless_profiles", ()) else None,
            submitted_at=asked_at,
            restarts=0,  # so that the store never takes a later run of the name for another attempt
            url=server.url.partition("?")[0],
            last_activity=parse_time(server.last_activity),
            details=_details(ref),
            ref=ref,
        )

    def progress(self, name: str) -> wire.Progress | None:
        try:
            return self.api.get(f"{PATH}/{segment(name)}/progress", wire.Progress)
        except ProviderError as error:
            if error.cause is Cause.NOT_FOUND:  # the server was removed, or this version has no such route
                return None
            raise

    def starts(self) -> JobUpdates:
        watched = [job for job in self.stored_jobs.starting_jobs() if job.kind is JobKind.SERVER]
        if not watched:
            return JobUpdates(jobs=[])
        # Progress does not say which run it is about, so the list must.
        listed, owner = {server.id: server for server in self._records.items}, self.api.me.email

        def read(job: JobReport) -> JobReport | None:
            server = listed.get(job.native_id)
            if job.kind is not JobKind.SERVER or not may_be_same_person(job.owner, owner):
                return None
            if (server and not self.is_run(job, server)) or not (progress := self.progress(job.native_id)):
                return None
            if progress.failed:
                return failed(job, progress)
            if server is None or not (progress.starting or progress.ready):
                return None
            report = _with_steps(self.report(server, job), progress)
            if progress.ready and report.state is JobState.STARTING:
                return replace(report, state=JobState.RUNNING, native_state="ready")
            return report

        return read_progress(self.stored_jobs, read)

    def outcome(self, job: JobReport) -> list[JobReport]:
        if not may_be_same_person(job.owner, self.api.me.email):
            return []  # the token is now someone else's, and cannot see it
        if progress := self.progress(job.native_id):
            if progress.starting or progress.ready:  # the list missed it, or the next one will show a later run
                return [replace(job, restarts=0, details=_details(job.ref))]
            if progress.failed and (job.state is JobState.STARTING or job.started_at is None):
                return [replace(failed(job, progress), listed=False)]
        return [replace(ended(job, JobState.STOPPED, LEFT_THE_LIST), listed=False)]


def stamp(server: wire.Server) -> str:
    started = parse_time(server.started)
    return started.isoformat() if started else ""


def ended(job: JobReport, state: JobState, reason: str) -> JobReport:
    return replace(job, state=state, native_state="", reason=reason, restarts=0, details=_details(job.ref), listed=True)


def failed(job: JobReport, progress: wire.Progress) -> JobReport:
    reason = progress.message or "The start failed, and the platform gives no reason"
    report = _with_steps(ended(job, JobState.FAILED, reason), progress)
    last = Event(reason, stage=Stage.FAILED, warning=True)
    # With no steps in the reply, those that were stored say more than this one would.
    return replace(report, events=(*report.events, last)) if report.events else report


def _with_steps(report: JobReport, progress: wire.Progress) -> JobReport:
    steps = progress.events or []
    events = tuple(
        Event(step.message, stage=stage_of(step.message), warning="[Warning]" in step.message)
        for step in steps
        if step.message
    )
    percent = next((step.progress for step in reversed(steps) if step.progress is not None), None)
    return replace(report, events=events or None, progress=percent)


def _details(ref: Mapping[str, Any]) -> dict[str, str]:
    return {label: ref[key] for label, key in (("GPU class", "gpu_class"), ("Image", "image")) if ref.get(key)}
