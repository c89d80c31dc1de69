"""A deployment as a report: a service that holds no GPU itself, with one attempt for each start that we saw."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct

from fleet.providers.json_api import Records
from fleet.providers.nosana import wire
from fleet.providers.nosana.jobs import LABEL_LENGTH, dollars
from fleet.providers.nosana.markets import Markets
from fleet.providers.nosana.masking import without_definition
from fleet.providers.nosana.records import Origin
from fleet.providers.reports import ENDED_STATES, LIVE_STATES, Event, JobKind, JobReport, JobState, Panel
from fleet.providers.utils.text import exact_minutes, parse_time

_STATES = {
    "DRAFT": (JobState.QUEUED, "It is a draft, and waits for someone to start it"),
    "STARTING": (JobState.STARTING, ""),
    "RUNNING": (JobState.RUNNING, ""),
    "STOPPING": (JobState.STOPPING, ""),
    "STOPPED": (JobState.STOPPED, ""),
    "ERROR": (JobState.FAILED, "Nosana gave up on it after an error"),
    "INSUFFICIENT_FUNDS": (JobState.SUSPENDED, "There are not enough credits for its jobs"),  # Nosana keeps trying
    "ARCHIVED": (JobState.STOPPED, "It is archived"),
}
OVER = ("STOPPED", "ERROR", "ARCHIVED")
_ACTIVE = ("STARTING", "RUNNING", "INSUFFICIENT_FUNDS")
# From one status to another that only a new start leads to.
_AFTER_A_START = {"STOPPED": (*_ACTIVE, "STOPPING", "ERROR"), "STOPPING": _ACTIVE, "ERROR": _ACTIVE}


class Notes(Struct, kw_only=True):
    """A deployment's `ref`."""

    strategy: str = ""
    replicas: int | None = None
    rate: float | None = None  # of its newest job
    restarts: int = 0
    updated_at: str = ""
    since: datetime | None = None  # every job made before this has ended and is stored
    settled: str = ""  # its `version` when it was over and so were all its jobs


def notes_of(known: JobReport | None) -> Notes:
    return msgspec.convert(known.ref, Notes) if known else Notes()


def version(deployment: wire.Deployment) -> str:
    return f"{deployment.status} {deployment.updated_at.isoformat()} {deployment.active_jobs}"


def origin_for(deployment: wire.Deployment, row: wire.JobRow) -> Origin:
    return Origin(
        name=deployment.name,
        owner=deployment.owner,
        deployment=deployment.id,
        revision=row.revision,
        confidential=deployment.confidential,
        replaced=deployment.strategy == "INFINITE" and deployment.status in _ACTIVE,
        renewed=deployment.strategy in ("SIMPLE-EXTEND", "INFINITE"),
        rotated=deployment.strategy == "INFINITE",
    )


def read_events(raws: Iterable[msgspec.Raw]) -> tuple[Event, ...]:
    """From newest first to oldest first."""

    def convert(event: wire.DeploymentEvent) -> Event:
        text = ": ".join(filter(None, [event.type.replace("_", " ").capitalize(), without_definition(event.message)]))
        return Event(text, parse_time(event.created_at), warning="ERROR" in event.type or "FAIL" in event.type)

    return tuple(reversed(Records[Event]().read(raws, wire.DeploymentEvent, convert, lambda raw: "").items))


@dataclass
class Seen:
    """A deployment, and what else was read of it this time."""

    deployment: wire.Deployment
    known: JobReport | None
    notes: Notes
    rows: Records[wire.JobRow] | None = None
    events: tuple[Event, ...] | None = None

    @classmethod
    def of(cls, deployment: wire.Deployment, known: JobReport | None) -> "Seen":
        return cls(deployment, known, notes_of(known))


def deployment_report(seen: Seen, markets: Markets) -> JobReport:
    deployment, known = seen.deployment, seen.known
    restarted = bool(known and deployment.status in _AFTER_A_START.get(known.native_state, ()))
    notes = msgspec.structs.replace(
        seen.notes,
        strategy=deployment.strategy,
        replicas=deployment.replicas,
        restarts=seen.notes.restarts + restarted,
        updated_at=deployment.updated_at.isoformat(),
    )
    state, reason = _state(seen)
    submitted_at, started_at, ended_at = _times(seen, restarted)
    endpoints = tuple((item.op_id, str(item.port), item.url) for item in deployment.endpoints)
    return JobReport(
        native_id=deployment.id,
        label=deployment.id[:LABEL_LENGTH],
        attempt=f"{notes.restarts}.{deployment.active_revision}",
        kind=JobKind.SERVICE,
        name=deployment.name,
        owner=deployment.owner,
        partition=markets.name(deployment.market),
        state=state,
        native_state=deployment.status,
        reason=reason,
        gpus=0,
        gpu_model=markets.gpu(deployment.market),
        submitted_at=submitted_at,
        started_at=started_at,
        ended_at=ended_at if state in ENDED_STATES else None,
        time_limit=math.ceil(deployment.timeout) if deployment.timeout else None,
        restarts=notes.restarts or None,
        events=seen.events,
        panels=(Panel("Endpoints", ("Operation", "Port", "Address"), endpoints),) if endpoints else (),
        details=_details(deployment, notes),
        ref=msgspec.to_builtins(notes),
    )


def _state(seen: Seen) -> tuple[JobState, str]:
    status, known = seen.deployment.status, seen.known
    if status not in _STATES:
        state = known.state if known and known.state in LIVE_STATES else JobState.QUEUED
        return state, f"Nosana calls its status {status}"
    state, reason = _STATES[status]
    if status == "ERROR" and seen.events is None and known and known.native_state == status:
        return state, known.reason
    if status == "ERROR":
        return state, next((event.message for event in reversed(seen.events or ()) if event.warning), reason)
    return state, reason


def _times(seen: Seen, restarted: bool) -> tuple[datetime | None, datetime | None, datetime | None]:
    """Nosana dates neither a start nor an end, so its jobs' times and the last change stand in."""
    known, rows = seen.known, seen.rows.items if seen.rows else []
    changed_at = parse_time(seen.deployment.updated_at)
    submitted_at = known.submitted_at if known else parse_time(seen.deployment.created_at)
    if restarted and submitted_at:
        submitted_at = max(changed_at or submitted_at, submitted_at + timedelta(seconds=1))
    starts = filter(None, (wire.from_epoch(row.time_start) for row in rows))
    first_job = min((start for start in starts if not submitted_at or start >= submitted_at), default=None)
    if known and not restarted:  # an end that we saw happen is dated by the store
        return submitted_at, known.started_at or first_job, known.ended_at
    changes = filter(None, [changed_at, *(parse_time(row.updated_at) for row in rows)])
    return submitted_at, first_job, max(changes, default=None)


def _details(deployment: wire.Deployment, notes: Notes) -> dict[str, str]:
    rotation = deployment.rotation_time
    details = {
        "Status": deployment.status,
        "Strategy": deployment.strategy,
        "Schedule": deployment.schedule,
        "Rotation time": exact_minutes(round(rotation)) if rotation else None,
        "Replicas": deployment.replicas,
        "Running jobs": deployment.active_jobs,
        "Revision": deployment.active_revision,
        "Rate": None if notes.rate is None else f"{dollars(notes.rate)} an hour for each job",
        "Confidential": "yes" if deployment.confidential else None,
    }
    return {label: str(value) for label, value in details.items() if value not in (None, "")}
