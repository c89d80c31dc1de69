"""A job's use of its GPUs in figures and in plain words. Nothing is concluded from what was not measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from statistics import median

from fleet import catalog
from fleet.models import Machine
from jobs.models import IDLE_AFTER_START, Attempt, GpuSummary, seconds_between
from jobs.usage.costs import Use

ENOUGH_SAMPLES = 10
LOW_USE = 25
LAGS_BELOW = 0.6  # of the other GPUs' median
THROTTLED_SHARE = 0.1
MEMORY_HEADROOM = 1.25


@dataclass(frozen=True)
class Totals:
    mean_util_pct: float | None
    peak_mem_mib: float | None
    energy_kwh: float | None
    idle_gpu_hours: float | None
    measured_pct: float | None


@dataclass(frozen=True)
class Remark:
    tone: str
    finding: str
    advice: str = ""
    since: datetime | None = None


def totals(attempts: Sequence[Attempt], uses: dict[int, Use] | None = None) -> Totals | None:
    """Over all attempts. None if none was ever measured."""
    summaries = [
        summary for attempt in attempts if hasattr(attempt, "gpu_use") for summary in attempt.gpu_use.summaries
    ]
    if not summaries:
        return None
    seconds = sum(summary.seconds for summary in summaries)
    held = sum(_held_seconds(attempt, uses or {}) for attempt in attempts)
    energy = [summary.energy_wh for summary in summaries if summary.energy_wh is not None]
    return Totals(
        mean_util_pct=sum(summary.util_seconds for summary in summaries) / seconds if seconds else None,
        peak_mem_mib=max(
            (summary.peak_mem_mib for summary in summaries if summary.peak_mem_mib is not None), default=None
        ),
        energy_kwh=sum(energy) / 1000 if energy and seconds else None,
        idle_gpu_hours=sum(summary.idle_seconds for summary in summaries) / 3600 if seconds else None,
        measured_pct=min(100.0, 100 * seconds / held) if held else None,
    )


def _held_seconds(attempt: Attempt, uses: dict[int, Use]) -> float:
    if attempt.pk in uses:
        return uses[attempt.pk].device_seconds
    return (attempt.gpus or 0) * (seconds_between(attempt.started_at, attempt.ended_at) or 0)


def card_sizes() -> dict[str, float]:
    """MiB by model, of the cards in the fleet. Only each machine's first card is read, which keeps this cheap."""
    firsts = Machine.objects.values_list("gpus__0__model", "gpus__0__mem_total_mib").distinct()
    known = catalog.current()
    return {known.label(model): size for model, size in firsts if model and size}


def remarks(
    summaries: Sequence[GpuSummary], gpus: int, now: Sequence[GpuSummary] | None, sizes: Mapping[str, float]
) -> list[Remark]:
    """`now` holds the GPUs with a current reading, and is None once the job no longer runs."""
    measured = [summary for summary in summaries if summary.samples >= ENOUGH_SAMPLES]
    known = measured if now is None else [summary for summary in now if summary.util is not None]
    early = [summary for summary in known if summary.is_warming_up]
    idle = [item for item in known if item not in early and (not item.was_busy if now is None else item.is_idle)]
    found = [_idleness(idle, known, max(gpus, len(summaries)), running=now is not None)] if idle else []
    working = [summary for summary in measured if summary not in idle and not summary.is_warming_up and summary.seconds]
    if working:
        found += filter(None, (_lagging(working), _throttled(working), _smaller_card(summaries, sizes)))
        use = sum(summary.util_seconds for summary in working) / sum(summary.seconds for summary in working)
        if use <= LOW_USE:
            advice = "It may wait for data or for its CPUs. Try more loader workers, or larger batches."
            found.append(Remark("warn", f"Low use: {use:.0f}% on average.", advice))
        elif min(len(working), len(known)) >= gpus and not any(remark.tone in ("warn", "bad") for remark in found):
            tense = "were" if now is None else "are"
            found.insert(0, Remark("good", f"Its GPUs {tense} at work: {use:.0f}% on average."))
    if early and now is not None:
        which = f"{len(early)} of its {gpus} GPUs" if len(early) < gpus else "its GPUs" if gpus > 1 else "its GPU"
        advice = f"That is usual while a job loads its data. It gets {IDLE_AFTER_START // 60} minutes to begin."
        found.append(Remark("", f"It has not used {which} yet.", advice))
    if now is not None and (read := len(known)) < gpus:
        which = f"{gpus - read} of its {gpus} GPUs" if read else "its GPUs"
        found.append(Remark("", f"There is no current reading of {which}.", "That is not a sign of idleness."))
    return found or [Remark("", "Too few readings for a verdict.")]


def _idleness(idle: Sequence[GpuSummary], measured: Sequence[GpuSummary], gpus: int, *, running: bool) -> Remark:
    since = max(filter(None, (summary.idle_from for summary in idle)), default=None) if running else None
    if len(idle) >= gpus:
        if not running:
            return Remark("bad", "It never used a GPU while it was measured.", "Check that it can see the GPUs.")
        subject = {1: "Its GPU is", 2: "Both its GPUs are"}.get(gpus, f"All its {gpus} GPUs are")
        return Remark("bad", f"{subject} idle.", "If it is stuck or finished, stop it to free them.", since)
    names = ", ".join(summary.name for summary in idle[:4]) + (f" and {len(idle) - 4} more" if len(idle) > 4 else "")
    if len(measured) < gpus:
        one, many = ("is", "are") if running else ("was", "were")
        verb = one if len(idle) == 1 else many
        return Remark("warn", f"{len(idle)} of its {gpus} GPUs {verb} idle: {names}.", "", since)
    finding = f"It {'uses' if running else 'used'} {gpus - len(idle)} of its {gpus} GPUs. Idle: {names}."
    return Remark("warn", finding, "Ask for fewer GPUs, or start a process on each.", since)


def _lagging(working: Sequence[GpuSummary]) -> Remark | None:
    slowest, *others = sorted(working, key=lambda summary: summary.mean_util or 0)
    usual = median(summary.mean_util or 0 for summary in others) if others else 0
    if usual <= LOW_USE or (slowest.mean_util or 0) >= LAGS_BELOW * usual:
        return None
    finding = f"{slowest.name} lags the rest: {slowest.mean_util:.0f}% against {usual:.0f}%."
    return Remark("warn", finding, "Check that work is spread evenly, and that GPU's health.")


def _throttled(working: Sequence[GpuSummary]) -> Remark | None:
    worst = max(working, key=lambda summary: summary.throttled_seconds / summary.seconds)
    share = worst.throttled_seconds / worst.seconds
    if share < THROTTLED_SHARE:
        return None
    finding = f"Slowed by throttling: {worst.name} was held back for {share:.0%} of the measured time."
    return Remark("warn", finding, "A power cap is normal at full load. Heat is not: see the node's health.")


def _smaller_card(summaries: Sequence[GpuSummary], sizes: Mapping[str, float]) -> Remark | None:
    peaks = [summary.peak_mem_mib for summary in summaries if summary.peak_mem_mib]
    own = min((summary.mem_total_mib for summary in summaries if summary.mem_total_mib), default=0)
    if len(peaks) < len(summaries):
        return None
    fitting = [(size, model) for model, size in sizes.items() if max(peaks) * MEMORY_HEADROOM <= size <= 0.75 * own]
    if not fitting:
        return None
    size, model = min(fitting)
    finding = f"It would fit a smaller card: it needed at most {max(peaks) / 1024:.1f} of {own / 1024:.0f} GiB."
    return Remark("", finding, f"{model} has {size / 1024:.0f} GiB, though it may be slower.")
