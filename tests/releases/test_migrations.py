"""What the migrations make of rows that release 0.1.0 stored."""

import json
import sqlite3
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.conf import settings
from django.contrib.sessions.backends.db import SessionStore
from django.contrib.sessions.models import Session
from django.db import connection

from fleet.models import Fault, Machine
from fleet.providers.utils.text import clean
from tests.fleet.machines import FIRST, SECOND, use
from tests.releases.make import KEY, RELEASES, unpack
from tests.releases.sessions import as_release_0_1_0_stored
from tests.standins.mswarm import COMMANDS
from tests.support.deck import Deck
from tests.support.readings import card


def add_display_that_hides_names(stored):
    assert stored.execute("SELECT name, hide_names FROM wall_display").fetchall() == [("Lobby", 0)]
    stored.execute(
        "INSERT INTO wall_display (name, all_providers, panels, rotate_seconds, theme, hide_names) "
        "VALUES ('Street', 1, '[]', 0, 'dark', 1)"
    )


def add_failed_mswarm_job(stored):
    """Release 0.1.0 stored its command line."""
    whole, cut = (
        clean(f"command failed (3): {COMMANDS[name]} out of\nmemory", 1000) for name in ("cuda.run", "render.blender")
    )
    [(job, provider)] = stored.execute("SELECT id, provider_id FROM jobs_job LIMIT 1")
    events = json.dumps([{"message": text, "warning": True} for text in ("Started", cut)])
    stored.execute("UPDATE fleet_provider SET kind = 'mswarm' WHERE id = ?", [provider])
    stored.execute(
        "UPDATE jobs_job SET state = 'failed', exit_code = 1, reason = ?, messages = ? WHERE id = ?",
        [whole, events, job],
    )
    stored.execute("UPDATE jobs_attempt SET reason = ? WHERE job_id = ?", [cut, job])
    stored.execute("UPDATE alerts_alert SET provider_id = ?, detail = ?", [provider, f"{whole}."])
    stored.execute("UPDATE alerts_delivery SET body = ?", [f"{cut}.\nA later line"])
    return job


def add_sessions(stored):
    rows = [("signed-in", as_release_0_1_0_stored({"_auth_user_id": "1"})), ("other-key", "not:signed:by-us")]
    stored.executemany("INSERT INTO django_session VALUES (?, ?, '2100-01-01 00:00:00')", rows)


def add_node_history(stored):
    states = [("draining", "fan"), ("drained", "fan"), ("retired", ""), ("in service", "")]
    rows = [(f"2026-12-28 0{hour}:00:00", *state) for hour, state in enumerate(states, 1)]
    stored.executemany("INSERT INTO fleet_nodeevent (node_id, at, state, reason) VALUES (2, ?, ?, ?)", rows)
    slots = [{"index": index, "model": "1g.10gb", "state": "free"} for index in range(7)]
    stored.execute("UPDATE fleet_node SET gpus = ? WHERE id = 2", [json.dumps(slots)])
    stored.execute("DELETE FROM fleet_nodeevent WHERE node_id = 3")  # as after two quiet years


def add_prices_and_budgets(stored):
    stored.execute("INSERT INTO usage_price (model, per_hour, currency) VALUES ('a100', 2, 'EUR')")
    for project in ("Robotics", "robotics"):
        stored.execute("INSERT INTO usage_budget (project, gpu_hours, period) VALUES (?, 5, 'week')", [project])


def add_gpu_summaries(stored):
    stored.execute("DELETE FROM jobs_gpuuse")
    first, second = (pk for (pk,) in stored.execute("SELECT id FROM jobs_attempt LIMIT 2"))
    stored.executemany(
        "INSERT INTO jobs_gpuuse (attempt_id, read_until, gpus, spark, idle_gpus, idle_streak_seconds) "
        "VALUES (?, ?, '[]', '{}', 0, 0)",
        [(first, "2020-01-01 00:00:00"), (second, "2100-01-01 00:00:00")],
    )


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """The database of release 0.1.0 with some more rows, once a command has migrated it."""
    with closing(Deck(tmp_path_factory.mktemp("upgraded"))) as deck:
        deck.env |= {"DATABASE_URL": "", "GPUDECK_PRIVATE_JOBS": "true", "GPUDECK_SECRET_KEY": settings.SECRET_KEY}
        (deck.folder / "home/encryption.key").write_text(KEY)
        path = unpack(RELEASES / "0.1.0", deck.folder / "home/gpudeck.sqlite3")
        with closing(sqlite3.connect(path, isolation_level=None)) as stored:
            add_display_that_hides_names(stored)
            add_sessions(stored)
            add_node_history(stored)
            add_prices_and_budgets(stored)
            add_gpu_summaries(stored)
            job = add_failed_mswarm_job(stored)
            yield SimpleNamespace(displays=deck.run("display", "list").stdout, stored=stored, job=job)


def test_a_summary_of_readings_that_is_current_stays_so(upgraded):
    assert upgraded.stored.execute("SELECT lapsed FROM jobs_gpuuse ORDER BY read_until").fetchall() == [(1,), (0,)]


def test_displays_that_showed_names_follow_privacy_and_actions_are_in_the_log(upgraded):
    stored = upgraded.stored
    assert upgraded.displays.count("names hidden") == 2
    assert dict(stored.execute("SELECT name, names FROM wall_display")) == {"Lobby": "follow", "Street": "hide"}
    same = "user_id, actor, source, verb, target_type, target_id, target_label, provider_id, reason"
    actions = stored.execute(f"SELECT id, requested_at, {same} FROM fleet_action ORDER BY id").fetchall()
    assert stored.execute(f"SELECT action_id, at, {same} FROM fleet_auditentry ORDER BY id").fetchall() == actions
    assert len(actions) == 2


def test_prices_keep_to_their_spelling_and_budgets_that_differ_in_case_stay(upgraded):
    prices = "SELECT per_hour, since, one_spelling FROM usage_price WHERE model = 'a100'"
    budgets = "SELECT project, gpu_hours, currency FROM usage_budget WHERE period = 'week' ORDER BY id"
    assert upgraded.stored.execute(prices).fetchall() == [(2, None, 1)]
    assert upgraded.stored.execute(budgets).fetchall() == [("Robotics", 5, ""), ("robotics", 5, "")]


def test_an_mswarm_jobs_arguments_go_and_its_exit_code_and_stderr_stay(upgraded):
    stored, job = upgraded.stored, upgraded.job

    def values(query, *parameters):
        return set(stored.execute(query, parameters))

    [(reason, code, events)] = values("SELECT reason, exit_code, messages FROM jobs_job WHERE id = ?", job)
    assert (reason, code) == ("Exit code 3: out of memory", 3)
    assert [event["message"] for event in json.loads(events)] == ["Started", "Exit code 3"]
    assert values("SELECT reason FROM jobs_attempt WHERE job_id = ?", job) == {("Exit code 3",)}
    assert values("SELECT detail FROM alerts_alert") == {("Exit code 3: out of memory.",)}
    assert values("SELECT body FROM alerts_delivery") == {("Exit code 3\nA later line",)}


@pytest.mark.both_databases
def test_a_shared_machine_stays_with_its_name_and_its_namesake_gets_another(measure, api):
    """Release 0.1.0 kept one machine for all the nodes whose names begin alike."""
    second = card(0, 0, xid=79, uuid="GPU-b")
    measure({FIRST: [second], "gpu01": [card(0)]}, ago=10)  # as while the first node's own target was failing
    shared = Machine.objects.get(name=FIRST)
    Machine.objects.filter(pk=shared.pk).update(key="cn-hangzhou")

    migration = import_module("fleet.migrations.0007_machine_host_names")
    migration.keep_domains(apps, SimpleNamespace(connection=connection))
    measure({FIRST: [card(0, 90, xid=0)], SECOND: [second], "gpu01": [card(0, 5)]})

    assert use(api) == {FIRST: 90, SECOND: 0, "gpu01": 5}
    assert Machine.objects.get(key=FIRST).pk == shared.pk and Machine.objects.count() == 3
    assert list(Fault.objects.filter(ended_at=None).values_list("machine__name", "code")) == [(SECOND, 79)]


def test_sessions_name_djangos_backend_and_those_of_another_key_are_left(upgraded):
    found = dict(upgraded.stored.execute("SELECT session_key, session_data FROM django_session"))
    expected = {"_auth_user_id": "1", "_auth_user_backend": "django.contrib.auth.backends.ModelBackend"}
    assert (SessionStore().decode(found["signed-in"]), found["other-key"]) == (expected, "not:signed:by-us")


@pytest.mark.both_databases
def test_people_stay_signed_in_at_the_upgrade_and_if_it_is_undone(browse):
    client = browse("viewer")
    before = as_release_0_1_0_stored(Session.objects.get().get_decoded())
    Session.objects.update(session_data=before)
    migration = import_module("dashboard.accounts.migrations.0004_stock_session_backend")
    migration.use_stock_backend(apps, None)
    assert client.get("/jobs/").status_code == 200
    migration.use_our_backend(apps, None)
    assert Session.objects.get().get_decoded() == SessionStore().decode(before)


def test_node_history_becomes_intervals(upgraded):
    columns = "node, model, gpus, condition, reason, duplicate, substr(started_at, 9, 8), substr(ended_at, 9, 8)"
    assert upgraded.stored.execute(f"SELECT {columns} FROM fleet_nodeinterval ORDER BY id").fetchall() == [
        ("gpu01", "a100", 4, "in service", "", False, "27 13:33", None),
        ("gpu02", "1g.10gb", 1, "in service", "", False, "27 13:33", "28 01:00"),
        ("gpu02", "1g.10gb", 1, "drained", "fan", False, "28 01:00", "28 03:00"),
        ("gpu02", "1g.10gb", 1, "in service", "", False, "28 04:00", None),
        ("gpu01", "NVIDIA A100", 2, "in service", "", True, "27 11:23", None),
    ]
