"""A job that gives GPUs back is judged by those that it keeps: warned after 12 minutes, and stopped after 16."""

import pytest

from dashboard.reclaim.models import Case, IndexOrder
from fleet.models import Action
from tests.support import fake_slurm as fake
from tests.support.readings import card


def cards(node, *utils):
    return [card(index, util, uuid=f"{node}-{index}") for index, util in enumerate(utils)]


def holding(nodes, gpus=4):
    detail = [f"gpu:a100:{gpus}(IDX:0-{gpus - 1})"] * nodes
    return fake.on_nodes(nodes) | {"gres_detail": detail, "tres_alloc_str": f"gres/gpu={gpus * nodes}"}


@pytest.mark.parametrize("still_read", [True, False])
def test_idleness_counts_from_when_the_busy_node_was_given_back(make_site, still_read):
    site = make_site(**holding(2))
    site.cards = {"gpu01": cards("gpu01", 0, 0, 0, 0), "gpu02": cards("gpu02", 90, 90, 90, 90)}
    site.wait(20)
    site.slurm.jobs[0].update(holding(1))
    if not still_read:
        del site.cards["gpu02"]
    site.wait(11)
    assert not Case.objects.exists()
    assert 16 <= 11 + site.until_stop_is_requested()[1] <= 20


@pytest.fixture
def halved(make_site):
    """It keeps GPUs 0 and 1 of its node, which are idle."""
    site = make_site(**holding(1))
    IndexOrder.objects.create(provider=site.provider)
    site.cards = {"gpu01": cards("gpu01", 0, 0, 90, 90)}
    site.wait(3)
    site.slurm.jobs[0].update(holding(1, gpus=2))
    return site


def test_a_job_that_gave_back_part_of_a_node_is_stopped(halved):
    assert 16 <= halved.until_stop_is_requested()[1] <= 20


@pytest.mark.parametrize("utils", [(0, 90), (0, None), (0,)], ids=["busy", "no figure", "not read"])
def test_a_gpu_that_it_keeps_is_not_taken_for_one_given_back(halved, mail, utils):
    halved.wait(2)
    halved.cards = {"gpu01": cards("gpu01", *utils)}
    halved.wait(25)
    assert (Action.objects.count(), mail.subjects("alice")) == (0, [])
