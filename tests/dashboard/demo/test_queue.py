"""The simulated Slurm's queue: its examples, holds, priorities and reservations."""

import pytest

from dashboard.demo.backfill import moment
from dashboard.demo.simulation.hardware import A100, DAY, H100, HOUR, MINUTE, Scenario
from dashboard.demo.simulation.past import MAINTENANCE
from dashboard.demo.simulation.planning import WEIGHTS
from dashboard.demo.simulation.scheduler import Simulation
from dashboard.demo.simulation.workloads import End
from fleet.models import Provider
from fleet.polling.engine import online_adapter
from fleet.providers import Order, ProviderError, ReservationReport
from fleet.providers.registry import kinds
from fleet.providers.slurm.simulated import DemoSlurmAdapter
from jobs.models import Job

MONDAY = 1_790_553_600  # at midnight, UTC


def named(world, name):
    return next(job for job in world.jobs.values() if job.name == name and job.role and not job.ended)


@pytest.mark.parametrize("gpus", [64, 100, 320, 1000])
def test_at_any_hour_a_long_job_waits_for_the_window_and_starts_once_shortened(gpus):
    for seed in range(12):
        simulation = Simulation(Scenario(MONDAY + seed * (13 * HOUR + 7 * MINUTE), gpus, seed))
        world = simulation.world
        job, window = named(world, "llama-8b-dpo"), world.reservations[MAINTENANCE]
        assert 5.5 * HOUR < window.start - world.now <= 6.5 * HOUR
        assert all(it.deadline <= window.start for it in world.running.values() if window.nodes & it.by_node.keys())
        assert sum(it.gpus for it in world.queues[H100] if not it.role) > gpus / 8
        assert any(it.waits_for == "AssocGrpGRES" for it in world.jobs.values()), seed
        simulation.advance(world.now + 10 * MINUTE)
        assert (job.waits_for, job.limit, job.gpus, job.pool) == ("ReqNodeNotAvail", 720, 4, A100), seed
        assert world.estimates()[job.id] > window.start
        world.set_limit(job, 300)
        world.step()
        assert job.started and window.nodes >= job.by_node.keys(), seed


def test_the_first_in_line_starts_by_its_estimate():
    simulation = Simulation(Scenario(MONDAY + 14 * HOUR))
    world = simulation.world
    points = [job.points for job in world.queues[H100]]
    assert points == sorted(points, reverse=True) and points[0] > points[-2] > points[-1] == 0
    first = next(job for job in world.queues[H100] if job.waits_for == "Resources")
    estimate = world.estimates()[first.id]
    simulation.advance(estimate + MINUTE)
    assert MONDAY + 14 * HOUR < first.started <= estimate + MINUTE


@pytest.mark.parametrize(("more", "reason"), [(0, "DependencyNeverSatisfied"), (120, "None")])
def test_the_evaluation_runs_only_if_the_training_is_extended(more, reason):
    simulation = Simulation(Scenario(MONDAY, 320))
    world = simulation.world
    training, evaluation = named(world, "llama-8b-sft"), named(world, "llama-8b-eval")
    assert (evaluation.waits_for, evaluation.eligible) == ("Dependency", 0)
    world.set_limit(training, training.limit + more)
    simulation.advance(training.due + MINUTE)
    assert (evaluation.waits_for, bool(evaluation.started)) == (reason, training.end is End.COMPLETED)


def test_a_projects_reservation_is_left_to_it_and_mostly_unused():
    simulation = Simulation(Scenario(MONDAY, 320))
    world = simulation.world
    reserved = world.reservations["robotics-deadline"]
    simulation.advance(MONDAY + 3 * HOUR)
    jobs = [*world.past.ended(reserved.start + 1, MONDAY), *world.jobs.values()]
    [job] = [job for job in jobs if reserved.nodes & job.by_node.keys()]
    assert (job.person.project, job.reservation) == ("robotics", reserved.name) and job.gpus <= 4


def test_past_waits_follow_the_crowding():
    past = Simulation(Scenario(MONDAY, 320)).world.past
    waits = {H100: [], A100: []}
    for job in past.ended(MONDAY - 30 * DAY, MONDAY):
        waits.get(job.pool, []).append(job.started - job.eligible)
    assert min(map(len, waits.values())) > 400
    assert sum(waits[H100]) / len(waits[H100]) > HOUR > 3 * sum(waits[A100]) / len(waits[A100])


def test_gpudeck_reads_each_examples_cause(connect, poll):
    world = connect().world
    poll("jobs")  # now that the quotas are known
    names = ("llama-8b-dpo", "tokenizer-ablation-v2", "long-context-128k", "llama-8b-eval", "ocean-emulator-full")
    waits = [Job.objects.get(native_id=named(world, name).id).wait for name in names]
    assert [(wait.cause, wait.held_by, wait.never) for wait in waits] == [
        ("nodes", "", False),
        ("held", "owner", False),
        ("held", "operator", False),
        ("dependency", "", False),
        ("request", "", True),
    ]
    assert waits[3].dependencies[0].label == str(named(world, "llama-8b-sft").id)
    assert Job.objects.filter(state="queued").exclude(waits_on="").exists()
    assert Job.objects.filter(state="queued").exclude(estimated_start=None).count() > 3


def test_the_researcher_shortens_her_job_and_it_runs(connect, poll, api_of, work):
    simulator = connect()
    job, maya = named(simulator.world, "llama-8b-dpo"), api_of("researcher", "maya")
    suggestion = {"minutes": 420, "from_limit": 720}
    assert work(maya.ask(job.id, "shorten", suggestion)).state == "confirmed"
    assert maya.ask(job.id, "shorten", suggestion).status_code == 409
    simulator.simulation.advance(simulator.world.now + 1)
    poll("jobs")
    assert (maya.job(job.id)["state"], maya.job(job.id)["time_limit_minutes"]) == ("running", 300)


def test_holds_are_the_owners_or_the_operators(connect, api, api_of, work):
    world, maya = connect().world, api_of("researcher", "maya")
    job = named(world, "long-context-128k")
    assert maya.ask(job.id, "unhold").status_code == 403
    steps = [(api, "unhold", ""), (maya, "hold", "JobHeldUser"), (maya, "unhold", ""), (api, "hold", "JobHeldAdmin")]
    for who, verb, held in steps:
        assert (work(who.ask(job.id, verb)).state, job.held) == ("confirmed", held)


def test_reservations_are_made_moved_and_cancelled(connect):
    world = connect(320).world
    adapter = online_adapter(Provider.objects.get(name="campus"), 30)

    def send(verb, wanted):
        order = Order(verb, {}, "", privileged=True)
        plan = adapter.plan_reservation(order, wanted)
        plan.send()
        return adapter.check_reservation(order, wanted, plan.expect).done

    def hours(name, first, last, **fields):
        times = moment(world.now + first * HOUR), moment(world.now + last * HOUR)
        return ReservationReport(name, *times, **{"maintenance": False} | fields)

    assert send("reserve", hours("fans", 1, 2, nodes=["a100-01"], maintenance=True))
    assert send("move_reservation", hours("fans", 3, 4, nodes=["a100-01"], maintenance=True))
    assert world.reservations["fans"].start == world.now + 3 * HOUR
    with pytest.raises(ProviderError, match="may still be running"):
        send("reserve", hours("paper", 1, 2, nodes=["a100-01"], accounts=["vision"]))
    assert send("reserve", hours("paper", 72, 80, nodes=["a100-01"], accounts=["vision"]))
    with pytest.raises(ProviderError, match="Jobs run in this reservation"):
        send("cancel_reservation", hours("robotics-deadline", 0, 1, nodes=[]))
    window = world.reservations[MAINTENANCE]
    assert send("cancel_reservation", hours(MAINTENANCE, 0, 1, nodes=[]))
    for _ in range(MINUTE):
        world.step()
    assert MAINTENANCE not in world.reservations
    # Which of the long jobs get its nodes depends on the hour.
    assert any(job.deadline > window.start for job in world.running.values() if window.nodes & job.by_node.keys())


def test_the_parts_of_priorities_come_from_sprio(connect, monkeypatch):
    monkeypatch.setitem(kinds(), "slurm", DemoSlurmAdapter)
    job, campus = named(connect().world, "llama-8b-dpo"), Provider.objects.get(name="campus")
    campus.settings |= {"simulated_logs": True}
    found = online_adapter(campus, 30).fetch("priorities")
    assert found.weights == WEIGHTS and found.parts[str(job.id)].keys() == WEIGHTS.keys()
    assert sum(found.parts[str(job.id)].values()) == job.points
