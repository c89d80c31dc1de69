"""Cheaper forms of two common fixtures, since nearly every test here uses both and stores many polls."""

from datetime import timedelta
from functools import cache

import pytest
from django.utils import timezone

from tests.support.ports import free_port
from tests.support.readings import store_readings


@pytest.fixture
def provider(slurm, add_provider, poll):
    """The stand-in cluster's nodes and jobs: alice runs job 1 on gpu01."""
    added = add_provider(slurm.settings(same_usernames=True))
    poll("nodes", "jobs")
    return added


@pytest.fixture
def measure(add_provider):
    """Stores a poll of an exporter provider in the site hpc, as if made some seconds ago."""

    @cache
    def exporter(name):
        return add_provider({"targets": [f"http://127.0.0.1:{free_port()}/metrics"], "site": "hpc"}, name, "exporter")

    def run(cards_by_node, ago=0, name="gpus", **more):
        store_readings(exporter(name), cards_by_node, timezone.now() - timedelta(seconds=ago), **more)

    return run
