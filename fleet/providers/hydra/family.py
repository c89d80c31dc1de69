"""What fine-tune jobs, servings and pre-pulls share: listing them place by place, and reading one again."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import wire
from fleet.providers.hydra.places import Installation, Place
from fleet.providers.hydra.runs import Run
from fleet.providers.hydra.values import stated
from fleet.providers.json_api import Records, read_in_parallel, segment
from fleet.providers.reports import ENDED_STATES, JobKind, JobListing, JobReport, JobState
from fleet.providers.settings import import_cutoff
from fleet.providers.utils.text import parse_time

W = TypeVar("W", bound=wire.Workload)

DELETING = "DELETING"


@dataclass(frozen=True)
class Found(Generic[W]):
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
        """A lost job was only out of sight."""
        return self.known is not None and self.known.state in ENDED_STATES - {JobState.LOST}


def deleted(job: JobReport) -> JobReport:
    return msgspec.structs.replace(job, state=JobState.STOPPED, native_state="", reason="Deleted", listed=False)


class Family(ABC, Generic[W]):
    kind: ClassVar[JobKind]
    states: ClassVar[dict[str, JobState]]
    shape: type[W]
    runs_again: ClassVar[bool] = True  # so it is shown however long ago it ended

    def __init__(self, hydra: Installation, stored_jobs: StoredJobs) -> None:
        self.hydra = hydra
        self.api = hydra.api
        self.stored_jobs = stored_jobs

    @abstractmethod
    def path(self, place: Place) -> str: ...

    @abstractmethod
    def report(self, found: Found[W]) -> JobReport:
        """From the list's record alone."""

    def path_of(self, job: JobReport) -> str:
        return f"{self.path(Place.of(job.ref))}/{segment(job.native_id)}"

    def places(self) -> list[Place]:
        return [place for place in self.hydra.places if place.workspace is not None]

    def native_id(self, place: Place, item: Any) -> str:
        return str(item.id)

    def wants_more(self, job: JobReport) -> bool:
        return False

    def with_more(self, found: Found[W], job: JobReport) -> JobReport:
        """Adds what takes further calls."""
        return job

    def listing(self) -> JobListing:
        records: Records[Found[W]] = Records()
        answers = self.hydra.ask(self.places(), lambda api, place: api.records(self.path(place), cluster=place.cluster))
        for place, raws in answers:
            self._decode(records, place, raws)
        unique: dict[str, Found[W]] = {}
        for found in records.items:
            if unique.setdefault(found.native_id, found).created != found.created:
                records.notices.append(f"Skipped {found.native_id} of {found.place}: another record has its id.")
        jobs = self._reports(list(unique.values()), records.notices)
        if self.hydra.skipped:
            live = (job for job in self.stored_jobs.live_jobs() if job.kind is self.kind)
            records.unreadable |= {job.native_id for job in live if self.hydra.was_skipped(Place.of(job.ref))}
        records.notices += self.hydra.notices()
        return JobListing(jobs=jobs, kinds=(self.kind,), **records.caveats())

    def read(self, job: JobReport) -> JobReport | None:
        found = self.find(job)
        return next(iter(self._reports([found], [])), None) if found else None

    def find(self, job: JobReport) -> Found[W] | None:
        place = Place.of(job.ref)
        records: Records[Found[W]] = Records()
        self._decode(records, place, self.api.records(self.path(place), cluster=place.cluster))
        found = next((found for found in records.items if found.native_id == job.native_id), None)
        if found is None and (job.native_id in records.unreadable or not records.complete):
            raise ProviderError(Cause.BAD_REPLY, records.notices[0])
        return found

    def outcome(self, job: JobReport) -> list[JobReport]:
        """Its own route is asked, since a list that has missed it once may do so again."""
        place = Place.of(job.ref)
        if not self.hydra.covers(place):
            return []
        if job.native_state == DELETING:
            return [deleted(job)]
        if (item := self.api.find(self.path_of(job), self.shape)) is None:
            return []
        if item.cluster not in ("", place.cluster):
            return []  # the route takes no cluster, and found a pre-pull of that name in another
        if self.native_id(place, item) != job.native_id:
            raise ProviderError(Cause.BAD_REPLY, "Hydra answered with something other than the job.")
        return self._reports([Found(job.native_id, place, item)], [])

    def _decode(self, records: Records[Found[W]], place: Place, raws: list[msgspec.Raw]) -> None:
        records.read(raws, self.shape, partial(self._found, place), partial(self._plain_id, place))

    def _found(self, place: Place, item: W) -> Found[W] | None:
        if self.hydra.is_elsewhere(item.cluster, place):
            return None
        if not (native_id := self.native_id(place, item)):
            raise ValueError("no id")
        return Found(native_id, place, item)

    def _plain_id(self, place: Place, plain: dict[str, Any]) -> str:
        naming = {key: plain[key] for key in ("id", "name", "workspace") if key in plain}
        try:
            return self.native_id(place, msgspec.convert(naming, self.shape, strict=False))
        except msgspec.ValidationError:
            return ""

    def _reports(self, records: list[Found[W]], notices: list[str]) -> list[JobReport]:
        stored = self.stored_jobs.jobs([found.native_id for found in records])
        oldest = import_cutoff(self.hydra.config)
        pairs = []
        for found in records:
            known = stored.get(found.native_id)
            ours = replace(found, known=known) if known and known.ref["created"] == found.created else found
            job = self.report(ours)
            if known or self.runs_again or not job.ended_at or job.ended_at >= oldest:
                pairs.append((ours, job))
        jobs = {job.native_id: job for _, job in pairs}
        wanting = [(found, job) for found, job in pairs if self.wants_more(job)]
        wanting.sort(key=lambda pair: pair[1].state in ENDED_STATES)
        for result in read_in_parallel(self._more_in_time, wanting):
            if not isinstance(result, ProviderError):
                jobs[result.native_id] = result
            elif (notice := f"The progress of some jobs could not be read. {result}") not in notices:
                notices.append(notice)
        return list(jobs.values())

    def _more_in_time(self, pair: tuple[Found[W], JobReport]) -> JobReport:
        """A long history is read over several polls."""
        found, job = pair
        return job if job.state in ENDED_STATES and self.hydra.deadline.half_spent() else self.with_more(found, job)

    def state(self, found: Found[W], word: str) -> JobState:
        """Neither an unknown word nor its deletion brings an ended job back to life."""
        known = found.known
        unchanged = word not in self.states or (word == DELETING and found.had_ended)
        if known and known.state is not JobState.LOST and unchanged:
            return known.state
        return self.states.get(word, JobState.QUEUED)

    def basics(self, found: Found[W], word: str, run: Run, details: dict[str, object], **ref: Any) -> JobReport:
        place, item = found.place, found.item
        return JobReport(
            native_id=found.native_id,
            attempt=f"{found.created}/{run.number}",
            kind=self.kind,
            name=item.name,
            project="" if place.workspace is None else self.hydra.workspaces.get(place.workspace, ""),
            partition=place.cluster,
            state=self.state(found, word),
            native_state=word,
            submitted_at=run.submitted_at,
            restarts=run.number,
            details=stated({"Cluster": place.cluster, "Namespace": item.namespace, **details}),
            ref={**place.ref, "namespace": item.namespace, "created": found.created, "run": run.number, **ref},
        )
