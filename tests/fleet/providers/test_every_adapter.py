"""What every adapter does when its provider misbehaves."""

from contextlib import closing
from datetime import timedelta

import pytest
from django.utils import timezone

from fleet import config
from fleet.models import ProjectSource
from fleet.polling import engine, rounds
from fleet.providers.reports import LIVE_STATES
from jobs.models import Job
from tests.fleet.providers.stand_ins import STAND_INS

PAGED = [kind for kind, stand_in in STAND_INS.items() if stand_in.paged]

FAULTS = {
    "429": ((429, {}, {"Retry-After": "120"}), "fewer requests"),
    "500": ((500, {"message": "boom"}), "500"),
    "502": ((502, b"<html><h1>Bad Gateway</h1></html>"), "502"),
    "html": ((200, b"<!doctype html><title>Sign in</title>", {"Content-Type": "text/html"}), "web page"),
    "other json": ((200, "hello"), "unexpected"),
}


@pytest.fixture(params=STAND_INS)
def server(request, add_provider, poll):
    with closing(STAND_INS[request.param]()) as stand_in:
        stand_in.provider = add_provider(stand_in.settings(), "it", stand_in.kind)
        poll()
        assert [feed.error for feed in stand_in.provider.feeds.all() if feed.failures] == []
        assert len(live()) >= 2
        yield stand_in


def live():
    return dict(Job.objects.filter(state__in=LIVE_STATES, missing_since=None).values_list("native_id", "state"))


def feed(server):
    return server.provider.feeds.get(name="jobs")


def assert_fails_and_keeps_everything(server, poll, api, words=""):
    before = live()
    poll()
    assert feed(server).failures == 1
    assert words in feed(server).error
    assert "gpudeck could not handle" not in feed(server).error
    assert live() == before
    assert api.items("providers")[0]["stale"]


def findings(server):
    return config.test_connection(server.provider.adapter_class, server.settings())


def test_a_refused_token(server, poll, api):
    assert "error" not in {finding.level for finding in findings(server)}
    server.revoke()
    assert_fails_and_keeps_everything(server, poll, api, "refused")
    assert any(finding.level == "error" and "refused" in finding.text for finding in findings(server))


def test_a_time_out(server, poll, api, monkeypatch):
    monkeypatch.setattr(engine, "POLL_SECONDS", 0.15)
    server.fault = lambda request: server.hang
    assert_fails_and_keeps_everything(server, poll, api, "did not finish")


def test_each_bad_answer_and_the_recovery(server, poll, api):
    for fault, (reply, words) in FAULTS.items():
        server.fault = lambda request, reply=reply: reply
        assert_fails_and_keeps_everything(server, poll, api, words)
        if fault == "429":
            assert feed(server).due_at > timezone.now() + timedelta(seconds=100)
        assert "error" in {finding.level for finding in findings(server)}, fault
        server.fault = None
        poll()
        assert not api.items("providers")[0]["stale"], fault


def test_an_empty_list_ends_the_jobs_and_invents_no_outcome(server, poll):
    before = live()
    server.clear()
    poll()
    assert feed(server).failures == 0
    assert set(Job.objects.filter(native_id__in=before).values_list("state", flat=True)) <= {"lost", "stopped"}


@pytest.mark.parametrize("server", PAGED, indirect=True)
def test_all_pages_are_read_and_a_failure_midway_ends_nothing(server, poll, api):
    added = server.crowd()
    poll()
    assert set(added) <= set(live())
    assert any(map(server.is_later_page, server.requests))
    server.fault = lambda request: (500, {"message": "boom"}) if server.is_later_page(request) else None
    assert_fails_and_keeps_everything(server, poll, api, "500")


@pytest.mark.parametrize("server", PAGED, indirect=True)
def test_paging_that_never_ends(server, poll, api, monkeypatch):
    monkeypatch.setattr("fleet.providers.json_api.MAX_PAGES", 20)
    server.page_forever()
    assert_fails_and_keeps_everything(server, poll, api, "do not end")


def test_unknown_fields_and_states(server, poll):
    before = live()
    odd = server.add_novelties()
    poll()
    assert [(feed.error, feed.notices) for feed in server.provider.feeds.all() if feed.failures] == []
    assert set(live()) == set(before)
    assert "hibernating" in Job.objects.get(native_id=odd).native_state.lower()


def test_one_malformed_record(server, poll):
    before = live()
    broken = server.corrupt()
    poll()
    assert feed(server).failures == 0
    assert feed(server).notices
    assert broken in before
    assert live() == before


def test_it_offers_only_the_verbs_that_it_declares(server, api):
    items = [item for route in ("jobs", "nodes", "quotas", "providers") for item in api.items(route)]
    assert (
        set() < {verb for item in items for verb in item["actions"]} <= set(server.provider.adapter_class.support.verbs)
    )
    assert all({"stop", "extend", "rerun"} <= {*job["actions"], *job["blocked_actions"]} for job in api.items("jobs"))


def test_no_job_of_a_healthy_provider_is_stale_even_after_a_poll_that_missed_it(server, poll, api):
    def stale():
        return [job["native_id"] for job in api.items("jobs?state=active") if job["stale"]]

    poll()
    assert stale() == []
    Job.objects.filter(state__in=LIVE_STATES).update(last_seen_at=timezone.now(), fingerprint=0)
    assert stale()
    poll()
    assert stale() == []


@pytest.mark.parametrize("server", ["kubernetes", "jupyterhub", "hydra", "lightning", "dhbw"], indirect=True)
def test_projects_are_listed_under_the_names_that_their_jobs_have(server):
    listed = ProjectSource.objects.filter(listed=True)
    assert set() < set(Job.objects.exclude(project="").values_list("project", flat=True)) <= {it.name for it in listed}
    assert [it.name for it in listed if it.coordinators or not it.kind] == []
    assert "projects" in server.provider.adapter_class.support.shows


@pytest.mark.parametrize("server", ["hydra", "lightning", "dhbw"], indirect=True)
def test_listing_projects_after_quotas_asks_nothing_more(server):
    asked = {}
    for turn, downloads in rounds.of(server.provider.feeds.get(name="quotas"), server.provider.feeds.all()):
        server.requests.clear()
        assert engine.poll(turn.pk, force=True, downloads=downloads)
        asked[turn.name] = bool(server.requests)
    assert asked == {"quotas": True, "projects": False}
