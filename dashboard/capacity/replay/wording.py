"""A replay's result in sentences, for the page, the API and the file alike."""

from fleet.providers.utils.text import duration
from jobs.capacity.replay.results import (
    DAY,
    FEWEST_DAYS,
    FEWEST_JOBS,
    LEAST_OVERLAP,
    NEGLIGIBLE_WAIT,
    Answer,
    Check,
    Match,
    Order,
    Policy,
    Result,
    Shift,
    SizeChange,
    SizeMatch,
    Verdict,
)

BACKLOG = 0.01  # of the jobs. If more are left over, the mean alone understates the change
FIGURES = {"mean": "Mean wait", "median": "Median wait", "p90": "90% started within"}
_NOUNS = {"mean": "mean wait", "median": "median wait", "p90": "time within which 90% started"}
_ORDERS = {
    Order.FIRST_COME: "jobs start in the order of asking, with backfilling",
    Order.FAIR_SHARE: "those who have used least go first, with backfilling",
    Order.WHATEVER_FITS: "the oldest job that fits starts",
}


def summary(result: Result) -> str:
    if result.answer:
        return _change(result.answer, hardly_waited=result.verdict is Verdict.NO_WAITS)
    if result.verdict is Verdict.UNCERTAIN:
        return "No answer. The replay matches what happened, but its policies differ too much about the changed fleet."
    return f"No answer. {_mismatch(result.match) if result.match else _shortage(result)}"


def policy_text(policy: Policy) -> str:
    slack = f", and each job blocks its GPUs for {policy.slack:.0%} longer than it ran" if policy.slack else ""
    return _ORDERS[policy.order] + slack


def range_text(shift: Shift, between: str = " to ") -> str:
    return between.join(dict.fromkeys(map(duration, (shift.low, shift.high))))


def right_time(match: Match) -> str:
    return "on the right day" if match.stretch_days == 1 else "in the right week"


def size_text(size: SizeChange | SizeMatch) -> str:
    if size.most_gpus is None:
        return f"Over {size.least_gpus - 1}"
    return str(size.most_gpus) if size.least_gpus == size.most_gpus else f"{size.least_gpus} to {size.most_gpus}"


def _change(answer: Answer, *, hardly_waited: bool) -> str:
    if not (mean := answer.mean):
        return f"None of the {answer.unfit_jobs:,} jobs could have run."
    if max(mean.before, mean.high) < NEGLIGIBLE_WAIT:
        text = "Jobs hardly waited for GPUs, and would hardly have waited with this change."
    elif (after := range_text(mean, " and ")) == duration(mean.before):
        text = f"The mean wait for GPUs would have stayed at {after}."
    else:
        moved = "fallen" if mean.high < mean.before else "risen" if mean.low > mean.before else "gone"
        between = "between " * (duration(mean.low) != duration(mean.high))
        text = f"The mean wait for GPUs would have {moved} from {duration(mean.before)} to {between}{after}."
        if hardly_waited:
            text += " Jobs hardly waited in this period, so such waits could not be checked against real ones."
    if answer.after.still_waiting - answer.before.still_waiting > BACKLOG * answer.jobs:
        text += f" At the period's end, {answer.after.still_waiting:,} jobs would still have been waiting."
    if unfit := answer.unfit_jobs:
        text += f" That leaves out {unfit:,} job{'s' * (unfit > 1)} that could not have run at all."
    return text


def _mismatch(match: Match) -> str:
    if failed := next((check for check in match.checks if check.too_far), None):
        return f"The replay of the real fleet is too far from what happened: {_miss(failed)}."
    share = f"{int(100 * (match.overlap or 0))}% of the waiting {right_time(match)}"
    return f"The replay of the real fleet has only {share}, and needs {LEAST_OVERLAP:.0%}."


def _miss(check: Check) -> str:
    return f"its {_NOUNS[check.figure]} is {duration(check.replayed)}, and the real one was {duration(check.real)}"


def _shortage(result: Result) -> str:
    if not result.scope:
        return "gpudeck did not know these nodes and their jobs at any time in this period."
    if (seconds := result.scope.until - result.scope.since) < FEWEST_DAYS * DAY:
        return f"gpudeck knew the nodes for {duration(seconds)} of this period, and a replay needs {FEWEST_DAYS} days."
    return f"These GPUs had {result.jobs:,} jobs whose wait is known, and a replay needs {FEWEST_JOBS}."
