"""The ledger against a sum, quarter-hour by quarter-hour, of what the provider last said."""

import math
from collections import Counter, defaultdict
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from django.db import transaction
from django.test import override_settings
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

from fleet.providers.reports import JobReport, JobState
from jobs.models import Job
from jobs.usage.models import Price
from jobs.usage.reports import GROUPINGS, Selection, itemised, report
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
lengths = st.integers(0, 300) | st.integers(0, 5000)
jobs = st.fixed_dictionaries(
    {
        "owner": st.sampled_from(["alice", "bob"]),
        "project": st.sampled_from(["vision", ""]),
        "gpu_model": st.sampled_from(["a100", "h100"]),
        "gpus": st.sampled_from([1, 3, 8, None]),
        "cost": st.sampled_from([None, 7.5]),
        "queued": st.integers(-300, 100) | st.integers(-4000, 0),
        "runs": st.lists(st.tuples(st.integers(0, 100), lengths), min_size=1, max_size=3),  # waited, ran
        "first_said": st.none() | lengths,  # how long the last run was, before that was corrected
        "state": st.sampled_from(["succeeded", "failed", "stopped"]),
        "never_starts": st.booleans(),
    }
)
PLAIN = {"owner": "alice", "project": "vision", "gpu_model": "a100", "gpus": 3, "cost": None, "queued": -4000}
PLAIN |= {"runs": [(4, 5000)], "first_said": 9, "state": "failed", "never_starts": False}


def reports_of(number, job, origin):
    fields = {name: job[name] for name in ("owner", "project", "gpu_model", "gpus", "cost")}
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


def brute_force(histories, zone, chosen, by, price_change):
    sums, waits = defaultdict(Counter), defaultdict(list)
    for runs in histories:
        for run in runs:
            names = {"owner": run.owner, "project": run.project, "model": run.gpu_model, "provider": "cloud"}

            def keys(moment, names=names):
                day = moment.astimezone(ZoneInfo(zone)).date()
                if chosen.first <= day <= chosen.last and chosen.names.items() <= names.items():
                    yield (names | {"day": str(day), "month": str(day)[:7]})[by], day

            steps = (run.ended_at - run.started_at) // STEP if run.started_at else 0
            for step in range(steps):
                for key, day in keys(run.started_at + step * STEP):
                    sums[key]["gpu_hours" if run.gpus else "unknown_size_hours"] += (run.gpus or 1) / 4
                    if run.cost:
                        sums[key]["USD"] += run.cost / steps
                    elif run.gpu_model == "a100":
                        sums[key]["EUR"] += (run.gpus or 0) / 4 * (3 if day >= price_change else 2)
                    else:
                        sums[key]["unpriced_gpu_hours"] += (run.gpus or 0) / 4
            for key, _ in keys(run.ended_at):
                sums[key][run.state if run is runs[-1] else "requeued"] += 1
                sums[key]["never_started"] += run.started_at is None
                sums[key]["USD"] += 0 if steps else run.cost or 0
            for key, _ in keys(run.submitted_at):
                waits[key].append(((run.started_at or run.ended_at) - run.submitted_at).total_seconds())
    for key, found in waits.items():
        for percent in (50, 95):
            sums[key][f"wait_p{percent}_seconds"] = sorted(found)[math.ceil(len(found) * percent / 100) - 1]
    return {(key, name): value for key, figures in sums.items() for name, value in figures.items() if value}


def flat(lines):
    names = ["gpu_hours", "unknown_size_hours", "unpriced_gpu_hours", "succeeded", "failed", "stopped", "lost"]
    names += ["requeued", "never_started", "wait_p50_seconds", "wait_p95_seconds"]
    figures = {line.key: {name: getattr(line, name) for name in names} | line.cost for line in lines}
    return {(key, name): value for key, found in figures.items() for name, value in found.items() if value}


@seed(7)
@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    change=st.sampled_from(CHANGES),
    drawn=st.lists(jobs, min_size=1, max_size=5),
    edges=st.tuples(st.integers(-2, 0) | st.integers(-70, 0), st.integers(0, 2) | st.integers(0, 70)),
    names=st.fixed_dictionaries({}, optional={"owner": st.just("alice"), "model": st.just("a100")}),
    price_day=st.integers(-40, 40),
    stored_in=st.sampled_from([None, None, "Asia/Tokyo"]),
    pruned=st.booleans(),
)
@example(CHANGES[0], [PLAIN], (0, 0), {}, 0, None, False)
@example(CHANGES[0], [PLAIN], (-50, 40), {"project": "vision"}, -10, "UTC", True)
@pytest.mark.both_databases
def test_reports_equal_a_brute_force_sum(store, change, drawn, edges, names, price_day, stored_in, pruned):
    zone, origin = change[0], at(change[1])
    histories = [list(reports_of(number, job, origin)) for number, job in enumerate(drawn)]
    chosen = Selection(*(origin.date() + timedelta(days=edge) for edge in edges), **names)
    price_change = origin.date() + timedelta(days=price_day)
    with transaction.atomic():
        with override_settings(TIME_ZONE=stored_in or zone):
            for number, job in enumerate(drawn):
                if job["first_said"] is not None:
                    wrong = job | {"runs": [*job["runs"][:-1], (job["runs"][-1][0], job["first_said"])]}
                    store(*reports_of(number, wrong, origin))
            for _ in range(2):
                store(*(run for runs in histories for run in runs))
        if pruned:
            Job.objects.all().delete()
        Price.objects.create(model="A100", per_hour=2, currency="EUR")
        Price.objects.create(model="a100", per_hour=3, currency="EUR", since=price_change)
        with override_settings(TIME_ZONE=zone):
            found = report(chosen, *GROUPINGS)
            items = [line.gpu_hours or 0 for *_, line in itemised(chosen)]
        transaction.set_rollback(True)
    for by in GROUPINGS:
        assert flat(found.lines[by]) == pytest.approx(brute_force(histories, zone, chosen, by, price_change), abs=1e-6)
    assert sum(items) == (found.total.gpu_hours or 0) == sum(line.gpu_hours or 0 for line in found.lines["day"])
