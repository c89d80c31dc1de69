"""The ledger against a sum, quarter-hour by quarter-hour, of what the provider last said."""

import math
import random
from collections import Counter, defaultdict
from datetime import timedelta
from itertools import accumulate
from zoneinfo import ZoneInfo

import pytest
from django.db import transaction
from django.test import override_settings
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fleet.models import Feed, Provider
from fleet.polling import engine
from fleet.providers.reports import JobReport, JobState
from jobs.models import Attempt, GpuUse, Job
from jobs.permissions import EVERYONE, OTHERS, Visibility
from jobs.usage.figures import OUTCOMES
from jobs.usage.models import Price
from jobs.usage.reports import itemised, owner_report, report
from jobs.usage.selections import GROUPINGS, Selection
from tests.jobs.usage.helpers import at

STEP = timedelta(minutes=15)
# Clocks that change at 02:00, at midnight, by half an hour, and across a whole day; and an offset of 45 minutes.
CHANGES = [
    ("Europe/Berlin", "2024-03-31"),
    ("Europe/Berlin", "2024-10-27"),
    ("America/Santiago", "2024-09-08"),
    ("America/Havana", "2024-11-03"),
    ("Australia/Lord_Howe", "2024-04-07"),
    ("Pacific/Apia", "2011-12-30"),
    ("Asia/Kathmandu", "2024-02-29"),
    ("UTC", "2024-01-01"),
]
READINGS = {
    "measured_gpu_hours": 0.5,
    "used_gpu_hours": 0.125,
    "idle_gpu_hours": 0.25,
    "energy_kwh": 0.3,
}  # per GPU-hour
COMPARED = ["gpu_hours", "suspended_gpu_hours", "uncertain_gpu_hours", "unknown_size_hours", "unpriced_gpu_hours"]
COMPARED += [*OUTCOMES, *READINGS, "requeued", "never_started", "wait_p50_seconds", "wait_p95_seconds"]
lengths = st.integers(0, 300) | st.integers(0, 5000)
jobs = st.fixed_dictionaries(
    {
        "owner": st.sampled_from(["alice", "bob"]),
        "project": st.sampled_from(["vision", ""]),
        "gpu_model": st.sampled_from(["A100", "H100"]),
        "partition": st.sampled_from(["main", "dev"]),
        "qos": st.sampled_from(["", "urgent"]),
        "gpus": st.sampled_from([1, 3, 8, None]),
        "cost": st.sampled_from([None, 7.5]),
        "queued": st.integers(-300, 100) | st.integers(-4000, 0),
        "runs": st.lists(st.tuples(st.integers(0, 100), lengths), min_size=1, max_size=3),  # waited, ran
        "first_said": st.none() | lengths,  # how long the last run was, before that was corrected
        "state": st.sampled_from(["succeeded", "failed", "stopped"]),
        "never_starts": st.booleans(),
    }
)
PLAIN = {"owner": "alice", "project": "vision", "gpu_model": "A100", "gpus": 3, "cost": None, "queued": -4000}
PLAIN |= {"partition": "main", "qos": ""}
PLAIN |= {"runs": [(4, 5000)], "first_said": 9, "state": "failed", "never_starts": False}


def reports_of(number, job, origin):
    fields = {name: job[name] for name in ("owner", "project", "gpu_model", "partition", "qos", "gpus", "cost")}
    queued = origin + job["queued"] * STEP
    for restarts, (waited, ran) in enumerate(job["runs"]):
        last, start = restarts == len(job["runs"]) - 1, queued + waited * STEP
        never = last and job["never_starts"]
        yield JobReport(
            native_id=str(number),
            state=JobState("stopped" if never else job["state"] if last else "lost"),
            submitted_at=queued,
            started_at=None if never else start,
            ended_at=start if never else start + ran * STEP,
            restarts=restarts,
            listed=False,
            currency="USD",
            **fields,
        )
        queued = start + (ran + 1) * STEP


def names_of(run, provider="cloud"):
    names = {name: getattr(run, name) for name in ("owner", "project", "partition", "qos")}
    return names | {"model": run.gpu_model, "provider": provider}


def quarter(run, cost):
    """What a quarter of an hour adds. `cost` is its part of the provider's own."""
    hours = (run.gpus or 0) / 4
    if run.state is JobState.SUSPENDED:
        return {"gpu_hours": hours, "suspended_gpu_hours": hours}
    money = {"to price": hours} if run.cost is None else {"USD": cost}
    return {"gpu_hours": hours, "unknown_size_hours": (run.gpus is None) / 4, **money}


def facts_of_ended(runs):
    """Each is a moment, the names that it falls under, and what it adds."""
    for run in runs:
        names, steps = names_of(run), (run.ended_at - run.started_at) // STEP if run.started_at else 0
        for step in range(steps):
            yield run.started_at + step * STEP, names, quarter(run, (run.cost or 0) / steps)
        end = {run.state if run is runs[-1] else "requeued": 1, "never_started": int(not run.started_at)}
        yield run.ended_at, names, end | {"USD": 0 if steps else run.cost or 0}
        yield run.submitted_at, names, {"wait": (run.started_at or run.ended_at) - run.submitted_at}


def add_prices(change):
    Price.objects.create(model="A100", per_hour=2, currency="EUR")
    Price.objects.create(model="a100", per_hour=3, currency="EUR", since=change)
    Price.objects.create(model="A100", per_hour=5, currency="EUR", qos="urgent")
    Price.objects.create(model="H100", per_hour=7, currency="EUR", partition="dev")


def price_of(names, changed):
    if names["model"] == "A100":
        return 5 if names["qos"] else 3 if changed else 2
    return 7 if names["partition"] == "dev" else None


def brute_force(facts, zone, chosen, price_change, viewer="everyone"):
    """By grouping. The viewers "private" and "mine" are alice at the provider cloud."""
    sums, waits = defaultdict(Counter), defaultdict(list)
    only_own = viewer == "mine" or (viewer == "private" and {"owner", "project"} & chosen.names.keys())
    for moment, names, figures in facts:
        day, figures = moment.astimezone(ZoneInfo(zone)).date(), dict(figures)
        hidden = viewer != "everyone" and (names["provider"], names["owner"]) != ("cloud", "alice")
        if not (chosen.first <= day <= chosen.last and chosen.names.items() <= names.items()) or (hidden and only_own):
            continue
        hours, price, wait = figures.pop("to price", 0), price_of(names, day >= price_change), figures.pop("wait", None)
        figures |= {"EUR": hours * price} if price else {"unpriced_gpu_hours": hours}
        keys = names | {"day": str(day), "month": str(day)[:7], "tree": names["project"], "cost_centre": ""}
        keys |= dict.fromkeys(("owner", "project", "tree", "cost_centre") if hidden else (), OTHERS)
        for key in keys.items():
            sums[key].update(figures)
            waits[key] += [] if wait is None else [wait.total_seconds()]
    for key, found in waits.items():
        for percent in (50, 95) if found else ():
            sums[key][f"wait_p{percent}_seconds"] = sorted(found)[math.ceil(len(found) * percent / 100) - 1]
    return {(*key, name): value for key, figures in sums.items() for name, value in figures.items() if value}


def figures_of(line):
    """An interval that has only just opened gets a millisecond's share of its run's cost and readings."""
    figures = {name: getattr(line, name) or 0 for name in COMPARED} | line.cost
    return {name: value for name, value in figures.items() if abs(value) > 1e-5}


def flat(found):
    lines = ((by, line) for by in GROUPINGS for line in found.lines[by])
    return {(by, line.key, name): value for by, line in lines for name, value in figures_of(line).items()}


@seed(7)
@settings(max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    change=st.sampled_from(CHANGES),
    drawn=st.lists(jobs, min_size=1, max_size=5),
    edges=st.tuples(st.integers(-2, 0) | st.integers(-70, 0), st.integers(0, 2) | st.integers(0, 70)),
    names=st.fixed_dictionaries({}, optional={"owner": st.just("alice"), "model": st.just("A100")}),
    price_day=st.integers(-40, 40),
    stored_in=st.sampled_from([None, None, "Asia/Tokyo"]),
    pruned=st.booleans(),
)
@example(CHANGES[0], [PLAIN], (0, 0), {}, 0, None, False)
@example(CHANGES[0], [PLAIN], (-50, 40), {"project": "vision"}, -10, "UTC", True)
@pytest.mark.both_databases
def test_reports_equal_a_brute_force_sum(store, change, drawn, edges, names, price_day, stored_in, pruned):
    zone, origin, later = change[0], at(change[1]), f"{int(change[1][:4]) + 2}-01-01"
    histories = [list(reports_of(number, job, origin)) for number, job in enumerate(drawn)]
    chosen = Selection(*(origin.date() + timedelta(days=edge) for edge in edges), **names)
    price_change = origin.date() + timedelta(days=price_day)
    with transaction.atomic():
        with override_settings(TIME_ZONE=stored_in or zone):
            for number, job in enumerate(drawn):
                if job["first_said"] is not None:
                    wrong = job | {"runs": [*job["runs"][:-1], (job["runs"][-1][0], job["first_said"])]}
                    store(*reports_of(number, wrong, origin), seen=later)
            for _ in range(2):
                store(*(run for runs in histories for run in runs), seen=later)
        if pruned:
            Job.objects.all().delete()
        add_prices(price_change)
        with override_settings(TIME_ZONE=zone):
            found = report(chosen, *GROUPINGS)
            items = [line.gpu_hours or 0 for *_, line in itemised(chosen)]
            assert_ranked_alike(chosen)
        transaction.set_rollback(True)
    facts = [fact for runs in histories for fact in facts_of_ended(runs)]
    assert flat(found) == pytest.approx(brute_force(facts, zone, chosen, price_change), abs=1e-6)
    assert sum(items) == (found.total.gpu_hours or 0) == sum(line.gpu_hours or 0 for line in found.lines["day"])


def draw_live_job(chance, number, polls):
    """Its report at each poll, which is when it changes. It may wait throughout, alone or as an array."""
    queued = polls[0] - chance.randint(40, 200) * STEP
    eligible = queued + chance.choice([0, 8]) * STEP
    job = JobReport(native_id=str(number), state=JobState.QUEUED, submitted_at=queued, eligible_at=eligible)
    job = replace(job, owner=chance.choice(["alice", "bob"]), project=chance.choice(["vision", ""]), currency="USD")
    job = replace(job, gpu_model=chance.choice(["A100", "H100"]), partition="main", qos=chance.choice(["", "urgent"]))
    if chance.random() < 0.3:
        waiting = replace(job, tasks=chance.choice([1, 5]), gpus=1)
        return [chance.choice([waiting, waiting, replace(waiting, eligible_at=None, blocked=True)])] * len(polls)
    sized, costed = chance.random() < 0.85, chance.random() < 0.4
    started = polls[0] - chance.randint(1, 30) * STEP
    job, reports = replace(job, state=JobState.RUNNING, started_at=started, gpus=3 if sized else None), []
    for moment in polls:
        if reports and chance.random() < 0.6:
            held = {"gpus": job.gpus and chance.choice([1, 3, 8]), "partition": chance.choice(["main", "dev"])}
            state = JobState(chance.choice(["running", "running", "suspended"]))
            job = replace(job, state=state, changed_at=moment, **held)
        reports.append(replace(job, cost=7.5 * (len(reports) + 1) if costed else None))
    return reports


def facts_of_live(reports, provider, polls, horizon, now, measured):
    last, steps = reports[-1], []
    for run, since, until in zip(reports, [last.started_at, *polls[1:]], [*polls[1:], horizon], strict=True):
        steps += [(since + step * STEP, run) for step in range((until - since) // STEP if last.started_at else 0)]
    size = sum(run.gpus or 1 for _, run in steps if run.state is JobState.RUNNING)
    for moment, run in steps:
        yield moment, names_of(run, provider), quarter(run, (last.cost or 0) * (run.gpus or 1) / size)
        if measured and run.state is JobState.RUNNING:
            yield moment, names_of(run, provider), {name: share * run.gpus / 4 for name, share in READINGS.items()}
    names = names_of(last, provider)
    for step in range((now - horizon) // STEP if last.started_at else 0):
        yield horizon + step * STEP, names, {"uncertain_gpu_hours": (last.gpus or 0) / 4}
    yield horizon, names, {"running" if last.started_at else "waiting": last.tasks}
    for _ in range(0 if last.blocked else last.tasks):
        yield last.submitted_at, names, {"wait": (last.started_at or horizon) - last.eligible_at}


def assert_ranked_alike(chosen, visibility=EVERYONE):
    """The quick ranking gives the rows of the whole report."""
    whole = report(chosen, "owner", "month", visibility=visibility)
    lines = whole.lines["owner"]
    for place in range(len(lines) + 1):
        found, count, most = owner_report(chosen, "month", slice(place, place + 1), visibility)
        assert (count, most) == (len(lines), pytest.approx(lines[0].gpu_hours or 0 if lines else 0))
        assert [line.key for line in found.lines["owner"]] == [line.key for line in lines[place : place + 1]]
        for ours, theirs in zip([found.total, *found.lines["owner"]], [whole.total, *lines[place:]], strict=False):
            assert figures_of(ours) == pytest.approx(figures_of(theirs), abs=1e-4)


def take_readings(provider, native_id, gpu_hours, moment):
    measured, used, idle, energy = (share * gpu_hours for share in READINGS.values())
    summary = {"node": "n1", "index": 0, "machine": 1, "at": moment.timestamp(), "energy_wh": 1000 * energy}
    summary |= {"seconds": 3600 * measured, "util_seconds": 360_000 * used, "idle_seconds": 3600 * idle}
    attempt = Attempt.objects.get(job__provider__name=provider, job__native_id=native_id)
    GpuUse.objects.create(attempt=attempt, gpus=[summary])


@pytest.mark.parametrize("case", range(6))
@pytest.mark.both_databases
def test_live_runs_equal_a_brute_force_sum_and_their_items(script, add_script, store, clock, settings, case):
    """The provider `other` falls silent first. In odd cases `cloud` is polled again, with no news."""

    def poll(name, moment):
        clock(str(moment.replace(tzinfo=None)))
        engine.poll(Feed.objects.get(provider__name=name, name="jobs").pk, force=True)

    chance, (zone, day) = random.Random(case), CHANGES[case]
    settings.TIME_ZONE, origin, scripts = zone, at(day), {"cloud": script, "other": add_script("other")}
    for provider in Provider.objects.all():
        Provider.objects.filter(pk=provider.pk).update(settings=provider.settings | {"same_usernames": True})
    polls = [origin + step * STEP for step in accumulate([-150, *(chance.randint(1, 120) for _ in range(3))])]
    horizons = {"cloud": polls[-1] + case % 2 * chance.randint(1, 150) * STEP, "other": polls[-1]}
    now = horizons["cloud"] + chance.choice([0, 0, 1, 130]) * STEP
    live = {name: [draw_live_job(chance, number, polls) for number in range(8)] for name in scripts}
    for place, moment in enumerate(polls):
        for name, its_script in scripts.items():
            poll(name, moment)  # so that no change lies in a gap
            its_script.jobs = [reports[place] for reports in live[name]]
            poll(name, moment)
    ended = list(reports_of(99, PLAIN | {"queued": -400, "runs": [(4, 240)]}, origin))
    store(*ended)
    facts = list(facts_of_ended(ended))
    for name in scripts:
        for reports in live[name]:
            measured = reports[0].started_at and reports[0].gpus and chance.random() < 0.5
            its_facts = list(facts_of_live(reports, name, polls, horizons[name], now, measured))
            if measured:
                gpu_hours = sum(it.get("energy_kwh", 0) for *_, it in its_facts) / READINGS["energy_kwh"]
                take_readings(name, reports[0].native_id, gpu_hours, polls[-1])
            facts += its_facts
    poll("cloud", horizons["cloud"])
    clock(str(now.replace(tzinfo=None)))
    add_prices(price_change := origin.date() + timedelta(days=chance.randint(-2, 1)))

    own = frozenset({(Provider.objects.get(name="cloud").pk, "alice")})
    viewers = {"everyone": EVERYONE, "private": Visibility(own), "mine": Visibility(own, only_own=True)}
    filters = [{}, {}, {"project": "vision"}, {"model": "A100"}, {"partition": "dev"}, {"qos": "urgent"}]
    for viewer in ("everyone", "everyone", "everyone", "private", "private", "mine"):
        days = (origin.date() + timedelta(days=edge) for edge in sorted(chance.choices([-40, -1, 0, 1, 2, 40], k=2)))
        chosen = Selection(*days, **chance.choice(filters))
        found = report(chosen, *GROUPINGS, visibility=viewers[viewer])
        # Nobody says on which day a cost or a reading arose once its run has gone on since.
        vague = {"USD", *READINGS} if case % 2 else ()
        figures, wanted = (
            {key: value for key, value in side.items() if key[-1] not in vague}
            for side in (flat(found), brute_force(facts, zone, chosen, price_change, viewer))
        )
        assert figures == pytest.approx(wanted, abs=1e-4), (viewer, chosen)
        assert_ranked_alike(chosen, viewers[viewer])
        if viewer != "private":
            items = Counter()
            for *_, line in itemised(chosen, viewers[viewer]):
                items.update(figures_of(line))
            summed = [{k: v for k, v in it.items() if "_seconds" not in k} for it in (items, figures_of(found.total))]
            assert summed[0] == pytest.approx(summed[1], abs=1e-4), (viewer, chosen)
