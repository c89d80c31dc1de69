import time

from fleet.models import Quota
from tests.standins.dhbw import ADA, budget


def figures(api, key):
    quota = api.quota(key)
    return [quota[name] for name in ("limit", "unlimited", "used")]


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
