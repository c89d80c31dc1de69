"""Whichever polls a hub and its scheduler miss, a server is billed once: at least as seen, at most as held."""

from datetime import timedelta

from django.db import transaction
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from jobs.sync.linking import LATEST_POD
from tests.jobs.usage.helpers import usage
from tests.jobs.usage.hub_simulation import HubSimulation

NOTHING, UNDATED = timedelta(0), timedelta(minutes=2)  # an undated end can be that late
NOT_YET_STALE = timedelta(minutes=4)  # for so long after the last poll, a live job counts up to now
SCHEDULERS = ["kubernetes", "unnamed", "slurm"]
EVENTS = 4 * ["advance"] + 3 * ["poll_hub", "poll_scheduler"]
EVENTS += ["stop", "act_on_hub", "poll_history", "archive_or_restore_scheduler", "archive_or_restore_hub"]
steps = st.lists(st.tuples(st.sampled_from([3600, 2, 20, 100]), st.sampled_from(EVENTS)), min_size=4, max_size=24)


def at_most(run, now):
    if run.recorded:
        return run.ended - run.placed if run.placed else NOTHING
    if not (run.hub_saw or run.scheduler_saw):
        return NOTHING
    start = run.placed if run.running_at(run.scheduler_saw) else run.asked  # a hub knows only when it was asked
    end = run.ended or now
    if run.hub_dated and not (run.scheduler_saw and run.found_gone and run.found_gone + UNDATED < run.hub_dated):
        end = run.hub_dated
    return end - start + UNDATED if run.placed else NOTHING


def surely_seen(run):
    """A very short run can be taken for the next one, as their pods have one name."""
    lasted = run.ended - run.asked > LATEST_POD
    return run.recorded or run.scheduler_saw or (lasted and run.running_at(run.hub_saw))


def at_least(run):
    if run.recorded:
        return run.ended - run.placed if run.placed else NOTHING
    by_scheduler, by_hub = run.running_at(run.scheduler_saw), run.running_at(run.hub_saw)
    dated = [run.ended] if run.hub_dated == run.ended else []
    if not (by_scheduler or by_hub):
        return NOTHING
    return max(by_scheduler + by_hub + dated) - (run.placed if by_scheduler else by_hub[0])


def billed():
    line = usage().get("alice")
    return timedelta(
        seconds=round((line.gpu_hours or 0) * 3600)
    ) if line else NOTHING, line.jobs - line.untimed if line else 0


def play(simulation, drawn, last_polls):
    with transaction.atomic():
        for seconds, event in [*drawn, (20, "stop"), *((20, name) for name in last_polls)]:
            simulation.wait(seconds)
            getattr(simulation, event)()
            if event not in ("advance", "stop"):
                assert billed()[0] <= sum((at_most(run, simulation.now) for run in simulation.runs), NOT_YET_STALE)
        time, jobs = billed()
        transaction.set_rollback(True)
    seen = list(filter(surely_seen, simulation.runs))
    assert (
        sum(map(at_least, seen), NOTHING)
        <= time
        <= sum((at_most(run, simulation.now) for run in simulation.runs), NOTHING)
    )
    assert len(seen) <= jobs <= len(simulation.runs)


def test_a_server_is_billed_once_for_what_was_seen(add_script, clock):
    scripts = {name: add_script(name) for name in ("hub", "scheduler")}

    @seed(7)
    @settings(max_examples=80, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(SCHEDULERS), steps, st.permutations(["poll_hub", "poll_scheduler"]))
    def check(scheduler, drawn, last_polls):
        play(HubSimulation(scripts, clock, scheduler), drawn, last_polls)

    check()
