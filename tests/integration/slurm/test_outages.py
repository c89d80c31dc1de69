"""Real Slurm releases when a daemon is away, the token has expired, or accounting limits its queries."""

import time
from pathlib import Path

import jwt
import pytest

from fleet.providers.slurm.client.replies import TOKEN_REFUSED
from tests.support.lab import become

ROUTES = pytest.mark.parametrize("route", ["rest", "commands"])


def errors(provider):
    return dict(provider.feeds.values_list("name", "error"))


@ROUTES
def test_without_the_controller_the_jobs_are_stale_and_none_ends(route, each_lab, add_provider, poll, api, work):
    add_provider(getattr(each_lab, route))
    poll("jobs")
    before = {job["id"]: job["state"] for job in api.items("jobs")}
    with each_lab.without("SlurmctldPort") as settings:
        provider = add_provider(settings[route])
        poll("jobs")
        stop = work(api.ask(3, "stop"))
    assert "controller" in errors(provider)["jobs"]
    assert api.items("providers")[0]["stale"]
    assert {job["id"]: job["state"] for job in api.items("jobs")} == before
    assert "controller" in stop.detail and "Nothing was sent" in stop.message and "no longer lists" not in stop.message


@ROUTES
def test_without_accounting_nodes_and_jobs_are_current(route, each_lab, add_provider, poll, api, work):
    job_id = each_lab.submit()
    with each_lab.without("AccountingStoragePort") as settings:
        provider = add_provider(settings[route])
        poll("nodes", "jobs", "history")
        stop = work(api.ask(job_id, "stop"))
    failed = errors(provider)
    assert (failed["nodes"], failed["jobs"]) == ("", "")
    assert failed["history"] and "token" not in failed["history"]
    assert list(provider.partitions.values_list("name", "max_minutes", "accepts_jobs")) == [("gpu", 2880, True)]
    assert (api.job(3)["state"], api.node("gpu01")["gpus_allocated"]) == ("running", 4)
    assert stop.state in ("sent", "confirmed"), stop.message
    each_lab.wait(job_id, "CANCELLED")


def test_every_feed_says_that_the_token_was_refused(each_lab, add_provider, poll):
    claims = {"sun": "dashboard", "iat": int(time.time()) - 7200, "exp": int(time.time()) - 3600}
    expired = jwt.encode(claims, Path(each_lab.env["JWT_KEY_FILE"]).read_bytes())
    provider = add_provider(each_lab.rest | {"token": expired})
    poll()
    assert errors(provider) == dict.fromkeys(("nodes", "jobs", "history", "quotas", "projects"), TOKEN_REFUSED)


@ROUTES
def test_history_narrows_to_what_accounting_allows(route, each_lab, add_provider, poll, api):
    """The lab's MaxQueryTimeRange is two days, and binds those who are not operators."""
    settings = {
        "rest": each_lab.rest | {"user": "viewer", "token": each_lab.env["READ_TOKEN"]},
        "commands": {"command_prefix": [*each_lab.prefix, *become("viewer")]},
    }
    provider = add_provider(settings[route] | {"history_days": 6})
    poll("history")
    assert errors(provider)["history"] == ""
    assert (api.job(1)["state"], api.job(2)["state"]) == ("succeeded", "failed")
