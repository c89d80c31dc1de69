"""The accounts of real Slurm releases, against sacctmgr and sshare, and what Slurm lets a coordinator do."""

import pytest
from django.utils import timezone

from fleet.actions import engine
from fleet.models import Feed, ProjectSource
from fleet.projects import project_tree
from tests.support.lab import SUITES, become, empty_lab
from tests.support.past_lab import past_lab
from tests.support.tools import wait_for

ROUTES = ("rest", "commands")


def sacctmgr(lab, line, *more):
    return [row.split("|") for row in lab.run("sacctmgr", "-inP", *line.split(), *more).splitlines()]


def sshare(lab):
    text = lab.run("sshare", "-anP", "--format=Account,User,RawShares,NormShares,NormUsage,FairShare")
    rows = (line.strip().split("|") for line in text.splitlines())
    return {(account, user): figures for account, user, *figures in rows}


@pytest.fixture
def lab(each_lab):
    """carol coordinates science, which is above genes and pooled."""
    sacctmgr(each_lab, "add account science fairshare=4", "description=life | earth")
    try:
        sacctmgr(each_lab, "add account genes parent=science fairshare=3")
        sacctmgr(each_lab, "add account pooled parent=science fairshare=parent")
        sacctmgr(each_lab, "add user bob account=genes partition=gpu")
        sacctmgr(each_lab, "add user alice account=genes,pooled")
        sacctmgr(each_lab, "add coordinator account=science names=carol")
        wait_for(lambda: ("pooled", "alice") in sshare(each_lab), "the controller to hear of the accounts")
        yield each_lab
    finally:
        sacctmgr(each_lab, "delete user alice,bob account=genes,pooled")
        for name in ("genes", "pooled", "science"):
            sacctmgr(each_lab, f"delete account {name}")


def test_the_tree_its_people_and_their_shares(lab, add_provider, poll):
    providers = {route: add_provider(getattr(lab, route), route) for route in ROUTES}

    def read_between_two_calculations():
        before = sshare(lab)
        poll("projects")
        return sshare(lab) == before and before

    figures = wait_for(read_between_two_calculations, "fair-share to stand still")
    associations = sacctmgr(lab, "show associations format=Account,User,ParentName")
    parents = {name: parent for name, user, parent in associations if not user and name != "root"}
    coordinated = {
        name for name, users in sacctmgr(lab, "show accounts withcoord format=Account,Coordinators") if users
    }
    for route, provider in providers.items():
        assert provider.feeds.values_list("error", "notices").get(name="projects") == ("", [])
        stored = {row.name: row for row in ProjectSource.objects.filter(provider=provider)}
        assert {name: row.parent or "root" for name, row in stored.items()} == parents
        members = {(name, user) for name, row in stored.items() for user in row.members}
        assert members == {(name, user) for name, user, _ in associations if user and name != "root"}
        assert {name: row.coordinators for name, row in stored.items() if row.coordinators} == {"science": ["carol"]}
        assert project_tree().coordinated_by(provider.pk, ["carol"]) == coordinated == {"science", "genes", "pooled"}
        assert {name: row.description for name, row in stored.items() if row.description} == {"science": "life | earth"}

        shares = {(name, share.get("user", "")): share for name, row in stored.items() for share in row.shares}
        if (route, lab.release) == ("rest", "22.05"):  # it has no route for them
            assert shares == {}
            continue
        assert shares.keys() == {key for key in figures if key[0] != "root"}
        for key, share in shares.items():
            raw, _, used, factor = figures[key]
            assert str(share.get("shares", "parent")) == raw
            for name, text in (("used", used), ("factor", factor)):
                assert share.get(name) == (pytest.approx(float(text), abs=0.0006) if text else None), (key, name)
        science = float(figures["science", ""][1])
        # Under FairShare=parent, alice stands beside genes with 1 share against its 3.
        due = {("science", ""): 1, ("genes", ""): 3 / 4, ("genes", "bob"): 3 / 8, ("pooled", "alice"): 1 / 4}
        assert {key: shares[key]["due"] / science for key in due} == pytest.approx(due, abs=0.002)
        assert "due" not in shares["pooled", ""]


@pytest.mark.parametrize("route", ROUTES)
def test_a_coordinator_stops_a_members_job_until_slurm_removes_them(route, each_lab, add_provider, poll, api_of, work):
    lab, carol = each_lab, api_of("researcher", "carol")
    prefix = {"command_prefix": [*lab.prefix, *become("dashboard")]}  # not root, as the lab's usual prefix is
    add_provider((lab.rest if route == "rest" else lab.commands | prefix) | {"same_usernames": True})
    first, second = (lab.submit("--gres=gpu:1", "--hold", user="bob", until="PENDING") for _ in range(2))
    others = lab.submit("--gres=gpu:1", "--hold", until="PENDING")
    sacctmgr(lab, "add coordinator account=nlp names=carol")
    try:
        poll("jobs", "projects")
        assert carol.ask(others, "stop").status_code == 403  # alice's in vision, of which carol is only a member
        action = work(carol.ask(first, "stop"))

        def confirmed():
            engine.advance(action.pk)
            action.refresh_from_db()
            return action.state == "confirmed"

        wait_for(confirmed, "the stop to be confirmed")
        assert lab.show(first)["JobState"] == "CANCELLED"
    finally:
        sacctmgr(lab, "remove coordinator account=nlp names=carol")
    poll("projects")
    assert carol.ask(second, "stop").status_code == 403
    assert lab.show(second)["JobState"] == "PENDING"


def test_a_coordinator_of_root_leads_every_account_as_in_slurm(each_lab, add_provider, poll):
    lab = each_lab
    providers = [add_provider(getattr(lab, route), route) for route in ROUTES]
    job_id = lab.submit("--gres=gpu:1", "--hold", until="PENDING")
    sacctmgr(lab, "add coordinator account=root names=bob")
    try:
        sacctmgr(lab, "add account later")  # only now do 24.11 and 26.05 pass the right down
        wait_for(lambda: ("later", "") in sshare(lab), "the controller to hear of it")
        lab.run(*become("bob"), "scontrol", "update", f"JobId={job_id}", "Name=renamed")
        poll("projects")
    finally:
        sacctmgr(lab, "remove coordinator account=root names=bob")
        sacctmgr(lab, "delete account later")
    for provider in providers:
        assert project_tree().coordinated_by(provider.pk, ["bob"]) == {"vision", "nlp", "ops", "later"}


def test_a_coordinators_part_of_a_private_tree_is_not_taken_for_all_of_it(add_provider, poll):
    with empty_lab() as lab:
        sacctmgr(lab, "add coordinator account=vision names=carol")
        with (lab.folder / "state" / "slurmdbd.conf").open("a") as conf:
            conf.write("PrivateData=users\n")
        sacctmgr(lab, "reconfigure")
        as_carol = [*become("carol"), "sacctmgr", "-nP", "show", "associations", "format=Account,User"]
        wait_for(lambda: "nlp|bob" not in lab.run(*as_carol), "the accounting to keep users private")
        add_provider(lab.commands | {"command_prefix": [*lab.prefix, *become("carol")]}, "coordinator")
        add_provider(lab.rest, "operator")
        poll("projects")
    feeds = Feed.objects.filter(name="projects")
    assert {feed.provider.name: feed.status for feed in feeds} == {"coordinator": "not offered", "operator": "current"}


@pytest.mark.parametrize("suite", SUITES)
def test_hours_roll_up_the_tree_as_in_sreport(suite, add_provider, poll, api, settings):
    settings.TIME_ZONE = "UTC"
    with past_lab(suite) as lab:
        sacctmgr(lab, "add account campus")
        sacctmgr(lab, "add account science parent=campus")
        sacctmgr(lab, "add account genes,climate parent=science")
        sacctmgr(lab, "add user alice account=genes,science,campus")
        sacctmgr(lab, "add user bob account=climate")
        wait_for(lambda: ("climate", "bob") in sshare(lab), "the controller to hear of the accounts")
        running = [("alice", "genes", 2), ("bob", "climate", 1), ("alice", "science", 1), ("carol", "vision", 1)]
        jobs = [lab.submit(f"--gres=gpu:{gpus}", "-A", name, "-t", "1200", user=user) for user, name, gpus in running]
        for hour, job_id in zip((2, 5, 6, 9), jobs, strict=True):  # each began before the day
            lab.jump_to(hour)
            lab.run("scancel", job_id)
            lab.wait(job_id, "CANCELLED")
        lab.jump_to(25)
        rows = lab.sreport("-T", "gres/gpu", "cluster", "AccountUtilizationByUser")
        expected = {name.strip(): int(seconds) / 3600 for _, name, user, _, _, seconds in rows if not user}
        assert expected["campus"] == pytest.approx(2 * 2 + 5 + 6, abs=0.2)
        for route in ROUTES:
            add_provider(getattr(lab, route) | {"history_days": 2}, route)
        poll("nodes", "jobs", "projects")

        def imported():
            poll("history")
            return not Feed.objects.filter(name="history", due_at__lte=timezone.now()).exists()

        wait_for(imported, "the history")
        day = lab.day.date()
        report = api.get(f"usage?by=tree&from={day}&to={day}")
        hours = {row["key"]: row["gpu_hours"] for row in report["items"] if row["gpu_hours"]}
        assert hours | {"root": report["total"]["gpu_hours"]} == pytest.approx(expected, abs=0.001)
        science = api.get(f"usage?project=science&from={day}&to={day}")["total"]["gpu_hours"]
        assert science == pytest.approx(expected["science"], abs=0.001)
