"""Pre-pulls: downloads into a file storage, with their progress and events."""

from dataclasses import replace
from datetime import datetime
from typing import Any

import msgspec

from fleet.providers.hydra import wire
from fleet.providers.hydra.family import Family, Found
from fleet.providers.hydra.places import Place
from fleet.providers.hydra.redaction import public_address, redact
from fleet.providers.hydra.runs import Run
from fleet.providers.hydra.storages import read_storages, storage_id
from fleet.providers.hydra.values import percent
from fleet.providers.json_api import Records, segment, suppress_absent
from fleet.providers.reports import ENDED_STATES, Event, JobKind, JobListing, JobReport, JobState
from fleet.providers.utils.text import parse_time


class PrePulls(Family[wire.PrePull]):
    kind = JobKind.TRANSFER
    shape = wire.PrePull
    states = {
        "PENDING": JobState.QUEUED,
        "PROCESSING": JobState.RUNNING,
        "READY": JobState.SUCCEEDED,
        "FAILED": JobState.FAILED,
    }
    _storages: Records[tuple[Place, wire.Storage]]

    def path(self, place: Place) -> str:
        return f"{place.prefix}/filesstorages/{segment(place.storage)}/prepulls"

    def path_of(self, job: JobReport) -> str:
        return f"{self.path(Place.of(job.ref))}/{segment(job.ref['name'])}"

    def places(self) -> list[Place]:
        return [place for place, _ in self._storages.items]

    def native_id(self, place: Place, item: Any) -> str:
        storage = storage_id(replace(place, workspace=item.workspace or place.workspace))
        return f"{storage}/{item.name}" if item.name else ""

    def listing(self) -> JobListing:
        self._storages = read_storages(self.hydra)
        listing = super().listing()
        listing.complete &= not self._storages.notices  # an unreadable storage hides its pre-pulls
        listing.notices += self._storages.notices
        return listing

    def report(self, found: Found[wire.PrePull]) -> JobReport:
        item, known, source = found.item, found.known, found.item.source or wire.Source()
        word = (item.status and item.status.phase) or "DATA_SET_PHASE_UNSPECIFIED"
        state, synced_at = self.state(found, word), parse_time(item.last_sync)
        run = Run.of(known, found.created_at)
        notes = {name: known.ref[name] if known else None for name in ("final", "events_after")}
        if known and found.had_ended and _ran_again(known, state, synced_at):
            run = Run.after(known, synced_at if state is JobState.SUCCEEDED else None)
            notes = {"final": False, "events_after": known.ended_at and known.ended_at.isoformat()}
        details: dict[str, object] = {
            "Storage": found.place.storage,
            "Path": item.path,
            "Source type": source.type,
            "Source": public_address(source.uri),
            "Last sync": synced_at and f"{synced_at:%Y-%m-%d %H:%M} UTC",
        }
        job = self.basics(
            found, word, run, details, name=item.name, synced=synced_at and synced_at.isoformat(), **notes
        )
        job.label, job.gpus = f"{found.place.storage}/{item.name}", 0
        job.project = job.project or self.hydra.workspaces.get(item.workspace, "")
        if state is JobState.SUCCEEDED and synced_at and synced_at >= (run.submitted_at or synced_at):
            job.ended_at = synced_at
        if known and notes["final"] and state is known.state:
            job.reason = known.reason
        return job

    def wants_more(self, job: JobReport) -> bool:
        return not job.ref["final"]

    def with_more(self, found: Found[wire.PrePull], job: JobReport) -> JobReport:
        job = msgspec.structs.replace(job, ref={**job.ref, "final": job.state in ENDED_STATES})
        job.events = ()
        with suppress_absent():
            job.progress = self._progress(job) if job.native_state == "PROCESSING" else None
        with suppress_absent():
            job.events = self._events(job, found.item.source)
        if job.state in (JobState.FAILED, JobState.QUEUED):
            job.reason = next((event.message for event in reversed(job.events) if event.warning), "")
        if job.state is JobState.FAILED and not found.known and job.events:
            job.ended_at = job.events[-1].at  # nearer the truth than the moment when it was first listed
        return job

    def _progress(self, job: JobReport) -> float | None:
        sync = self.api.get(f"{self.path_of(job)}/sync-process", wire.Sync, {"cluster": job.ref["cluster"]})
        return percent(sync.sync_process) if sync.status and sync.status.phase == "PROCESSING" else None

    def _events(self, job: JobReport, source: wire.Source | None) -> tuple[Event, ...]:
        items = self.api.items(f"{self.path_of(job)}/events", wire.Event, cluster=job.ref["cluster"])
        events = [_event(item, source) for item in items]
        if after := parse_time(job.ref["events_after"]):
            events = [event for event in events if not event.at or event.at > after]
        return tuple(sorted(events, key=lambda event: event.at.timestamp() if event.at else 0))


def _ran_again(known: JobReport, state: JobState, synced_at: datetime | None) -> bool:
    """A short run may begin and end between two reads."""
    before = parse_time(known.ref["synced"])
    return state is not known.state or bool(before and synced_at and synced_at > before)


def _event(item: wire.Event, source: wire.Source | None) -> Event:
    text = ": ".join(filter(None, [item.reason, item.message]))
    return Event(
        redact(text, source) + (f" ({item.count:,} times)" if item.count > 1 else ""),
        at=parse_time(item.last_timestamp) or parse_time(item.first_timestamp),
        warning=item.type == "WARNING",
    )
