import gc
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from django.core.cache import cache
from django.core.cache.backends.dummy import DummyCache
from django.db import connection
from django.test import Client
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User
from dashboard.cli.startup import YOUNG_OBJECTS
from dashboard.live import fragments, state
from dashboard.wall import panels
from fleet import config, deletion
from fleet.actions import engine as action_engine
from fleet.models import Action, Provider
from fleet.polling import engine as poll_engine
from fleet.providers.registry import kinds
from jobs.failures.evidence import cached_readings
from jobs.logs import cached_tails
from tests.support.deck import PASSWORD
from tests.support.fake_slurm import FakeSlurm
from tests.support.ports import free_port
from tests.support.readings import store_readings
from tests.support.scripted import Script, scripted_kind
from tests.support.tools import SAMPLES, wait_for

pytest_plugins = [
    "tests.support.install",
    "tests.support.scheduling",
    "tests.support.servers",
    "tests.support.slow_list",
]
AMPLE_SECONDS = 600


def pytest_make_parametrize_id(val, argname):
    """Test processes must agree on each test's name, so a name never holds a time that was read from the clock."""
    return argname if isinstance(val, int | float) and 10**9 < val < 2 * 10**9 else None


def pytest_collection_finish():
    gc.freeze()  # as gpudeck's own processes do
    gc.set_threshold(YOUNG_OBJECTS)


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup, django_db_blocker):
    """Autovacuum cannot see a test's uncommitted rows, and would tell the planner that the tables are empty."""
    if connection.vendor == "postgresql":
        with django_db_blocker.unblock(), connection.cursor() as cursor:
            for table in connection.introspection.table_names(cursor):
                cursor.execute(f"ALTER TABLE {connection.ops.quote_name(table)} SET (autovacuum_enabled = off)")


@pytest.fixture(autouse=True)
def no_statistics(monkeypatch):
    """Those of one test's few rows would outlast its rollback, and mislead the planner in the next."""
    monkeypatch.setattr("jobs.sync.batch.renew_outgrown_statistics", lambda: None)


@pytest.fixture(autouse=True)
def no_time_limits(monkeypatch):
    """This work stops after a few seconds and leaves the rest for later, so a result would depend on the load."""
    monkeypatch.setattr("jobs.usage.reports.CATCH_UP_SECONDS", AMPLE_SECONDS)
    monkeypatch.setattr("jobs.capacity.report.CATCH_UP_SECONDS", AMPLE_SECONDS)
    monkeypatch.setattr("jobs.capacity.demand.queued.CATCH_UP_SECONDS", AMPLE_SECONDS)
    monkeypatch.setattr("jobs.capacity.demand.queued.TALLY_SECONDS", AMPLE_SECONDS)
    monkeypatch.setattr("jobs.capacity.tasks.RUN_SECONDS", AMPLE_SECONDS)
    monkeypatch.setattr("jobs.failures.worker.RUN_SECONDS", AMPLE_SECONDS)
    monkeypatch.setattr("dashboard.digests.sending.RUN_SECONDS", AMPLE_SECONDS)
    monkeypatch.setattr(config, "REQUEST_SECONDS", AMPLE_SECONDS)
    monkeypatch.setattr(deletion.delete_provider, "__defaults__", (AMPLE_SECONDS,))


@pytest.fixture(autouse=True)
def no_cached_logs():
    """SQLite gives the next test's jobs the same ids."""
    cached_tails.clear()
    cached_readings.clear()


@pytest.fixture(autouse=True)
def no_cached_pages(monkeypatch):
    """Tests change rows behind the change counters' back. `cached_pages` gives them the real thing."""
    monkeypatch.setattr(fragments, "caches", dict.fromkeys(("default", "shared"), DummyCache("", {})))
    monkeypatch.setattr(state, "REUSE_SECONDS", 0)
    panels.use_panel.cache_clear()


@pytest.fixture
def cached_pages(no_cached_pages):
    fragments.caches.update(default=cache, shared=cache)
    cache.clear()


@pytest.fixture
def slurm():
    with closing(FakeSlurm()) as server:
        yield server


@pytest.fixture
def add_provider(db):
    def add(settings, name="hpc", kind="slurm"):
        adapter = config.adapter_for(kind)
        config.save_provider(name, adapter, config.validate(name, adapter, settings, Path(), {}))
        return Provider.objects.get(name=name)

    return add


@pytest.fixture
def poll(db):
    def run(*names):
        for provider in Provider.objects.all():
            for feed in provider.feeds.filter(name__in=names) if names else provider.feeds.all():
                poll_engine.poll(feed.pk, force=True)

    return run


@pytest.fixture
def provider(slurm, add_provider, poll):
    """The stand-in cluster, polled once: alice runs job 1 on gpu01."""
    added = add_provider(slurm.settings(same_usernames=True))
    poll()
    added.refresh_from_db()
    return added


@pytest.fixture
def measure(add_provider):
    """Stores a poll of an exporter provider in the site hpc, as if made some seconds ago."""

    target = f"http://127.0.0.1:{free_port()}/metrics"

    def run(cards_by_node, ago=0, name="gpus", **more):
        exporter = add_provider({"targets": [target], "site": "hpc"}, name, "exporter")
        store_readings(exporter, cards_by_node, timezone.now() - timedelta(seconds=ago), **more)

    return run


@pytest.fixture
def add_script(add_provider, monkeypatch):
    """Adds a provider of the scripted kind in the site lab, and returns its script."""
    scripts = {}
    monkeypatch.setitem(kinds(), "scripted", scripted_kind(scripts))
    cache.clear()

    def add(name, **settings):
        interval = 100 + len(scripts)
        scripts[interval] = Script()
        add_provider({"interval": interval, "site": "lab", "same_usernames": True} | settings, name, "scripted")
        return scripts[interval]

    return add


@pytest.fixture
def script(add_script):
    return add_script("cloud")


@pytest.fixture
def person(db):
    def get(role, name=None):
        name = name or role
        return User.objects.filter(username=name).first() or User.objects.create_user(name, "", PASSWORD, role=role)

    return get


@pytest.fixture
def browse(person):
    def client_of(role, name=None):
        client = Client()
        client.force_login(person(role, name))
        return client

    return client_of


class Api:
    def __init__(self, user):
        self.client = Client(headers={"Authorization": f"Bearer {ApiToken.issue(user)}"})

    def get(self, route):
        response = self.client.get(f"/api/v1/{route}")
        assert response.status_code == 200, response.content
        return response.json()

    def items(self, route):
        return self.get(route)["items"]

    def job(self, native_id):
        return next(item for item in self.items("jobs?limit=1000") if item["native_id"] == str(native_id))

    def node(self, name):
        return next(item for item in self.items("nodes") if item["name"] == name)

    def post(self, route, body="", **headers):
        return self.client.post(f"/api/v1/{route}", body, content_type="application/json", headers=headers)

    def ask(self, native_id, verb, body="", **headers):
        return self.post(f"jobs/{self.job(native_id)['id']}/{verb}", body, **headers)

    def quota(self, key):
        return next(item for item in self.items("quotas?limit=1000") if item["key"] == key)

    def ask_node(self, name, verb, body=""):
        return self.post(f"nodes/{self.node(name)['id']}/{verb}", body)


@pytest.fixture
def api_of(person):
    return lambda role, name=None: Api(person(role, name))


@pytest.fixture
def api(api_of):
    return api_of("operator")


@pytest.fixture
def work(db, monkeypatch):
    """Does a worker's part for the action in an API reply, and returns the action."""
    monkeypatch.setattr(action_engine, "FIRST_CHECK_DELAYS", [0])

    def advance(response):
        assert response.status_code == 202, response.content
        action_engine.advance(response.json()["id"])
        return Action.objects.get(pk=response.json()["id"])

    return advance


@pytest.fixture
def finish(work):
    """As `work`, and then waits for a real server to show the outcome."""

    def run(response):
        action = work(response)

        def settled():
            action_engine.advance(action.pk)
            action.refresh_from_db()
            return not action.is_open

        wait_for(settled, "the action's outcome")
        return action

    return run


@pytest.fixture(autouse=True)
def enqueued(monkeypatch):
    """No worker listens to the test process, so its messages are collected here."""
    sent = []
    monkeypatch.setattr("fleet.broker.enqueue", lambda task, queue, *args: sent.append((queue, *args)) or True)
    return sent


@pytest.fixture(scope="session")
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("the public captures are not in ../shared/samples")
    return SAMPLES
