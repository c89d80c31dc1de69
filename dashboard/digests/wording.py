"""A digest in words. The mail and its preview say the same."""

from typing import NamedTuple

from django.utils import timezone
from django.utils.text import capfirst

from dashboard.digests.contents import MOST_LIMITS, MOST_NAMED, SOON, Digest, Limit, Part
from fleet.providers.utils.text import counted, gpu_hours
from jobs.usage.lines import Line


class Section(NamedTuple):
    title: str
    path: str
    rows: list[tuple[str, list[str]]]  # each label with its lines


def subject_of(digest: Digest) -> str:
    short = any(part.limits for part in digest.parts)
    return f"Your GPU week, {digest.first.day} {digest.first:%b} to {digest.last.day} {digest.last:%b %Y}" + (
        ": something runs out" if short else ""
    )


def sections_of(digest: Digest) -> list[Section]:
    nothing = "Nothing else" if any(part.limits for part in digest.parts) else "Nothing"
    return [Section(_title(part), part.path, _rows(part, nothing)) for part in digest.parts]


def notes_of(digest: Digest) -> list[str]:
    notes = [f"{counted(digest.more_projects, 'more project')} had use too."] if digest.more_projects else []
    return notes + [f"{name} is not answering, so some of its jobs may be missing here." for name in digest.stale]


def body_of(digest: Digest) -> str:
    paragraphs = []
    for section in sections_of(digest):
        rows = (f"{label}: " + "\n  ".join(lines) for label, lines in section.rows)
        paragraphs.append("\n".join([section.title, "-" * min(len(section.title), 60), *rows]))
    return "\n\n".join([*paragraphs, *notes_of(digest)]) + "\n"


def _title(part: Part) -> str:
    if part.project is None:
        return "Your own jobs"
    return f"Project {part.project}" + (f", at {' and '.join(part.only_at)}" if part.only_at else "")


def _rows(part: Part, nothing: str) -> list[tuple[str, list[str]]]:
    week = part.week
    most = [line for line in part.people if line.gpu_hours]
    idlest = sorted((it for it in part.people if it.idle_gpu_hours), key=lambda it: -(it.idle_gpu_hours or 0))
    limits = [_limit(limit) for limit in part.limits[:MOST_LIMITS]]
    limits += [f"And {len(part.limits) - MOST_LIMITS:,} more."] if part.limits[MOST_LIMITS:] else []
    return [
        ("GPU-hours", [_hours(week, part.week_before), *_ranking("Most", most, "gpu_hours")]),
        ("Cost", [_cost(week)]),
        ("Waste", [_waste(week), *_ranking("Most idle", idlest, "idle_gpu_hours")]),
        (
            "Failures",
            [_failures(week), *([f"Mostly: {'; '.join(part.causes)}."] if week.failed and part.causes else [])],
        ),
        ("Runs out", limits or [f"{nothing} that gpudeck can foresee, in the next {SOON.days} days."]),
    ]


def _hours(week: Line, before: Line) -> str:
    if week.gpu_hours is None:
        return "Not known, because the provider does not say how many GPUs the jobs held."
    compared = (
        "" if before.empty or before.gpu_hours is None else f", after {gpu_hours(before.gpu_hours)} the week before"
    )
    return f"{gpu_hours(week.gpu_hours)}{compared}."


def _ranking(label: str, lines: list[Line], figure: str) -> list[str]:
    named = (f"{line.key or 'no owner'} ({gpu_hours(getattr(line, figure))})" for line in lines[:MOST_NAMED])
    return [f"{label}: {', '.join(named)}."] if lines else []


def _cost(week: Line) -> str:
    costs = " and ".join(f"{cost:,.2f} {currency}" for currency, cost in week.cost.items())
    if not week.unpriced_gpu_hours:
        return f"{costs or 'Nothing'}."
    unpriced = f"{gpu_hours(week.unpriced_gpu_hours)} GPU-hours have no price."
    return f"{costs}. Another {unpriced}" if costs else f"Not known: {unpriced}"


def _waste(week: Line) -> str:
    if week.idle_gpu_hours is None or week.use_pct is None:
        return "None." if week.gpu_hours == 0 else "Not known, because the GPUs' use was not measured."
    idle, measured = gpu_hours(week.idle_gpu_hours), gpu_hours(week.measured_gpu_hours)
    return f"{idle} of {measured} measured GPU-hours were idle. The GPUs were {week.use_pct:.0f}% busy on average."


def _failures(week: Line) -> str:
    if ended := week.succeeded + week.failed + week.stopped + week.lost:
        return f"{f'{week.failed:,}' if week.failed else 'None'} of the {counted(ended, 'job')} that ended failed."
    return "No job ended."


def _limit(limit: Limit) -> str:
    left = f"{limit.left:,.1f} {limit.unit}".strip()
    if limit.runs_out_at is None:
        return f"{capfirst(limit.name)} {f'has only {left} left' if limit.left else 'is used up'}."
    day = timezone.localtime(limit.runs_out_at)
    when = f"{day:%a} {day.day} {day:%b}"
    if limit.ends:
        return f"{capfirst(limit.name)} ends on {when}, and still has {left}."
    return f"{capfirst(limit.name)} has {left} left, which lasts until about {when}."
