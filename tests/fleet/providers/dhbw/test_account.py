"""Quotas, panels, roles, older versions and secrets."""

import logging
import time

import pytest
from django.apps import apps

from fleet import config
from fleet.models import Quota
from tests.standins.dhbw import ADA, budget, problem


def figures(api, key):
    return [api.quota(key)[name] for name in ("limit", "unlimited", "used")]


def not_offered(provider):
    assert [feed.error for feed in provider.feeds.all() if feed.failures] == []
    return {feed.name for feed in provider.feeds.all() if not feed.offered}


def findings(provider, cloud):
    return config.test_connection(provider.adapter_class, cloud.settings())


def test_budgets(cloud, connect, api):
    cloud.projects["speech"]["budget_status"] = [budget("vcpu_hours", "total", amount, 3) for amount in (0, 9)]
    connect()
    shared = api.quota("vision/gpu_hours/general-medium/30d")
    assert [shared[name] for name in ("limit", "used", "reserved", "remaining")] == [200, 131.5, 4, 64.5]
    assert (shared["unit"], shared["window"], shared["resets_at"]) == ("GPU-hours", "the last 30 days", None)
    own = api.quota("vision/server_hours/24h/person")
    assert (own["subject"], own["used"], own["window"]) == (ADA, 2.5, "today")
    assert figures(api, "robots/gpu_hours/7d/person") == [20, False, None]
    assert figures(api, "speech/vcpu_hours/total") == [None, True, 3]
    assert figures(api, "speech/vcpu_hours/total/2") == [9, False, 3]


def test_a_rolling_budget_is_not_forecast_to_run_out(cloud, connect, poll):
    budgets = cloud.projects["speech"]["budget_status"] = [
        budget("gpu_hours", span, 99, 50) for span in ("7d", "total")
    ]
    provider = connect()
    for item in budgets:
        item["used"] = 60
    provider.quotas.update(trail=[[int(time.time()) - 86400, 50]])
    poll("quotas")
    rolling, total = (provider.quotas.get(key=f"speech/gpu_hours/{span}") for span in ("7d", "total"))
    assert rolling.runs_out_at is None and total.runs_out_at


def test_storage_that_fills_and_empties_is_not_forecast_to_run_out(cloud, uni, poll):
    storage = Quota.objects.filter(key="storage:ws-vision")
    storage.update(trail=[[int(time.time()) - 86400, 41.5]])
    for used in (45, 41.5):
        cloud.storage["dirs"][1]["used_gib"] = used
        poll("storage")
    assert storage.get().runs_out_at is None


def test_what_a_limit_of_zero_means(cloud, connect, api):
    cloud.projects["speech"]["limits"] |= {"gpus_per_person": 0, "jobs_per_person": 0}
    connect()
    assert figures(api, "speech/servers_per_person") == [None, True, None]
    assert figures(api, "speech/gpus_per_person") == figures(api, "speech/jobs_per_person") == [0, False, None]
    assert figures(api, "vision/job_max_hours") == [None, False, None]
    assert figures(api, "vision/gpus/general-medium") == [2, False, None]


def test_an_unreadable_project_keeps_its_quotas_and_jobs(cloud, uni, api, poll):
    cloud.projects["vision"]["budget_status"][0]["amount"] = "plenty"
    poll()
    assert api.quota("vision/gpu_hours/general-medium/30d")["limit"] == 200
    assert api.job("j-queued")["state"] == "queued"


def test_gpu_hours_storage_and_panels(cloud, uni, api, poll):
    assert figures(api, "hours:class/general-medium") == [8, False, 4]
    assert (api.quota("hours:project/vision")["used"], api.quota("hours:own/vision")["used"]) == (3.25, 1.25)
    classes, pools, hours = uni.offline_adapter().panels()
    assert classes.rows == (("General · medium", "L40S-12Q · 12 GB", "1", "2"),)
    assert pools.rows == (("General", "no"), ("Lab", "yes"))
    assert hours.rows == (("general-medium", "8.0", "4.0", "2.0", "50%", "0.4", "2"),)
    cloud.storage = {"dirs": []}  # as after a restart of the service
    poll("storage")
    assert figures(api, "storage:ws-vision") == [50, False, 41.5]
    assert figures(api, "storage:home-old") == [None, True, 3]
    assert Quota.objects.get(key="storage:ws-vision").accumulates  # so a full disk is critical


@pytest.mark.parametrize(("role", "sees_others"), [("manager", True), ("member", False)])
def test_a_plain_users_token(cloud, connect, api, role, sees_others):
    cloud.role, cloud.projects["vision"]["role"] = "user", role
    provider = connect()
    assert not_offered(provider) == {"nodes", "machines", "storage"}
    assert not api.items("providers")[0]["stale"]
    assert ("j-queued" in {job["native_id"] for job in api.items("jobs")}) == sees_others
    keys = {quota["key"] for quota in api.items("quotas")}
    assert ("hours:project/vision" in keys, "hours:own/vision" in keys) == (sees_others, True)
    assert [panel.title for panel in provider.offline_adapter().panels()] == ["GPU classes"]
    assert [finding.level for finding in findings(provider, cloud)] == ["ok", "warning", "warning", "warning"]


def test_a_token_with_no_project(cloud, connect, api):
    cloud.role, cloud.projects = "user", {}
    assert "servers" in not_offered(connect())
    assert "needs a project" in api.items("providers")[0]["blocked_actions"]["start_server"]


def test_an_older_version(cloud, connect, api, poll, work):
    cloud.old = True
    provider = connect()
    assert not_offered(provider) == {"jobs", "nodes", "hours", "storage"}
    assert api.quota("vision/gpu_hours/general-medium/30d")["reserved"] is None
    assert work(api.ask("vision-gpu", "rerun")).state == "confirmed"
    poll()
    assert not_offered(provider) == {"jobs", "nodes", "hours", "storage"}
    assert api.job("vision-gpu")["state"] == "starting"


def test_a_wrong_address_does_not_pass_for_features_that_are_off(cloud, connect, api):
    cloud.fault = lambda request: (404, b"404 page not found")
    provider = connect()
    assert api.items("providers")[0]["stale"]
    assert "address of the API" in findings(provider, cloud)[0].text


@pytest.mark.parametrize("has_jobs", [True, False])
def test_an_identity_that_names_nobody(cloud, connect, api, work, has_jobs):
    cloud.fault = lambda request: (200, {}) if request.path == "/v1/me" else None
    cloud.jobs = cloud.jobs if has_jobs else {}
    provider = connect()
    assert not api.items("providers")[0]["stale"]
    assert provider.offline_adapter().token_owner() == (ADA if has_jobs else None)
    assert api.quota("vision/server_hours/24h/person")["subject"] == (ADA if has_jobs else "the token's owner")
    assert work(api.ask("vision-gpu", "stop")).state == "confirmed"
    assert (
        work(api.post(f"providers/{provider.pk}/start_server", {"params": {"option": "vision/cpu"}})).state
        == "confirmed"
    )


def test_reading_writes_nothing(cloud, uni, poll):
    poll()
    findings(uni, cloud)
    assert cloud.writes == []


def test_planted_secrets_are_kept_nowhere(cloud, uni, api, poll, work, caplog):
    def fault(request):
        if request.path == "/v1/fleet":
            return problem(500, "internal", "Cannot use PLANTED-enrolment-token")
        return problem(409, "refused", f"Cannot run {request.json['command']}") if request.method == "POST" else None

    def everything():
        return repr([list(model.objects.values()) for model in apps.get_models()]) + caplog.text

    caplog.set_level(logging.DEBUG)
    assert work(api.ask("j-failed", "rerun")).state == "confirmed"
    assert work(api.ask_node("studio (C02A)", "drain", {"reason": "fan"})).state == "confirmed"
    cloud.fault = fault
    assert work(api.ask("j-failed", "rerun")).state == "failed"
    poll()
    assert "HTTP 500" in uni.feeds.get(name="machines").error
    kept = everything() + repr(findings(uni, cloud))
    assert "studio (C02A)" in kept
    assert "PLANTED-" not in kept
    assert cloud.token not in kept
