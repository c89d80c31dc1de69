"""An exporter's label decides which card a job has. Slurm says here that job 1 has GPUs 0 and 1 of gpu01."""

from contextlib import closing

import pytest

from tests.standins.kubernetes import Kubernetes
from tests.support.fake_slurm import job, node
from tests.support.readings import card


def cards(*labels, faulty=None):
    return {
        "gpu01": [
            card(index, workloads=(label,) if label else (), xid=79 if index == faulty else 0)
            for index, label in enumerate(labels)
        ]
    }


@pytest.fixture
def states(api):
    """The first letter of each GPU's state, on which the routes must agree."""

    def ask():
        found = [gpu["state"] for gpu in api.node("gpu01")["gpus"]]
        assert found == [gpu["state"] for gpu in api.items("gpus?node=gpu01")]
        free = sum(place["free_on"].get("gpu01", 0) for place in api.items("free"))
        assert api.node("gpu01")["gpus_free"] == free == found.count("free")
        return "".join(state[0] for state in found)

    return ask


def holders(browse, api):
    page = browse("operator").get(f"/nodes/{api.node('gpu01')['id']}/")
    return [[held.name for held in jobs] for _, jobs in page.context["gpus"]]


def test_the_label_overrules_the_schedulers_index(provider, measure, states, api, browse):
    measure(cards("", "", "1", "1"))
    assert states() == "ffaa"
    assert holders(browse, api) == [[], [], ["train-1"], ["train-1"]]
    [(share, _)] = browse("operator").get(f"/jobs/{api.job(1)['id']}/").context["shares"]
    assert share.indices == [2, 3]


def test_jobs_that_are_each_one_card_along(slurm, provider, poll, measure, states):
    slurm.jobs = [job(1, gpus=1), job(2, gpus=1, first=1)]
    poll("jobs")
    measure(cards("", "1", "2", ""))
    assert states() == "faaf"


@pytest.mark.parametrize(("faulty", "expected"), [(0, "ufaa"), (2, "ffaa")])
def test_a_fault_takes_a_free_gpu_only_if_its_card_is_spare(provider, measure, states, faulty, expected):
    measure(cards("", "", "1", "1", faulty=faulty))
    assert states() == expected


def test_a_label_that_names_no_job_of_the_node_decides_nothing(provider, measure, states):
    measure(cards("", "", "77", "77"))
    assert states() == "aaff"


def test_the_labels_of_stale_readings_are_forgotten(slurm, provider, poll, measure, states):
    measure(cards("", "", "1", "1"))
    poll("metrics")  # its address refuses
    slurm.nodes[0] = node("gpu01", "MIXED", used="gpu:a100:1(IDX:0)")
    poll("nodes")
    assert states() == "afff"


def test_labels_say_which_cards_kubernetes_has_counted(add_provider, poll, measure, states, api, browse):
    with closing(Kubernetes()) as kube:
        add_provider(kube.settings(site="hpc"), "k8s", "kubernetes")
        poll()
    measure(cards("vision/shell", "", "vision/train-a", "vision/train-a"), ago=1)
    assert states() == "afaa"
    assert holders(browse, api) == [["shell"], [], ["train"], ["train"]]
    measure(cards("vision/shell", "", "vision/train-a", "vision/train-a", faulty=3))
    assert states() == "afaa"
