from collections import Counter, defaultdict
from itertools import pairwise

import pytest

from dashboard.demo.protocols.slurm import past_job
from dashboard.demo.simulation.hardware import DAY, HOUR, Platform, Scenario, build_nodes
from dashboard.demo.simulation.past import Past, maintenance
from dashboard.demo.simulation.scheduler import Simulation
from dashboard.demo.simulation.workloads import End, Role

MONDAY = 1_790_553_600  # at midnight, UTC


def jobs_of(simulation):
    return [(job.id, job.name, job.person, job.started, job.ended, job.end) for job in simulation.world.jobs.values()]


@pytest.mark.parametrize("gpus", [4, 5, 7, 63, 64, 65, 333, 16_000])
def test_a_fleet_has_exactly_its_size_on_every_platform(gpus):
    pools = build_nodes(gpus)
    assert sum(node.size for nodes in pools.values() for node in nodes) == gpus
    assert {pool.platform for pool, nodes in pools.items() if nodes} == set(Platform)


@pytest.mark.parametrize("gpus", [3, 16_001])
def test_other_sizes_are_refused(gpus):
    with pytest.raises(ValueError, match="4 to 16,000 GPUs"):
        Scenario(MONDAY, gpus)


def test_the_seed_decides_everything_however_time_is_stepped():
    at_once, in_steps, other = (Simulation(Scenario(MONDAY, 96, seed)) for seed in (1, 1, 2))
    for simulation in (at_once, other):
        simulation.advance(MONDAY + HOUR)
    for seconds in range(0, HOUR + 1, 45):
        in_steps.advance(MONDAY + seconds)
    assert jobs_of(at_once) == jobs_of(in_steps) != jobs_of(other)


@pytest.mark.parametrize(("gpus", "seed"), [(4, 1), (9, 2), (64, 3), (320, 4), (320, 5), (2000, 6)])
def test_every_seed_has_the_examples(gpus, seed):
    world = Simulation(Scenario(MONDAY + seed * 29 * HOUR, gpus, seed)).world
    roles = {job.role: job for job in world.running.values()}
    assert roles[Role.LATE].natural_end is End.TIMEOUT
    assert roles[Role.LATE].deadline - world.now < HOUR
    assert Role.IDLE in roles
    assert any(job.end is End.FAILED for job in world.servers.values())
    assert any(job.started and not job.ended and not job.is_working(world.now) for job in world.servers.values())
    assert any(node.xids for node in world.nodes.values())
    assert gpus < 320 or [node.holders for node in world.nodes.values() if node.drained_at] == [{}, {}]


def test_the_past_never_shares_a_gpu_or_an_id_and_any_stretch_agrees_with_the_whole():
    past = Simulation(Scenario(MONDAY, 96)).world.past
    month = list(past.ended(MONDAY - 30 * DAY, MONDAY))
    assert len({job.id for job in month}) == len(month) > 2000
    assert all(job.submitted < job.started < job.ended for job in month)
    spells = defaultdict(list)
    for job in month:
        for slot in job.slots:
            spells[slot].append((job.started, job.ended))
    assert all(first[1] <= second[0] for each in spells.values() for first, second in pairwise(sorted(each)))
    by_day = [job for day in range(30) for job in past.ended(MONDAY - (day + 1) * DAY, MONDAY - day * DAY)]
    assert sorted(job.id for job in by_day) == sorted(job.id for job in month)
    assert all(past_job(past.find(job.id), bulky=False) == past_job(job, bulky=False) for job in month[::40])


def test_the_past_has_a_daily_and_a_weekly_rhythm():
    held = Counter()
    for job in Past(Scenario(MONDAY, 320)).ended(MONDAY - 28 * DAY, MONDAY):
        for hour in range(job.started // HOUR + 1, job.ended // HOUR + 1):
            held[(hour - MONDAY // HOUR) % 168] += job.gpus
    wednesday_night, wednesday_afternoon, sunday_afternoon = held[48 + 3], held[48 + 16], held[144 + 16]
    assert wednesday_afternoon > 1.2 * max(wednesday_night, sunday_afternoon)


def test_it_neither_grows_nor_dies_down_and_maintenance_empties_its_nodes():
    simulation = Simulation(Scenario(MONDAY, 64))
    world = simulation.world
    nodes, start, end = maintenance(world.past, world.now)
    for day in range(1, 5):
        simulation.advance(MONDAY + day * DAY)
        assert all(job.ended > world.now - DAY - 120 for job in [*world.jobs.values(), *world.accounting] if job.ended)
        assert sum(map(len, world.queues.values())) < 64 and len(world.servers) < 64
        held = [slot for job in world.running.values() for slot in job.slots]
        assert len(held) == len(set(held)) == sum(len(node.holders) for node in world.nodes.values()) > 16
        assert {job.end for job in world.accounting} >= {End.COMPLETED, End.FAILED}
        during = [job for job in world.accounting if job.started and job.started < end and job.ended > start]
        assert not any(node in nodes for job in during for node in job.by_node)
    assert {Role.LATE, Role.IDLE} <= {job.role for job in world.jobs.values()}
    assert maintenance(world.past, world.now)[1] == start + 7 * DAY
