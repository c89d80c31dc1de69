import pytest

from fleet.models import Provider
from fleet.providers.reports import WaitCause
from jobs.queue.blockers import find_blockers
from jobs.queue.history import latest_attempts
from jobs.queue.shared_pools import SharedPools
from jobs.queue.snapshot import Pool, take_snapshot
from tests.jobs.queue.cluster import HOUR, Cluster, node


@pytest.fixture
def cluster(script):
    return Cluster(Provider.objects.get())


def divide(cluster, known=()):
    pools = SharedPools(snapshot := take_snapshot(cluster.provider))
    pools.fill(find_blockers(snapshot), known)
    return pools


def waiting(cluster, known=()):
    return {pool.key.model: [job.label for job in pool.waiting] for pool in divide(cluster, known).all}


def test_partitions_that_share_nodes_of_a_model_are_one_pool(cluster):
    cluster.add_nodes(
        node("n1", partitions=("a", "z")),
        node("n2", partitions=("b", "z"), state="down"),
        node("n3", partitions=("own",)),
        node("n4", "v100", ("a",)),
    )
    assert {tuple(pool.pools): (pool.installed, pool.in_service) for pool in divide(cluster).all} == {
        (("a", "a100"), ("b", "a100"), ("z", "a100")): (8, 4),
        (("own", "a100"),): (4, 4),
        (("a", "v100"),): (4, 4),
    }


def test_a_job_for_any_model_waits_where_the_least_is_ahead(cluster):
    cluster.add_nodes(node("n1"), node("n2", "v100"))
    cluster.run("n1")
    cluster.submit("free")
    cluster.submit("array", gpu_model="V100", tasks=5)
    cluster.submit("second")
    cluster.submit("third")
    assert waiting(cluster) == {"a100": ["second", "third"], "v100": ["free", "array"]}
    assert waiting(cluster, [Pool("gpu", "a100")])["v100"] == ["array"]


def test_jobs_that_do_not_wait_for_a_pools_gpus_are_in_none(cluster):
    cluster.add_nodes(node("n1"))
    cluster.submit("held", wait={"cause": WaitCause.HELD, "held_by": "owner"})
    cluster.submit("dependent", wait={"cause": WaitCause.DEPENDENCY})
    cluster.submit("down", wait={"cause": WaitCause.NODES})
    cluster.submit("inside", wait={"reservation": "course"})
    cluster.submit("cpus", gpus=0)
    cluster.submit("unknown", gpus=None)
    cluster.submit("large", gpus=5)
    cluster.submit("plain")
    assert waiting(cluster) == {"a100": ["plain"]}


def test_gpus_count_once_as_running_reserved_or_out_of_service(cluster):
    cluster.add_nodes(node("n1"), node("n2"), node("n3", state="draining"), node("n4"))
    cluster.run("n1", "n2", "n3")
    cluster.reserve(
        cluster.reservation("course", -1, 5, ["n2"]),
        cluster.reservation("repair", 3, 8, ["n2", "n3", "n4"]),
        cluster.reservation("part", 10, None, ["n1"], whole_nodes=False, gpus={"": 2}),
        cluster.reservation("other model", 10, 11, ["n1"], whole_nodes=False, gpus={"v100": 2}),
        cluster.reservation("floating", 20, 21, ["n1"], floating=True),
    )
    (pool,) = divide(cluster).all
    assert (pool.in_service, [gpus for _, gpus in pool.running]) == (12, [4])
    hours = {tuple(at and (at - cluster.now) / HOUR for at in span): gpus for span, gpus in pool.reserved.items()}
    assert hours == {(-1, 8): 4, (3, 8): 4, (10, None): 2}


@pytest.mark.both_databases
def test_past_jobs_belong_to_the_pool_that_they_ran_in(cluster):
    cluster.add_nodes(node("1001"), node("n2", "v100"))
    cluster.add_past(5, nodes=["1001"])
    cluster.add_past(3, nodes=["n2"], seed=2)
    cluster.add_past(2, nodes=["retired"], seed=3, gpu_model="V100")
    cluster.add_past(4, nodes=["retired"], seed=4, gpu_model="k80")
    cluster.add_past(6, nodes=["n2"], seed=5, kind="process")
    cluster.submit(gpu_model="a100")
    pools = divide(cluster)
    found = {pool.key.model: latest_attempts(pools, pool) for pool in pools.all}
    assert {model: len(attempts) for model, attempts in found.items()} == {"a100": 6, "v100": 5}
    submitted = pytest.approx((cluster.now - HOUR).timestamp(), abs=0.01)
    assert found["a100"][0] == (4, 120, submitted, None, None, "alice", "gpu")
