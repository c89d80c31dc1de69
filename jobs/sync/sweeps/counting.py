"""A sweep's figures. They are always counted from its jobs, so they cannot drift."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from django.db.models import Count, Max, Min, Q, Sum
from django.utils import timezone

from fleet.db import chunks, save_all
from fleet.models import ChangeCounter, Provider
from fleet.providers.reports import ENDED_STATES, HOLDING_STATES, JobState
from jobs.models import Job, Sweep, SweepKind
from jobs.sync.sweeps import indexed
from jobs.sync.sweeps.arrays import array_index, tasks_in_row

NUMBER = r"[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
LARGE = 2000  # jobs. Counting more in each batch of a poll would be a good part of its work

# The first of these that a task is in.
_STATE_OF_ALL = (
    *(JobState.RUNNING, JobState.STARTING, JobState.SUSPENDED, JobState.STOPPING, JobState.QUEUED),
    *(JobState.FAILED, JobState.LOST, JobState.STOPPED, JobState.SUCCEEDED),
)
_FIGURES = {
    "rows": Count("pk"),
    "ranges": Count("pk", filter=~Q(tasks=1)),
    "sized": Count("tasks"),
    "count": Sum("tasks"),
    "limited": Count("deadline"),
    "held": Sum("gpus"),
    **{f"min_{name}": Min(name) for name in ("id", "started_at")},
    **{f"min_{name}": Min(name, filter=~Q((name, ""))) for name in ("name", "label", "gpu_model")},
    **{f"max_{name}": Max(name) for name in ("id", "name", "label", "gpu_model", "gpus", "ended_at", "deadline")},
}


def note_changes(ids: Collection[int]) -> None:
    """Call it under the provider's lock, after jobs of these sweeps were written, moved or deleted."""
    for some in chunks(sorted(ids)):
        sweeps, now = list(Sweep.objects.filter(pk__in=some)), timezone.now()
        if large := [sweep.pk for sweep in sweeps if sweep.job_count > LARGE]:
            Sweep.objects.filter(pk__in=large).update(outdated=True, changed_at=now)
        recount([sweep for sweep in sweeps if sweep.job_count <= LARGE])


def count_outdated(provider: Provider) -> None:
    if sweeps := list(Sweep.objects.filter(provider=provider, outdated=True)):
        for some in chunks(sweeps):
            recount(some)
        ChangeCounter.bump("jobs")


def recount(sweeps: Sequence[Sweep]) -> None:
    """Deletes those that have no job left."""
    if not sweeps:
        return
    found: dict[int, dict[str, Any]] = defaultdict(dict)
    jobs = Job.objects.filter(sweep__id__among={sweep.pk for sweep in sweeps})
    for row in jobs.values("sweep", "state").annotate(**_FIGURES):
        found[row["sweep"]][row["state"]] = row
    if empty := [sweep.pk for sweep in sweeps if sweep.pk not in found]:
        Sweep.objects.filter(pk__in=empty).delete()
    kept = [sweep for sweep in sweeps if sweep.pk in found]
    for sweep in kept:
        _describe(sweep, found[sweep.pk])
    save_all(Sweep, kept)


def _describe(sweep: Sweep, by_state: dict[str, Any]) -> None:
    def values(*figures: str) -> list[Any]:
        return [row[it] for row in by_state.values() for it in figures if row[it] not in (None, "")]

    sweep.state = next(state for state in _STATE_OF_ALL if state in by_state)
    sweep.counts = _counts(sweep, by_state)
    sweep.job_count = sum(values("rows"))
    sweep.first_job, sweep.last_job = min(values("min_id")), max(values("max_id"))
    sweep.waiting_job = by_state.get(JobState.QUEUED, {}).get("min_id")
    sweep.uncounted = sum(values("sized")) < sweep.job_count
    names = values("min_name", "max_name") or [""]
    sweep.name = _pattern(min(names), max(names)) if sweep.kind == SweepKind.BURST else min(names)
    labels = {SweepKind.ARRAY: sweep.key, SweepKind.INDEXED: min(values("min_label"), default="")}
    sweep.label = labels.get(SweepKind(sweep.kind), "")
    held = [row["held"] for state, row in by_state.items() if state in HOLDING_STATES and row["held"] is not None]
    sweep.gpus = min(sum(held), 2**31 - 1) if held else max(values("max_gpus"), default=None)
    models = set(values("min_gpu_model", "max_gpu_model"))
    sweep.gpu_model = min(models) if len(models) == 1 else ""
    renamed = sweep.kind != SweepKind.BURST and len(set(names)) > 1
    lettered = any(map(str.isalpha, "".join(values("min_label", "max_label"))))
    sweep.varied = renamed or lettered
    sweep.started_at = min(values("min_started_at"), default=None)
    sweep.ended_at = max(values("max_ended_at"), default=timezone.now()) if sweep.ended else None
    live = [row for state, row in by_state.items() if state not in ENDED_STATES]
    limited = live and all(row["limited"] == row["rows"] for row in live)
    sweep.deadline = max(row["max_deadline"] for row in live) if limited else None
    sweep.changed_at, sweep.outdated = timezone.now(), False


def _counts(sweep: Sweep, by_state: dict[str, Any]) -> dict[str, int]:
    if sweep.kind == SweepKind.INDEXED:
        counts = Counter[str](run.state for run in indexed.runs_of(sweep.pk, sweep.state))
    else:
        counts = Counter({state: (it["count"] or 0) + it["rows"] - it["sized"] for state, it in by_state.items()})
    if any(row["ranges"] for state, row in by_state.items() if state in ENDED_STATES):
        rows = list(sweep.jobs.values_list("state", "label", "tasks"))
        own = {array_index(label) for _, label, _ in rows}
        for state, label, tasks in rows:
            counts[state] -= (1 if tasks is None else tasks) - tasks_in_row(state, label, tasks, own)
    return {state.value: counts[state] for state in JobState if counts[state] > 0}


def _pattern(first: str, last: str) -> str:
    """The name of a burst, from the first and last in order. A number that may differ is shown as a star."""
    if first == last:
        return first
    common = next((at for at, (one, other) in enumerate(zip(first, last, strict=False)) if one != other), len(first))
    ends = {number.start(): number.end() for number in re.finditer(NUMBER, last)}
    return re.sub(NUMBER, lambda it: it[0] if it.end() == ends.get(it.start()) and it.end() <= common else "*", first)
