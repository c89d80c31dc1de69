"""What the upgrade makes of the usage that release 0.1.0 stored. `usage_story` has the cases, each under its owner."""

import json
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
from django.apps import apps as django_apps
from django.utils import timezone

from fleet.models import Node, Provider
from jobs.sync.ingest import store_jobs
from jobs.usage.ledger import recount
from jobs.usage.models import Price
from tests.jobs.usage.helpers import past, usage
from tests.releases.make import KEY
from tests.releases.usage_upgrade import STORED
from tests.support.tools import ROOT

OLD = json.loads((STORED / "reports.json").read_text())
NEW_FIGURES = {"suspended_gpu_hours": 0, "uncertain_gpu_hours": 0, "misdated": 0}
ONCE = {"gpu_hours": 36, "cost": {"EUR": 72}, "jobs": 5}
# Every other figure stays. None: no line is left.
AT_THE_UPGRADE = {
    "twice": ONCE,
    "again": ONCE,
    "moved": ONCE,
    "far-notebook": {"gpu_hours": 4, "jobs": 1},
    "live-far-notebook": {"gpu_hours": 5, "jobs": 1},
    "sharing": {"gpu_hours": 2, "cost": {"EUR": 4}},
    "live-sharing": {"gpu_hours": 10, "cost": {"EUR": 20}},
    "beside": None,
    "live-inside": None,
    "sliced": {"gpu_hours": 1},
    "live-sliced": {"gpu_hours": 8 / 7},
    "misdated": {"gpu_hours": 2, "cost": {"EUR": 4}, "misdated": 1},
    "suspended": {"suspended_gpu_hours": 8, "cost": {"EUR": 24}},
    "live-suspended": {"suspended_gpu_hours": 10, "cost": {"EUR": 20}},
    "overlapping": {"gpu_hours": 32, "cost": {"EUR": 24}},  # its second attempt names no model
}
FROM_SLURMS_HISTORY = {"held": {"wait_p50_seconds": 60}, "overlapping": {"cost": {"EUR": 64}}}
# GPUs times hours, from the story.
HELD_IN_THE_END = {
    **dict.fromkeys(("twice", "again", "moved"), 2 * (1 + 1 + 1 + 10 + 11)),
    **dict.fromkeys(("live-notebook", "live-far-notebook", "live-paid"), 11),
    "live": 2 * 11,
    "live-array": 0,
    "live-grown": 10 + 3 * 6,
    "live-pod": 2 * 11,
    "live-preempted": 2 * (5 + 4),
    "live-resized": 5 + 3 * 11,
    "live-sharing": 16,
    "live-shrunk": 6 * 5 + 2 * 11,
    "live-sliced": 14 / 7,
    "live-suspended": 2 * 16,
    "live-unseen": 16,
    "live-waiting": 2 * 4,
}


def flat(lines, but=()):
    """A wait grows by the second between the upgrade and the first poll."""
    return {
        (key, name, unit): number and number / 3600 if name == "wait_p50_seconds" else number
        for key, line in lines.items()
        for name, value in line.items()
        for unit, number in (value.items() if name == "cost" else [("", value)])
        if key not in but
    }


def moved(lines, changes):
    return {key: line | changes.get(key, {}) for key, line in lines.items() if changes.get(key, {}) is not None}


def about(expected):
    return pytest.approx(expected, abs=0.01)


def hours(lines):
    return {key: line["gpu_hours"] for key, line in lines.items()}


def upgrade(deck, stored_as):
    (deck.folder / "home/encryption.key").write_text(KEY)
    command = [sys.executable, "-m", "tests.releases.usage_upgrade", stored_as]
    done = subprocess.run(command, env=deck.env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def check_repairs(upgraded):
    expected = moved({key: line | NEW_FIGURES for key, line in OLD["owner"].items()}, AT_THE_UPGRADE)
    assert flat(upgraded["owner"]) == about(flat(expected))
    whole = sum(line["gpu_hours"] or 0 for line in expected.values())
    assert {by: sum(filter(None, hours(lines).values())) for by, lines in upgraded.items()} == about(
        dict.fromkeys(OLD, whole)
    )
    projects = hours(upgraded["project"])
    assert (projects["speech"], projects["robotics"], "jupyterhub" in projects) == (4 + 4 + 5 + 5, 2, False)
    assert hours(upgraded["model"])["H100"] == hours(OLD["model"])["H100"] + hours(OLD["model"])["h100"]
    return expected


@pytest.mark.both_databases
def test_a_restore_repairs_what_was_wrong_and_keeps_every_other_figure(empty_deck):
    found, _ = upgrade(empty_deck, "backup")
    check_repairs(found["upgraded"])


@pytest.mark.both_databases
def test_so_does_an_upgrade_that_is_killed_and_live_jobs_go_on(empty_deck):
    found, said = upgrade(empty_deck, "database")
    (filled, _), (runs, not_added_up) = found["killed"]
    assert 0 < filled < not_added_up < runs and "upgrading the database" in said
    assert len(list(empty_deck.folder.glob("home/copies/*"))) == (0 if empty_deck.server else 1)
    expected, ended = check_repairs(found["upgraded"]), found["ended"]["owner"]

    expected = moved(expected, FROM_SLURMS_HISTORY)
    assert flat(found["read again"]["owner"]) == about(flat(expected))

    assert flat(ended, but=HELD_IN_THE_END) == about(flat(expected, but=HELD_IN_THE_END))
    assert {key: ended[key]["gpu_hours"] for key in HELD_IN_THE_END} == about(HELD_IN_THE_END)
    assert (ended["live-suspended"]["suspended_gpu_hours"], ended["live-sliced"]["cost"]) == (2 * 7, {"EUR": 7})
    assert {key: line["jobs"] for key, line in ended.items()} == {key: line["jobs"] for key, line in expected.items()}


def test_two_clusters_are_not_taken_for_one_because_a_few_of_their_jobs_are_alike():
    def twins(*runs):
        def stored(provider, number, owner):
            return json.dumps([0, provider, str(number), "", "job", owner, "", "", "", 1, 1, 2, 10 + number]).encode()

        apps = mock.Mock()
        entries = apps.get_model().objects.filter().values_list().iterator
        entries.return_value = [stored(pk, *run) for pk, owners in enumerate(runs) for run in enumerate(owners)]
        providers = [SimpleNamespace(pk=pk, kind="slurm") for pk in range(len(runs))]
        return import_module("fleet.migrations.0009_provider_cluster").same_past(apps, providers)

    assert twins("aaa", "aaab", "bbb") == {(0, 1)}
    assert twins("aa", "aa") == twins("abbabba", "accacca") == set()


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("sevenths", "on_node", "after"),
    [
        pytest.param([1, 1], "", [(1, 2), (1, 2)], id="one size"),
        pytest.param([1, 3], "", [(1, 2 / 3), (3, 2)], id="two sizes"),
        pytest.param([1, 7], "", [(1, 2), (1, 2)], id="one size not known"),
        pytest.param([7, 7], "", [(7, 2), (7, 2)], id="size never known"),
        pytest.param([7, 7], "2 of 14 MIG slices in use, on 2 GPUs", [(1, 2), (1, 2)], id="single strategy"),
    ],
)
def test_a_price_for_slices_of_any_size_makes_no_job_dearer(script, sevenths, on_node, after):
    """Each job held one slice for two hours. One of no known size was stored as a card. `after`: sevenths and costs."""
    model, provider = "NVIDIA-A100-SXM4-80GB MIG", Provider.objects.get()
    days = zip(("2024-03-10", "2024-03-11"), sevenths, strict=True)
    jobs = [past(day, f"{day} 10:00", f"{day} 12:00", gpu_model=model, cards=size / 7) for day, size in days]
    store_jobs(provider, jobs, timezone.now())
    offers = {"gpus": [{"index": 0, "model": model, "state": "free"}], "details": {"nvidia.com/gpu": on_node}}
    Node.objects.create(provider=provider, name="gpu01", observed_at=timezone.now(), **offers)
    Price.objects.create(model=model, per_hour=1, currency="EUR", one_spelling=True)
    import_module("jobs.usage.migrations.0007_remove_entries").price_whole_cards(django_apps, None)
    recount()
    assert [(line.gpu_hours * 7 / 2, line.cost["EUR"]) for line in usage("day").values()] == list(map(about, after))
