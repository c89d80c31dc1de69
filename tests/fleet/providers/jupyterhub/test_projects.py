from contextlib import closing

import pytest

from fleet.models import Feed, ProjectSource
from tests.standins.jupyterhub import JupyterHub


@pytest.fixture
def hub(add_provider):
    with closing(JupyterHub()) as server:
        add_provider(server.settings(), "hub", "jupyterhub")
        yield server


def members():
    return dict(ProjectSource.objects.filter(listed=True).values_list("name", "members"))


def test_groups_hold_those_who_never_started_a_server_too(hub, poll):
    hub.add("carol")
    hub.groups["carol"] = ["vision"]
    poll("projects")
    assert members() == {"vision": ["alice", "carol"], "nlp": ["bob"], "staff": ["bob"]}


def test_an_unreadable_user_leaves_every_group_as_it_was(hub, poll):
    poll("projects")
    before = members()
    hub.groups["bob"] = {"not": "a list"}
    poll("projects")
    assert (members(), Feed.objects.get(name="projects").failures) == (before, 1)


def test_a_token_with_only_the_required_scopes_is_no_fault(hub, poll, api):
    hub.scopes = ["list:users", "read:servers"]
    poll()
    feed = Feed.objects.get(name="projects")
    assert (members(), feed.status, api.items("providers")[0]["stale"]) == ({}, "not offered", False)
    assert "read:users" in feed.error
