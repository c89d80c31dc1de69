"""A Nosana job as a report."""

import math
from datetime import UTC, datetime, timedelta

import msgspec

from fleet.providers.nosana import wire
from fleet.providers.nosana.markets import Markets
from fleet.providers.nosana.outcome import Outcome, operations_panel, outcome_of
from fleet.providers.nosana.records import JobRecord, Origin
from fleet.providers.reports import ENDED_STATES, Holding, JobReport, JobState
from fleet.providers.utils.text import parse_time

LABEL_LENGTH = 8  # of a 44-character address
UNSEEN_PATIENCE = timedelta(minutes=30)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 or round(amount, 2) == round(amount, 3) else f"${amount:.3f}"


def job_report(record: JobRecord, markets: Markets, gpus: int | None) -> JobReport:
    wanted, latest, terms = record.wanted, record.latest, record.terms
    origin, known = wanted.origin, wanted.known
    started_at = None if record.state == "QUEUED" else wire.from_epoch(latest.time_start)
    outcome = outcome_of(record) if record.state in wire.ENDED else _while_live(record.state, started_at)
    before = known.ref if known else {}  # the network forgets a job that was stopped while it waited
    market = terms.market or latest.market
    rate = before.get("rate") if terms.usd_reward_per_hour is None else terms.usd_reward_per_hour
    limit = terms.timeout or (before.get("seconds") if record.state in wire.ENDED else None)
    node = latest.node if started_at and latest.node != wire.NO_NODE else None
    runs_out = started_at.timestamp() + limit if started_at and limit and record.state not in wire.ENDED else None
    listed_at = parse_time(wanted.row.created_at) if wanted.row else wire.from_epoch(terms.listed_at)
    cost = _cost(record, started_at)
    details = {
        "Rate": "" if rate is None else f"{dollars(rate)} an hour",
        "Revision": "" if origin.revision is None else str(origin.revision),
        "Rerun of": origin.rerun_of,
    }
    return JobReport(
        native_id=wanted.address,
        label=wanted.address[:LABEL_LENGTH],
        attempt=wanted.address,
        name=origin.name,
        owner=origin.owner,
        parent=origin.deployment,
        partition=markets.name(market),
        state=outcome.state,
        native_state=record.state,
        reason=outcome.reason,
        native_reason=outcome.native_reason,
        exit_code=outcome.exit_code,
        gpus=gpus,
        gpu_model=markets.gpu(market),
        holdings=(Holding(node, gpus, model=markets.gpu(market)),) if node else (),
        submitted_at=known.submitted_at if known else listed_at,  # the sources differ by seconds
        started_at=started_at,
        ended_at=record.ended_at if outcome.state in ENDED_STATES else None,
        deadline=wire.from_epoch(runs_out),
        time_limit=math.ceil(limit / 60) if limit else None,
        cost=cost,
        currency="" if cost is None else "USD",
        panels=operations_panel(record) if record.state in wire.ENDED else (),
        details={label: text for label, text in details.items() if text},
        ref={
            "origin": msgspec.to_builtins(origin),
            "market": market,
            "ipfs": terms.ipfs_job or before.get("ipfs"),
            "seconds": limit,
            "rate": rate,
            "cause": outcome.native_reason,
            "exit_code": outcome.exit_code,
        },
    )


def posted_report(address: str, origin: Origin, at: datetime | None) -> JobReport:
    """A job that Nosana says it has posted, and does not show yet. Nothing but this would lead back to it."""
    return JobReport(
        native_id=address,
        label=address[:LABEL_LENGTH],
        attempt=address,
        name=origin.name,
        owner=origin.owner,
        state=JobState.QUEUED,
        reason="It was posted, and Nosana does not show it yet",
        submitted_at=at,
        details={"Rerun of": origin.rerun_of},
        ref={"origin": msgspec.to_builtins(origin), "unseen": True},
    )


def is_awaited(job: JobReport | None) -> bool:
    """Whether it was posted so recently that Nosana may simply not show it yet."""
    posted_at = job.submitted_at if job and job.ref.get("unseen") else None
    return posted_at is not None and datetime.now(UTC) - posted_at < UNSEEN_PATIENCE


def _while_live(state: str, started_at: datetime | None) -> Outcome:
    if state == "QUEUED":
        return Outcome(JobState.QUEUED, "Waiting for a free node in its market")
    if state == "RUNNING":
        return Outcome(JobState.RUNNING)
    return Outcome(JobState.RUNNING if started_at else JobState.QUEUED, f"Nosana calls its state {state}")


def _cost(record: JobRecord, started_at: datetime | None) -> float | None:
    """As Nosana's own statistics have it: the rate, for the time run up to the limit."""
    rate = record.terms.usd_reward_per_hour
    until = record.ended_at if record.state in wire.ENDED else datetime.now(UTC)
    if rate is None or started_at is None or until is None:
        return None
    seconds = min(max(0.0, (until - started_at).total_seconds()), record.terms.timeout or math.inf)
    # Whole cents while it runs, so that not every poll is a change.
    return round(rate * seconds / 3600, 4 if record.state in wire.ENDED else 2)
