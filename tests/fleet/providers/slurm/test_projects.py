"""Accounts as projects, in the shapes that the lab's Slurm cannot serve."""

import pytest

from fleet.models import Feed, ProjectSource
from fleet.polling import engine, rounds
from tests.fleet.providers.slurm.records import association
from tests.support.fake_slurm import boxed, job

DENIED = 403, {"errors": [{"error_number": 2002, "error": "Access/permission denied"}]}
DOWN = 500, {"errors": [{"error_number": 7000, "error": "Unable to connect to database"}]}


def account(name, *coordinators):
    return {"name": name, "description": name, "coordinators": [{"name": user} for user in coordinators]}


def share(name, parent, due, factor=0.0, used=0.1, partition="", user=False):
    figures = {"shares": boxed(2), "shares_normalized": boxed(due), "usage_normalized": boxed(used)}
    about = {"name": name, "parent": parent, "partition": partition, "type": ["USER" if user else "ASSOCIATION"]}
    return about | figures | {"fairshare": {"factor": boxed(factor)}}


@pytest.fixture
def read(slurm, unpolled, poll):
    """One column by account."""
    slurm.associations = [
        association("root"),
        association("root", "root"),
        association("science", parent="root"),
        association("vision", parent="science"),
        association("vision", "alice"),
    ]
    slurm.accounts = [account("root"), account("science", "carol"), account("vision", "carol", "bob")]

    def run(column):
        poll("projects")
        return dict(ProjectSource.objects.filter(listed=True).values_list("name", column))

    return run


def feed():
    return Feed.objects.get(name="projects")


@pytest.mark.parametrize(
    ("version", "query"), [(39, {}), (40, {"with_coords": ["true"]}), (41, {"WithCoordinators": ["true"]})]
)
def test_each_version_is_asked_for_coordinators_in_its_own_word(slurm, read, version, query):
    slurm.version = version
    assert read("coordinators") == {"science": ["carol"], "vision": ["bob"]}
    assert ("GET slurmdb/accounts", query) in slurm.requests


def test_only_this_clusters_accounts_and_members_count(slurm, read):
    there = [association("root"), association("vision", parent="root"), association("vision", "zed")]
    there.append(association("elsewhere", parent="root"))
    slurm.associations = [it | {"cluster": "here"} for it in slurm.associations]
    slurm.associations += [it | {"cluster": "there"} for it in there]
    slurm.accounts.append(account("elsewhere", "zed"))
    assert (read("parent"), feed().failures) == ({}, 1)  # nothing says yet which this is
    slurm.jobs = [job(1, cluster="here")]
    assert read("parent") == {"science": "", "vision": "science"}
    assert read("members") == {"science": [], "vision": ["alice"]}


@pytest.mark.parametrize("answer", [DENIED, (200, {"accounts": []})])
def test_private_accounts_leave_the_tree_without_coordinators(slurm, read, answer):
    assert read("coordinators")["science"]
    slurm.overrides["GET slurmdb/accounts"] = answer
    assert read("coordinators") == {"science": [], "vision": []}
    assert feed().status == "current" and "Coordinators could not be read" in feed().notices[0]


@pytest.mark.parametrize("above", [[], [association("root"), association("vision", parent="root")]])
def test_private_users_or_no_accounting_are_no_fault_of_the_provider(slurm, read, poll, api, above):
    slurm.associations = [*above, association("vision", "gpudeck")]
    assert (read("members"), feed().status) == ({}, "not offered")
    assert "PrivateData=users" in feed().error
    slurm.accounting = False
    poll()
    assert (feed().status, api.items("providers")[0]["stale"]) == ("not offered", False)


def test_the_part_of_the_tree_that_a_coordinator_is_shown_is_not_taken_for_all_of_it(slurm, read):
    slurm.associations.remove(association("root", "root"))
    slurm.associations += [association("vision", "root"), association("nlp", parent="root"), association("nlp", "bob")]
    assert (read("members"), feed().status) == ({}, "not offered")
    slurm.associations.append(association("nlp", "zed"))  # whom bob could not see, on a site that has deleted root
    assert read("members")["nlp"] == ["bob", "zed"]


def test_coordinators_outlast_a_failure_of_accounting_but_not_one_of_fair_share(slurm, read):
    before = read("coordinators")
    slurm.accounts, slurm.overrides = (
        [account("root"), account("science"), account("vision")],
        {"GET slurmdb/accounts": DOWN},
    )
    assert (read("coordinators"), feed().failures) == (before, 1)
    slurm.overrides = {"GET slurm/shares": (502, b"")}
    assert (read("coordinators"), feed().failures) == ({"science": [], "vision": []}, 0)


@pytest.mark.parametrize(
    ("root", "due"),
    [([0.0], [0.25, 0.125]), ([1.0], [0.5, 0.5]), ([], [None, None])],
    ids=["fair tree", "classic", "private usage"],
)
def test_shares_are_parts_of_the_whole_cluster(slurm, read, root, due):
    own = [
        share("science", "root", 0.5),
        share("vision", "science", 0.5),
        share("alice", "vision", 0.5, 0.7, user=True),
    ]
    slurm.shares = {"shares": [*(share("root", "", part) for part in root), *own]}
    shares = read("shares")["vision"]
    assert [item.get("due") for item in shares] == due
    assert [item.get("factor") for item in shares] == [None, 0.7]


@pytest.mark.parametrize(("other", "factor"), [(0.7, {"factor": 0.7}), (0.2, {})])
def test_a_members_partitions_add_up(slurm, read, other, factor):
    own = [share("alice", "vision", 0.1, it, partition=name, user=True) for name, it in (("a", 0.7), ("b", other))]
    slurm.shares = {"shares": [share("root", "", 1.0), *own]}
    assert read("shares")["vision"] == [{"user": "alice", "shares": 4, "due": 0.2, "used": 0.2} | factor]


@pytest.mark.parametrize(
    ("used", "kept"), [(0.0, []), (0.1, [{"user": "alice", "shares": 2, "due": 0.5, "used": 0.1}])]
)
def test_a_factor_that_slurm_leaves_at_zero_for_all_is_not_known(slurm, read, used, kept):
    """As under priority/basic, and from slurmrestd 24.11 under the classic algorithm."""
    slurm.shares = {"shares": [share("root", "", 1.0, used=used), share("alice", "vision", 0.5, used=used, user=True)]}
    assert read("shares")["vision"] == kept


def test_a_round_downloads_only_the_accounts_for_it(slurm, read, unpolled):
    asked = {}
    for turn, downloads in rounds.of(unpolled.feeds.get(name="jobs"), unpolled.feeds.all()):
        slurm.requests.clear()
        engine.poll(turn.pk, force=True, downloads=downloads)
        asked[turn.name] = [route for route, _ in slurm.requests]
    assert (asked["projects"], feed().status) == (["GET slurmdb/accounts"], "current")
