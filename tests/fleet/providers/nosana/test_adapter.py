"""The adapter as a whole: its rate of calls, the connection test, pages and secrets."""

import json
import logging
from collections import Counter
from contextlib import closing

import httpx
import pytest
from django.apps import apps

from fleet import config
from fleet.providers.nosana.adapter import NosanaAdapter
from jobs.models import Job
from tests.fleet.providers.nosana.helpers import paths, pk
from tests.standins.nosana import DEFINITION, LIST_LIMITS, TOKEN, Nosana, operation
from tests.support.web import dialog, press, words


def test_default_intervals_keep_to_the_limits_and_what_ended_is_not_read_again(nosana, poll, api):
    nosana.deploy("old", "STOPPED")
    nosana.post("oldjob", "old", started=5000)
    nosana.end("oldjob", operation(), ago=4000)
    poll()
    intervals = {}
    for each in nosana.provider.feeds.all():
        nosana.requests.clear()
        poll(each.name)
        assert nosana.writes == []
        assert max(Counter(paths(nosana)).values()) == 1
        intervals |= dict.fromkeys(paths(nosana), each.interval)
    assert set(intervals) == {
        *("/deployments", "/deployments/whisper/jobs", "/deployments/whisper/events"),
        *("/jobs/running", "/jobs/queued", "/jobs/running/node/stats", "/credits/balance"),
    }
    # The limits are published for GET /jobs/ alone. Each route that is called would keep to them too.
    assert all(span // min(intervals.values()) + 1 <= most for span, most in LIST_LIMITS.items())
    assert [api.job(name)["state"] for name in ("done", "oldjob", "old")] == ["succeeded", "succeeded", "stopped"]


@pytest.mark.parametrize("status", [403, 404])
def test_optional_routes_that_are_not_offered(nosana, poll, api, status):
    optional = ("/balance", "/stats", "/events", "/markets/")
    nosana.fault = lambda request: (status, {}) if request.path.endswith(optional) else None
    nosana.jobs["queued"]["market"] = "Mixed"
    poll()
    poll()
    feeds = {each.name: (each.offered, each.failures) for each in nosana.provider.feeds.all()}
    assert feeds == {"jobs": (True, 0), "metrics": (False, 0), "quotas": (False, 0)}
    assert (api.job("queued")["gpu_model"], paths(nosana).count("/markets/")) == (None, 1)


def test_the_connection_test_names_a_missing_prefix_or_scope():
    def findings(**more):
        found = config.test_connection(NosanaAdapter, older.settings(**more))
        return [finding.level for finding in found], found[-1].text

    with closing(Nosana("/api")) as older:
        assert findings() == (["ok", "ok"], "$78.50 of credits are left.")
        assert "needs /api" in findings(url=older.url)[1]
        for scope, levels in (("credits:read", ["ok", "warning"]), ("jobs:read", ["error"])):
            older.scopes.remove(scope)
            assert findings()[0] == levels
            assert scope in findings()[1]


@pytest.mark.parametrize(("method", "path"), [("GET", "/jobs/running/node/results"), ("POST", "/jobs/list")])
def test_the_stand_in_fails_a_test_that_touches_a_false_read(method, path):
    server = Nosana()
    httpx.request(method, server.url + path, headers={"Authorization": f"Bearer {TOKEN}"})
    with pytest.raises(AssertionError, match=path):
        server.close()


def test_what_the_pages_show(nosana, poll, browse):
    nosana.deploy("nightly", strategy="SCHEDULED", schedule="0 3 * * *")
    nosana.post("oom", "whisper", started=100)
    nosana.end("oom", operation(137, oom=True))
    poll()
    client = browse("operator")
    expected = {
        "whisper": ["SIMPLE-EXTEND", "Replicas 2", "run 8000 https://whisper.example", "Job done listed", "Its jobs"],
        "nightly": ["Schedule 0 3 * * *"],
        "running": ["Part of whisper-batch", "RTX 4090", "0.15 USD", "$0.30 an hour", "CPU", "once the job has ended"],
        "oom": ["It ran out of memory", "Exit code 137", "run failed 137"],
    }
    for name, texts in expected.items():
        page = words(client.get(f"/jobs/{pk(name)}/"))
        assert [text for text in texts if text not in page] == [], page
    assert "78.5" in words(client.get("/quotas/"))


def test_every_action_through_its_dialog(nosana, poll, browse):
    client = browse("operator")

    def spend(name, verb, **typed):
        assert "Credits are used at about $0.30 an hour" in words(dialog(client, "job", pk(name), verb))
        return press(client, "job", pk(name), verb, **typed).state

    nosana.paid_posts_allowed = 1
    assert spend("done", "rerun") == "confirmed"
    assert spend("running", "extend", amount="1", unit="60") == "confirmed"
    assert spend("whisper", "set_limit", param_minutes="240") == "confirmed"
    assert press(client, "job", pk("running"), "stop").state == "confirmed"
    nosana.fault = lambda request: nosana.settle() if request.method == "GET" else None
    assert press(client, "job", pk("whisper"), "stop").state == "confirmed"
    assert spend("whisper", "rerun") == "confirmed"
    routes = [request.path.rpartition("/")[2] for request in nosana.writes]
    assert routes == ["list", "extend", "update-timeout", "stop", "stop", "start"]


def test_secrets_reach_no_table_log_or_page(nosana, poll, browse, api, work, caplog):
    caplog.set_level(logging.DEBUG)
    quoted = f"Invalid job: {json.dumps(DEFINITION)}"
    nosana.add_event("whisper", "JOB_LIST_ERROR", quoted)
    nosana.post("pull", "whisper", started=100)
    nosana.end("pull", operation(1, error="Denied for PLANTED-registry-password and PLANTED-storage-key"))
    poll()
    assert api.job("pull")["reason"] == "Denied for [hidden] and [hidden]"
    nosana.balance["settledCredits"] = 100
    assert "out of credits" in work(api.ask("running", "extend", {"minutes": 5})).message
    client = browse("admin")
    routes = [f"/jobs/{job.pk}/{rest}" for job in Job.objects.all() for rest in ("", "log/")]
    pages = [client.get(route).content.decode() for route in routes]
    nosana.fault = lambda request: (422, {"message": quoted, "found": DEFINITION})
    poll()
    pages += [client.get(route).content.decode() for route in ("/providers/", "/actions/")]
    assert "Invalid job" in pages[-2]
    tables = [list(model.objects.values()) for model in apps.get_models()]
    assert "PLANTED-" not in f"{tables} {caplog.text} {pages}"
