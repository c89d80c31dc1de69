"""What a job report, or the lack of one, says about a run."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from fleet import catalog
from fleet.node_intervals import node_models
from fleet.providers.reports import Holding, JobKind, JobReport, JobState
from fleet.providers.utils.text import clean
from jobs.models import Attempt, Job
from jobs.usage.causes import UNKNOWN, change_cause, stated_cause
from jobs.usage.figures import COIN
from jobs.usage.periods import believable, milliseconds
from jobs.usage.runs import HELD, OBSERVED, SUSPENDED, UNCERTAIN, Fact, Interval, Run, by_model, observe, supersede

CLOCK_SKEW = timedelta(minutes=5)  # by which a provider's clock may run ahead of ours
_SKEW = int(CLOCK_SKEW.total_seconds()) * 1000
_BEFORE_RUNNING = (JobState.QUEUED, JobState.STARTING)
MOST_CARDS, _MOST_COST = 10**6, 9e9  # more is not believed, and would overflow the totals


class Sighting(NamedTuple):
    job: Job
    attempt: Attempt
    report: JobReport | None  # None if the poll did not show it
    at: datetime
    last_seen: datetime | None
    started_at: datetime | None  # this and the next as of then, since later reports can change the attempt
    over: bool
    placed: bool = False  # it has been on a node


class Reader:
    """Applies one provider's sightings to their runs."""

    def __init__(self, provider_id: int, nodes: Iterable[str], gap: timedelta = timedelta(), took: float = 0) -> None:
        self.catalog, self.models_at = catalog.current(), node_models(provider_id, map(clean, nodes))
        self.longest_gap, self.slack = gap.total_seconds() * 1000, round(took * 1000)
        self._sizes: dict[tuple[str, int | None, float | None], float | None] = {}  # in cards, by request

    def apply(self, run: Run, seen: Sighting) -> None:
        report, at = seen.report, milliseconds(seen.at)
        last_seen = milliseconds(seen.last_seen) if seen.last_seen else 0
        fact = Fact(at=at, last_seen=last_seen, shape=None, started=believable(seen.started_at, at), over=seen.over)
        if run.started is None and (run.until is None or not seen.over):
            self._take_cause(run, seen, fact)
        if report:
            _take_names(run, report)
            self._take_request(run, seen, report)
            self._take_times(run, seen, report, fact)
            fact.shape = self._shape(run, seen, report)
            fact.stints = self._stints(run, report, fact)
        elif seen.over and seen.job.front_id and not run.intervals and 0 < last_seen < at - self.longest_gap:
            # It was last seen waiting, and its hub does not count the server that it may have run meanwhile.
            asked = self._held(run, Holding("", seen.attempt.gpus), seen.at, seen.job.gpu_model)
            fact.started, fact.shape = last_seen, [asked] if asked.gpus else ()
        if run.covered:
            return
        one_size = all((item.since, item.until) == (fact.started, fact.ended) for item in fact.stints or ())
        if report and report.accounted and report.started_at and fact.started and fact.ended and one_size:
            fact.started = believable(report.started_at, at) or fact.started
            first, sized = report.submitted_at == seen.attempt.queued_at, report.gpus is not None
            fact.shape = by_model(fact.stints) if fact.stints else fact.shape
            supersede(run, fact, first=first, last=not report.goes_on, sized=sized)
        else:
            observe(run, fact)
        if report and run.asked is None and not run.intervals:
            run.asked = self._asked(run, seen, report)
        run.started = believable(seen.started_at, at)

    def _take_cause(self, run: Run, seen: Sighting, fact: Fact) -> None:
        """A cause lasts until another is seen. If that took longer than a poll may, the time between has none."""
        report = seen.report
        if report and not seen.over and fact.started is None:
            if (cause := stated_cause(report)) == run.cause:
                return
            since = fact.last_seen if run.cause or run.eligible else believable(seen.attempt.eligible_at, fact.at)
            if run.cause and since and fact.at - since > self.longest_gap:
                change_cause(run, UNKNOWN, since)
            just_queued = not (run.cause or run.eligible) and since and 0 < fact.at - since <= self.longest_gap
            change_cause(run, cause, since if since and just_queued else fact.at)
        elif run.cause and fact.last_seen:
            end = fact.started or (report and believable(report.ended_at, fact.at))
            if not end or end - fact.last_seen > self.longest_gap:
                change_cause(run, UNKNOWN, fact.last_seen)

    def _take_request(self, run: Run, seen: Sighting, report: JobReport) -> None:
        """What it asks for can be told from what it gets only while it waits."""
        if is_waiting(report) and run.started is None:
            run.asked = self._asked(run, seen, report)
            run.asked_model, run.asked_partition = clean(report.gpu_model), clean(report.partition)
            run.nodes = report.waiting.min_nodes if report.waiting else run.nodes
        if report.holdings and not run.intervals:
            run.nodes = len(report.nodes)
        run.time_limit = report.time_limit or run.time_limit

    def _asked(self, run: Run, seen: Sighting, report: JobReport) -> float | None:
        if (request := (report.gpu_model, report.gpus, report.cards)) not in self._sizes:
            holding = Holding("", report.gpus, cards=report.cards)
            self._sizes[request] = self._held(run, holding, seen.at, report.gpu_model).gpus
        return self._sizes[request]

    def _take_times(self, run: Run, seen: Sighting, report: JobReport, fact: Fact) -> None:
        ended = believable(report.ended_at, fact.at) if seen.over else None
        gone_by = run.gone_by or (seen.attempt.gone_by and milliseconds(seen.attempt.gone_by)) if seen.over else None
        if seen.over and report.ended_at and (ended is None or ended < (fact.started or ended) - _SKEW):
            fact.started, run.untimed = None, True
        elif ended and gone_by and ended > gone_by + _SKEW:
            fact.at, fact.ended, run.gone_by = gone_by, None if run.intervals else gone_by, gone_by
        elif ended and report.end_is_guessed:
            fact.at = min(fact.at, ended)
        else:
            fact.ended = ended
        fact.redated = report.started_at is not None and fact.started != run.started
        goes_on = report.vouched or fact.at - max(run.seen, fact.last_seen) <= self.longest_gap
        # A server whose start nobody dates may have waited for its GPUs until just now.
        fact.unbroken = goes_on if run.intervals else report.started_at is not None
        fact.slack = 0 if report.started_at else self.slack
        fact.changed = believable(report.changed_at, fact.at)
        fact.suspended = None if report.suspended_seconds is None else max(0, report.suspended_seconds) * 1000

    def _stints(self, run: Run, report: JobReport, fact: Fact) -> Sequence[Interval] | None:
        if run.kind == JobKind.PROCESS and fact.started:  # it can be older than its hold on a card
            fact.started = max(fact.started, run.intervals[0].since if run.intervals else fact.last_seen)
            if any(item.until is None and item.condition == HELD for item in run.intervals):
                return None  # the same process is still on it
        dated = ((believable(item.start, fact.at), item) for item in report.stints or ())
        held = [
            replace(self._held(run, item.holding, item.start), since=since, until=believable(item.end, fact.at))
            for since, item in dated
            if since
        ]
        return None if report.stints is None else [item for item in held if item.gpus != 0]

    def _shape(self, run: Run, seen: Sighting, report: JobReport) -> Sequence[Interval]:
        lasting = [item for item in run.intervals if item.until is None and item.condition in (HELD, SUSPENDED)]
        if report.state is JobState.STOPPING and (lasting or not seen.started_at):
            return lasting  # as a run winds down, its provider forgets what it held
        if is_waiting(report) or (seen.placed and not seen.over and not report.holdings):
            return ()
        at, holdings = seen.started_at or seen.at, report.holdings
        counted = any(item.gpus or item.cards for item in holdings) and all(item.gpus is not None for item in holdings)
        if counted and (report.cards is None or any(item.cards for item in holdings)):
            held = [self._held(run, item, at, report.gpu_model) for item in holdings]
        else:
            gpus = seen.attempt.gpus if report.gpus is None else report.gpus
            on_nodes = [
                self._held(run, Holding(it.node, gpus, None, it.model, report.cards), at, report.gpu_model)
                for it in holdings
            ]
            if len({item.model for item in on_nodes}) == 1:
                held = [min(on_nodes, key=lambda item: item.gpus is not None)]
            else:
                held = [self._held(run, Holding("", gpus, cards=report.cards), at, report.gpu_model)]
        condition = SUSPENDED if report.state is JobState.SUSPENDED else HELD
        return [replace(item, condition=condition) for item in by_model([item for item in held if item.gpus != 0])]

    def _held(self, run: Run, holding: Holding, at: datetime, asked_for: str = "") -> Interval:
        devices = None if holding.gpus is None or holding.gpus > MOST_CARDS else max(0, holding.gpus)
        model, gpus = self.size(clean(holding.model or asked_for), holding.node, at, devices)
        if holding.cards is not None:
            gpus = holding.cards if 1e-6 <= holding.cards <= MOST_CARDS else 0 if holding.cards == 0 else None
        return Interval(0, None, HELD, OBSERVED, run.owner, run.project, run.partition, run.qos, model, devices, gpus)

    def size(self, model: str, node: str, at: datetime, devices: int | None) -> tuple[str, float | None]:
        """Accounting often names the node and not the model. What the node had at that time tells."""
        models = {model} if model else self.models_at(clean(node), at) or {""}
        shares = {self.catalog.model(name).share for name in models}
        gpus = devices and (devices * shares.pop() if len(shares) == 1 else None)
        return models.pop() if len(models) == 1 else "", gpus


def note_size(run: Run) -> None:
    """One that was never seen waiting, or that did not say how much it wanted, asked for what it first held."""
    if (run.asked_model is None or not run.asked) and run.intervals:
        certain = [item for item in run.intervals if item.condition != UNCERTAIN] or run.intervals
        sizes = [item.gpus for item in certain if item.since == certain[0].since]
        run.asked = None if None in sizes else sum(filter(None, sizes))


def is_waiting(report: JobReport) -> bool:
    return report.started_at is None and report.state in _BEFORE_RUNNING


def _take_names(run: Run, report: JobReport) -> None:
    """Once a run has ended, only the provider's record changes them."""
    for name in ("owner", "project", "partition", "qos", "name"):
        known, reported = getattr(run, name), getattr(report, name)
        if reported and reported != known and (run.until is None or report.accounted or not known):
            setattr(run, name, clean(reported))
    run.project = run.hub_project or run.project
    run.model = clean(report.gpu_model) or run.model


def describe(run: Run, job: Job, attempt: Attempt, at: int, *, superseded: bool) -> None:
    """Takes what is counted of a run besides its time. `superseded`: the job has a later attempt."""
    if attempt.ended_at is None:
        running = job.state != JobState.QUEUED and (attempt.started_at or job.state != JobState.STARTING)
        outcome, run.until, run.gone_by = "running" if running else "waiting", None, None
    else:
        known = run.outcome if run.until and attempt.outcome == JobState.LOST else ""
        requeued = (superseded and job.kind == JobKind.BATCH) or (run.until and run.outcome == "requeued")
        outcome = "requeued" if requeued else known or str(attempt.outcome)
        ended = None if run.untimed and attempt.started_at else believable(attempt.ended_at, at)
        run.until = min(ended or run.until or at, run.gone_by or 2**62)
    run.label, run.queued = job.label, believable(attempt.queued_at, at)
    run.started = believable(attempt.started_at, at)
    run.tasks = job.tasks or 1 if attempt.started_at is None and outcome != "requeued" else 1
    only_its_end = job.kind == JobKind.SERVER and (run.queued, outcome) == (run.until, JobState.STOPPED)
    if run.started is None:
        run.untimed = bool(attempt.started_at) or outcome in ("succeeded", "running") or only_its_end
    elif run.until is None or run.recorded:
        run.untimed = False
    unseen_start = job.kind == JobKind.PROCESS or (job.kind == JobKind.SERVER and run.started == run.queued)
    eligible = None if run.untimed or unseen_start else believable(attempt.eligible_at, at)
    run.eligible = run.queued and eligible and max(eligible, run.queued)
    if attempt.cost is not None:
        run.cost = round(attempt.cost * COIN) if abs(attempt.cost) < _MOST_COST else None
        run.currency = attempt.currency
    if run.intervals:
        run.model = max(run.intervals, key=lambda it: (it.gpus or 0) * ((it.until or at + 1) - it.since)).model
    elif attempt.gpus == 0:
        run.model = catalog.NO_GPU
    keeps_others = job.kind == JobKind.SERVICE and attempt.gpus == 0  # those count for it
    run.outcome = "" if (run.covered or keeps_others) and not run.intervals else outcome
