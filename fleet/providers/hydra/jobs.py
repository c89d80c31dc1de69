"""Fine-tune jobs, model servings and pre-pulls. Each kind has a reader, and all are listed place by place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import schemas
from fleet.providers.hydra.client import Installation, Place, public_address, redact
from fleet.providers.hydra.quotas import read_storages, storage_id
from fleet.providers.hydra.schemas import count, nonempty_details, percent, seconds
from fleet.providers.json_api import Records, read_in_parallel, segment, suppress_absent
from fleet.providers.reports import ENDED_STATES, Event, JobKind, JobListing, JobReport, JobState, TrainingPoint
from fleet.providers.settings import import_cutoff
from fleet.providers.utils.text import parse_time

W = TypeVar("W", bound=schemas.Workload)

RUN_TIME_ROUNDING = 10  # seconds: a poll and an action that see the same restart must give it the same time

DELETING = "DELETING"


@dataclass(frozen=True)
class Run:
    """One run of a serving or a pre-pull. Hydra keeps one record for all runs, with one creation time."""

    number: int
    submitted_at: datetime | None

    @classmethod
    def of(cls, known: JobReport | None, created_at: datetime | None) -> "Run":
        return cls(known.ref["run"], known.submitted_at) if known else cls(0, created_at)

    @classmethod
    def after(cls, known: JobReport, not_after: datetime | None = None) -> "Run":
        """The run after `known`, dated by when it was first seen."""
        now = datetime.now(UTC)
        seen = now.replace(second=now.second - now.second % RUN_TIME_ROUNDING, microsecond=0)
        earliest = [known.ended_at, known.submitted_at and known.submitted_at + timedelta(microseconds=1)]
        return cls(known.ref["run"] + 1, max([min(seen, not_after or seen), *filter(None, earliest)]))


@dataclass(frozen=True)
class JobRecord(Generic[W]):
    native_id: str
    place: Place
    item: W
    known: JobReport | None = None  # what is stored of this very record

    @property
    def created_at(self) -> datetime | None:
        return parse_time(self.item.creation_timestamp)

    @property
    def created(self) -> str:
        return self.created_at.isoformat() if self.created_at else ""

    @property
    def had_ended(self) -> bool:
        """A lost job does not count: it was only missing from the lists."""
        return self.known is not None and self.known.state in ENDED_STATES - {JobState.LOST}


def deleted_report(job: JobReport) -> JobReport:
    return msgspec.structs.replace(job, state=JobState.STOPPED, native_state="", reason="Deleted", listed=False)


class JobReader(ABC, Generic[W]):
    """Lists the jobs of one kind, and reads one again."""

    kind: ClassVar[JobKind]
    states: ClassVar[dict[str, JobState]]
    shape: type[W]
    can_run_again: ClassVar[bool] = True  # so it is shown however long ago it ended

    def __init__(self, hydra: Installation, stored_jobs: StoredJobs) -> None:
        self.hydra = hydra
        self.client = hydra.client
        self.stored_jobs = stored_jobs

    @abstractmethod
    def path(self, place: Place) -> str: ...

    @abstractmethod
    def report(self, record: JobRecord[W]) -> JobReport:
        """From the list's record alone."""

    def path_of(self, job: JobReport) -> str:
        return f"{self.path(Place.of(job.ref))}/{segment(job.native_id)}"

    def places(self) -> list[Place]:
        return [place for place in self.hydra.places if place.workspace is not None]

    def native_id(self, place: Place, item: Any) -> str:
        return str(item.id)

    def needs_details(self, job: JobReport) -> bool:
        return False

    def with_details(self, record: JobRecord[W], job: JobReport) -> JobReport:
        """Adds what takes further calls."""
        return job

    def list_jobs(self) -> JobListing:
        records: Records[JobRecord[W]] = Records()
        answers = self.hydra.read_each(
            self.places(), lambda client, place: client.records(self.path(place), cluster=place.cluster)
        )
        for place, raws in answers:
            self._decode(records, place, raws)
        unique: dict[str, JobRecord[W]] = {}
        for record in records.items:
            if unique.setdefault(record.native_id, record).created != record.created:
                records.notices.append(f"Skipped {record.native_id} of {record.place}: another record has its id.")
        jobs = self._reports(list(unique.values()), records.notices)
        if self.hydra.skipped:
            live = (job for job in self.stored_jobs.live_jobs() if job.kind is self.kind)
            records.unreadable |= {job.native_id for job in live if self.hydra.was_skipped(Place.of(job.ref))}
        records.notices += self.hydra.notices()
        return JobListing(jobs=jobs, kinds=(self.kind,), **records.caveats())

    def read_job(self, job: JobReport) -> JobReport | None:
        record = self.find(job)
        return next(iter(self._reports([record], [])), None) if record else None

    def find(self, job: JobReport) -> JobRecord[W] | None:
        place = Place.of(job.ref)
        records: Records[JobRecord[W]] = Records()
        self._decode(records, place, self.client.records(self.path(place), cluster=place.cluster))
        record = next((record for record in records.items if record.native_id == job.native_id), None)
        if record is None and (job.native_id in records.unreadable or not records.complete):
            raise ProviderError(Cause.BAD_REPLY, records.notices[0])
        return record

    def outcome(self, job: JobReport) -> list[JobReport]:
        """Its own route is asked, since a list that has missed it once may do so again."""
        place = Place.of(job.ref)
        if not self.hydra.covers(place):
            return []
        if job.native_state == DELETING:
            return [deleted_report(job)]
        if (item := self.client.find(self.path_of(job), self.shape)) is None:
            return []
        if item.cluster not in ("", place.cluster):
            return []  # the route takes no cluster, and found a pre-pull of that name in another
        if self.native_id(place, item) != job.native_id:
            raise ProviderError(Cause.BAD_REPLY, "Hydra answered with something other than the job.")
        return self._reports([JobRecord(job.native_id, place, item)], [])

    def _decode(self, records: Records[JobRecord[W]], place: Place, raws: list[msgspec.Raw]) -> None:
        records.read(raws, self.shape, partial(self._record, place), partial(self._unreadable_id, place))

    def _record(self, place: Place, item: W) -> JobRecord[W] | None:
        if self.hydra.is_elsewhere(item.cluster, place):
            return None
        if not (native_id := self.native_id(place, item)):
            raise ValueError("no id")
        return JobRecord(native_id, place, item)

    def _unreadable_id(self, place: Place, plain: dict[str, Any]) -> str:
        naming = {key: plain[key] for key in ("id", "name", "workspace") if key in plain}
        try:
            return self.native_id(place, msgspec.convert(naming, self.shape, strict=False))
        except msgspec.ValidationError:
            return ""

    def _reports(self, records: list[JobRecord[W]], notices: list[str]) -> list[JobReport]:
        stored = self.stored_jobs.jobs([record.native_id for record in records])
        oldest = import_cutoff(self.hydra.config)
        pairs = []
        for record in records:
            known = stored.get(record.native_id)
            ours = replace(record, known=known) if known and known.ref["created"] == record.created else record
            job = self.report(ours)
            if known or self.can_run_again or not job.ended_at or job.ended_at >= oldest:
                pairs.append((ours, job))
        jobs = {job.native_id: job for _, job in pairs}
        incomplete = [(record, job) for record, job in pairs if self.needs_details(job)]
        incomplete.sort(key=lambda pair: pair[1].state in ENDED_STATES)
        for result in read_in_parallel(self._details_if_time_allows, incomplete):
            if not isinstance(result, ProviderError):
                jobs[result.native_id] = result
            elif (notice := f"The progress of some jobs could not be read. {result}") not in notices:
                notices.append(notice)
        return list(jobs.values())

    def _details_if_time_allows(self, pair: tuple[JobRecord[W], JobReport]) -> JobReport:
        """A long history is read over several polls."""
        record, job = pair
        return job if job.state in ENDED_STATES and self.hydra.deadline.half_spent() else self.with_details(record, job)

    def state(self, record: JobRecord[W], native_state: str) -> JobState:
        """Neither an unknown state nor its deletion brings an ended job back to life."""
        known = record.known
        unchanged = native_state not in self.states or (native_state == DELETING and record.had_ended)
        if known and known.state is not JobState.LOST and unchanged:
            return known.state
        return self.states.get(native_state, JobState.QUEUED)

    def base_report(
        self, record: JobRecord[W], native_state: str, run: Run, details: dict[str, object], **ref: Any
    ) -> JobReport:
        place, item = record.place, record.item
        return JobReport(
            native_id=record.native_id,
            attempt=f"{record.created}/{run.number}",
            kind=self.kind,
            name=item.name,
            project="" if place.workspace is None else self.hydra.workspaces.get(place.workspace, ""),
            partition=place.cluster,
            state=self.state(record, native_state),
            native_state=native_state,
            submitted_at=run.submitted_at,
            restarts=run.number,
            details=nonempty_details({"Cluster": place.cluster, "Namespace": item.namespace, **details}),
            ref={**place.ref, "namespace": item.namespace, "created": record.created, "run": run.number, **ref},
        )


def _set_size(job: JobReport, asked: schemas.Resources, times: int = 1) -> None:
    """`gpuCores` is assumed to be a percentage of a card. A virtual GPU that names only memory has no known size."""
    job.gpus = count(asked.gpu_count * times)
    if job.gpus and 0 < asked.gpu_cores <= 100:
        job.cards = job.gpus * asked.gpu_cores / 100
    elif job.gpus and (asked.gpu_cores or asked.per_gpu_memory):
        job.gpus = None


def _resource_details(resources: schemas.Resources | None) -> dict[str, object]:
    """As plain numbers, since their units are not published."""
    asked = resources or schemas.Resources()
    return {
        "GPU type": asked.gpu_type,
        "GPU cores asked for": asked.gpu_cores,
        "Memory asked for on each GPU": asked.per_gpu_memory,
        "CPU asked for": asked.cpu,
        "Memory asked for": asked.memory,
    }


# Fine-tune jobs


class FineTuneReader(JobReader[schemas.FineTune]):
    """Fine-tune jobs, with their training metrics."""

    kind = JobKind.BATCH
    shape = schemas.FineTune
    can_run_again = False
    states = {
        "PENDING": JobState.QUEUED,
        "RUNNING": JobState.RUNNING,
        "COMPLETED": JobState.SUCCEEDED,
        "FAILED": JobState.FAILED,
        DELETING: JobState.STOPPING,
    }

    def path(self, place: Place) -> str:
        return f"{place.prefix}/finetune/jobs"

    def report(self, record: JobRecord[schemas.FineTune]) -> JobReport:
        item, ref = record.item, record.known.ref if record.known else {}
        details = {"Configuration": item.config_name, **_resource_details(item.resource_config)}
        job = self.base_report(record, item.status, Run.of(record.known, record.created_at), details)
        if item.resource_config:
            _set_size(job, item.resource_config)
        job.progress = job.ref["progress"] = ref.get("progress")
        if job.state in ENDED_STATES:
            job.ended_at = parse_time(item.completion_timestamp)
        job.ref["final"] = job.state in ENDED_STATES and ref.get("final", False)
        return job if job.ref["final"] else _with_metrics(job, item.metrics or ())

    def needs_details(self, job: JobReport) -> bool:
        return job.native_state not in ("PENDING", DELETING) and not job.ref["final"]

    def with_details(self, record: JobRecord[schemas.FineTune], job: JobReport) -> JobReport:
        """The list may not fill `metrics`."""
        with suppress_absent():
            job = _with_metrics(job, self.client.get(self.path_of(job), schemas.FineTune).metrics or ())
        return msgspec.structs.replace(job, ref={**job.ref, "final": job.state in ENDED_STATES})


def _with_metrics(job: JobReport, metrics: Sequence[schemas.MetricPoint]) -> JobReport:
    points = sorted((item for item in metrics if count(item.current_steps) is not None), key=lambda p: p.current_steps)
    if not points:
        return job
    shares = (percent(point.percentage) for point in reversed(points))
    progress = next((share for share in shares if share is not None), None)
    training = tuple(map(_training_point, points))
    return msgspec.structs.replace(job, training=training, progress=progress, ref={**job.ref, "progress": progress})


def _training_point(point: schemas.MetricPoint) -> TrainingPoint:
    return TrainingPoint(
        step=point.current_steps,
        total_steps=count(point.total_steps) or None,
        epoch=point.epoch,
        loss=point.loss,
        eval_loss=point.eval_loss,
        learning_rate=point.lr,
        accuracy=point.accuracy,
        reward=point.reward,
        elapsed_seconds=seconds(point.elapsed_time),
        remaining_seconds=seconds(point.remaining_time),
    )


# Model servings


class ServingReader(JobReader[schemas.Serving]):
    """A stopped serving stays listed, and starting it begins a new attempt."""

    kind = JobKind.SERVICE
    shape = schemas.Serving
    states = {
        "DEPLOYING": JobState.STARTING,
        "RUNNING": JobState.RUNNING,
        "SCALING": JobState.RUNNING,
        "STOPPED": JobState.STOPPED,
        "FAILED": JobState.FAILED,
        DELETING: JobState.STOPPING,
    }

    def path(self, place: Place) -> str:
        return f"{place.prefix}/model-serving"

    def report(self, record: JobRecord[schemas.Serving]) -> JobReport:
        item, known = record.item, record.known
        run = Run.of(known, record.created_at)
        if known and record.had_ended and self.state(record, item.status) not in (known.state, JobState.STOPPED):
            run = Run.after(known)
        details = {
            "Model": item.model_name,
            "Replicas": str(item.replicas),
            "Nodes of each replica": item.node_size,
            **_resource_details(item.resource_config),
        }
        job = self.base_report(record, item.status, run, details)
        over = record.had_ended or job.state in ENDED_STATES
        if known and over and known.started_at and run.number == known.ref["run"]:
            return job  # an edit is for its next run
        # A stopped one may count no replicas, which says nothing of what it held or would take.
        if item.resource_config and (item.replicas or job.state not in ENDED_STATES):
            # `gpuCount` is assumed to be for each node of each replica.
            _set_size(job, item.resource_config, item.replicas * (item.node_size or 1))
        return job


# Pre-pulls


class PrePullReader(JobReader[schemas.PrePull]):
    """Downloads into a file storage, with their progress and events."""

    kind = JobKind.TRANSFER
    shape = schemas.PrePull
    states = {
        "PENDING": JobState.QUEUED,
        "PROCESSING": JobState.RUNNING,
        "READY": JobState.SUCCEEDED,
        "FAILED": JobState.FAILED,
    }
    _storages: Records[tuple[Place, schemas.Storage]]

    def path(self, place: Place) -> str:
        return f"{place.prefix}/filesstorages/{segment(place.storage)}/prepulls"

    def path_of(self, job: JobReport) -> str:
        return f"{self.path(Place.of(job.ref))}/{segment(job.ref['name'])}"

    def places(self) -> list[Place]:
        return [place for place, _ in self._storages.items]

    def native_id(self, place: Place, item: Any) -> str:
        storage = storage_id(replace(place, workspace=item.workspace or place.workspace))
        return f"{storage}/{item.name}" if item.name else ""

    def list_jobs(self) -> JobListing:
        self._storages = read_storages(self.hydra)
        listing = super().list_jobs()
        listing.complete &= not self._storages.notices  # an unreadable storage hides its pre-pulls
        listing.notices += self._storages.notices
        return listing

    def report(self, record: JobRecord[schemas.PrePull]) -> JobReport:
        item, known, source = record.item, record.known, record.item.source or schemas.Source()
        native_state = (item.status and item.status.phase) or "DATA_SET_PHASE_UNSPECIFIED"
        state, synced_at = self.state(record, native_state), parse_time(item.last_sync)
        run = Run.of(known, record.created_at)
        ref = {name: known.ref[name] if known else None for name in ("final", "events_after")}
        if known and record.had_ended and _ran_again(known, state, synced_at):
            run = Run.after(known, synced_at if state is JobState.SUCCEEDED else None)
            ref = {"final": False, "events_after": known.ended_at and known.ended_at.isoformat()}
        details: dict[str, object] = {
            "Storage": record.place.storage,
            "Path": item.path,
            "Source type": source.type,
            "Source": public_address(source.uri),
            "Last sync": synced_at and f"{synced_at:%Y-%m-%d %H:%M} UTC",
        }
        job = self.base_report(
            record, native_state, run, details, name=item.name, synced=synced_at and synced_at.isoformat(), **ref
        )
        job.label, job.gpus = f"{record.place.storage}/{item.name}", 0
        job.project = job.project or self.hydra.workspaces.get(item.workspace, "")
        if state is JobState.SUCCEEDED and synced_at and synced_at >= (run.submitted_at or synced_at):
            job.ended_at = synced_at
        if known and ref["final"] and state is known.state:
            job.reason = known.reason
        return job

    def needs_details(self, job: JobReport) -> bool:
        return not job.ref["final"]

    def with_details(self, record: JobRecord[schemas.PrePull], job: JobReport) -> JobReport:
        job = msgspec.structs.replace(job, ref={**job.ref, "final": job.state in ENDED_STATES})
        job.events = ()
        with suppress_absent():
            job.progress = self._progress(job) if job.native_state == "PROCESSING" else None
        with suppress_absent():
            job.events = self._events(job, record.item.source)
        if job.state in (JobState.FAILED, JobState.QUEUED):
            job.reason = next((event.message for event in reversed(job.events) if event.warning), "")
        if job.state is JobState.FAILED and not record.known and job.events:
            job.ended_at = job.events[-1].at  # nearer the truth than the moment when it was first listed
        return job

    def _progress(self, job: JobReport) -> float | None:
        sync = self.client.get(f"{self.path_of(job)}/sync-process", schemas.Sync, {"cluster": job.ref["cluster"]})
        return percent(sync.sync_process) if sync.status and sync.status.phase == "PROCESSING" else None

    def _events(self, job: JobReport, source: schemas.Source | None) -> tuple[Event, ...]:
        items = self.client.items(f"{self.path_of(job)}/events", schemas.Event, cluster=job.ref["cluster"])
        events = [_pre_pull_event(item, source) for item in items]
        if after := parse_time(job.ref["events_after"]):
            events = [event for event in events if not event.at or event.at > after]
        return tuple(sorted(events, key=lambda event: event.at.timestamp() if event.at else 0))


def _ran_again(known: JobReport, state: JobState, synced_at: datetime | None) -> bool:
    """A short run may begin and end between two reads.

    One that fails again in that time looks unchanged, so the rerun that began it ends as `unknown`.
    """
    before = parse_time(known.ref["synced"])
    return state is not known.state or bool(before and synced_at and synced_at > before)


def _pre_pull_event(item: schemas.Event, source: schemas.Source | None) -> Event:
    text = ": ".join(filter(None, [item.reason, item.message]))
    return Event(
        redact(text, source) + (f" ({item.count:,} times)" if item.count > 1 else ""),
        at=parse_time(item.last_timestamp) or parse_time(item.first_timestamp),
        warning=item.type == "WARNING",
    )
