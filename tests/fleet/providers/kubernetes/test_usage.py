"""What reports tell the ledger."""

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.reports import JobState
from tests.fleet.providers.kubernetes.helpers import SLICE
from tests.support import kube_objects as make
from tests.support.kube_objects import GPU, ago

SHARED = f"{GPU}.shared"
A100 = {"gpu.product": "NVIDIA-A100-SXM4-40GB", "gpu.count": "2"}


@pytest.fixture
def read(connect):
    provider = connect()
    return lambda name: [job for job in online_adapter(provider, 30).fetch("jobs").jobs if job.name == name][-1]


def spans(report):
    return [(stint.start, stint.end, stint.holding.gpus) for stint in report.stints]


@pytest.mark.parametrize(
    ("capacity", "labels", "asks", "gpus", "cards"),
    [
        ({GPU: "2"}, A100, {GPU: "2"}, 2, None),
        ({GPU: "8"}, A100 | {"gpu.replicas": "4"}, {GPU: "3"}, 2, 0.75),
        ({GPU: "8"}, A100, {GPU: "1"}, 1, 0.25),
        ({SHARED: "8"}, A100 | {"gpu.replicas": "4"}, {SHARED: "1"}, 1, 0.25),
        ({GPU: "1", SHARED: "4"}, A100 | {"gpu.replicas": "4"}, {GPU: "1"}, 1, None),
        ({SHARED: "8"}, {}, {SHARED: "1"}, None, None),
        ({SLICE: "14"}, A100, {SLICE: "1"}, 1, 1 / 7),
        ({SLICE: "28"}, A100 | {"mig-1g.5gb.replicas": "2"}, {SLICE: "1"}, 1, 1 / 14),
        ({GPU: "4"}, {"gpu.product": "A100-SXM4-40GB-MIG-3g.20gb", "gpu.count": "4"}, {GPU: "1"}, 1, 3 / 7),
        ({"nvidia.com/mig-1g.6gb": "4"}, {"gpu.product": "NVIDIA-A30"}, {"nvidia.com/mig-1g.6gb": "1"}, 1, 1 / 4),
    ],
)
def test_a_part_of_a_card(kube, read, capacity, labels, asks, gpus, cards):
    kube.nodes.append(make.node("divided", capacity, labels))
    kube.add_pod("part", asks, node="divided")
    report = read("part")
    (held,) = report.holdings
    assert (report.gpus, held.gpus, held.cards) == (gpus, gpus, pytest.approx(cards))
    assert [stint.holding for stint in report.stints] == [held]


def test_a_share_keeps_its_size_when_its_node_has_gone(kube, read, poll):
    kube.nodes.append(make.node("divided", {GPU: "8"}, A100 | {"gpu.replicas": "4"}))
    pod = kube.add_pod("part", node="divided")
    poll("jobs")
    kube.nodes.pop()
    make.finish(pod, 0, age=10)
    assert [stint.holding.cards for stint in read("part").stints] == [0.25]


def test_each_pod_counts_for_its_own_time(kube, read):
    kube.jobs.append(make.job("wide", age=900, parallelism=3, completions=3))
    first, second = make.pod_of(kube.jobs[-1], "a", age=800), make.pod_of(kube.jobs[-1], "b", age=500)
    kube.pods += [second, make.finish(first, 0, age=300), make.pod_of(kube.jobs[-1], "c", age=500, node=None)]
    assert spans(read("wide")) == [(ago(800), ago(300), 1), (ago(500), None, 1)]


@pytest.mark.parametrize("pod_is_left", [True, False])
def test_only_a_pod_dates_the_end_of_a_failed_job(kube, read, pod_is_left):
    make.finish(kube.train_pod, 1, age=200) if pod_is_left else kube.drop_pods_of(kube.train)
    kube.train["status"]["conditions"] = [make.condition("Failed", age=5, reason="BackoffLimitExceeded")]
    report = read("train")
    assert (report.state, report.end_is_guessed) == (JobState.FAILED, not pod_is_left)
    assert [end for _, end, _ in spans(report)] == ([ago(200)] if pod_is_left else [])


@pytest.mark.parametrize("in_a_queue", [True, False])
def test_a_suspension_or_a_gate_is_no_wait_unless_a_queue_set_it(kube, read, in_a_queue):
    job, gated = make.job("paused", suspend=True), kube.add_pod("gated", node=None)
    gated["status"]["conditions"] = [make.condition("PodScheduled", "False", reason="SchedulingGated")]
    kube.jobs.append(job)
    for item in (job, gated) if in_a_queue else ():
        item["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "main"
    assert read("paused").blocked == read("gated").blocked == (not in_a_queue)
    job["spec"]["suspend"] = False
    job["status"]["conditions"] = [make.condition("Suspended", "False", age=60)]
    assert (read("paused").blocked, read("paused").eligible_at) == (False, None if in_a_queue else ago(60))
