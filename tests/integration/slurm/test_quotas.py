"""The limits of real Slurm releases."""

import pytest

from fleet.models import Quota
from jobs.models import Job
from tests.support.tools import wait_for
from tests.support.web import words


@pytest.fixture
def lab(each_lab):
    return each_lab


@pytest.mark.parametrize("route", ["rest", "commands", "both"])
def test_the_labs_limits(route, lab, add_provider, poll, api, browse):
    provider = add_provider(getattr(lab, route))
    poll("quotas")
    poll("jobs")
    assert provider.feeds.values_list("error", "notices").get(name="quotas") == ("", [])
    rows = api.items("quotas")
    assert {(row["subject"], row["limit"], row["used"]) for row in rows if row["unit"] == "GPUs"} == {
        ("vision", 8, 6),
        ("nlp", 2, 2),
        ("normal", 6, None),
        ("alice", 6, 2),
        ("bob", 6, 2),
        ("carol", 6, 4),
    }
    commands = route != "rest"  # slurmrestd gives no use of a QOS's GPU time
    shares = commands or lab.release != "22.05"  # and that one has no use, no fair-share and no such limit at all
    timed = {(row["subject"], row["limit"], row["used"] is not None) for row in rows if row["unit"] == "GPU-minutes"}
    assert timed == {
        ("vision", 600000, shares),
        ("nlp", 120000, shares),
        ("normal", 10**6 * shares or None, commands),
    }
    assert not any(row["unlimited"] for row in rows)
    assert (api.quota("user=bob,qos=normal/MaxTRESPU")["fair_share"] is not None) == shares
    assert Quota.objects.get(key="account=vision/GrpTRES").members == ["alice", "carol"]

    viewer = browse("viewer")
    assert "nlp account · hpc GPUs at once" in words(viewer.get("/quotas/"))
    assert "2,000" in words(viewer.get("/quotas/"))  # in GPU-hours
    assert Job.objects.get(native_id="6").waits_on == "account=nlp/GrpTRES"
    assert "/quotas/?" in viewer.get(f"/jobs/{api.job(6)['id']}/").text


def test_typed_zero_and_inherited_limits(lab, add_provider, poll):
    def change(none, one):
        typed = [f"GrpTRES=gres/gpu:t4={none}", f"MaxTRES=gres/gpu:h100={one}"]
        lab.run("sacctmgr", "-i", "modify", "account", "vision", "set", *typed)

    change(0, 1)
    try:
        wait_for(lambda: "gres/gpu:t4=0(" in lab.run("scontrol", "show", "assoc_mgr"), "the controller to hear of it")
        job_id = lab.submit("--gres=gpu:t4:1", until=None)
        wait_for(lambda: lab.show(job_id)["Reason"] == "AssocGrpGRES", "the job to wait on the limit")
        providers = [add_provider(getattr(lab, route), route) for route in ("rest", "commands")]
        poll("quotas")
        poll("jobs")
    finally:
        lab.cancel_submitted()
        change(-1, -1)
    for provider in providers:
        typed = provider.quotas.filter(title__regex="^(t4|h100)").order_by("title")
        assert list(typed.values_list("subject", "title", "limit", "used")) == [
            ("vision", "h100 GPUs for one job", 1, None),
            ("vision", "t4 GPUs at once", 0, 0),
        ]
        assert provider.jobs.get(native_id=job_id).waits_on == "account=vision/GrpTRES/t4"


def test_a_coordinator_may_see_only_some_jobs_and_so_counts_none(lab, add_provider, poll, api):
    def used():
        poll("quotas")
        return api.quota("account=vision/GrpTRES")["used"]

    add_provider(lab.rest | {"user": "viewer", "token": lab.env["READ_TOKEN"]})
    assert used() == 6
    lab.run("sacctmgr", "-i", "add", "coordinator", "account=nlp", "names=viewer")
    try:
        assert used() is None
    finally:
        lab.run("sacctmgr", "-i", "remove", "coordinator", "account=nlp", "names=viewer")


def test_gpu_time_is_forecast_only_where_slurm_never_decays_it(lab, add_provider, poll):
    def followed():
        poll("quotas")
        return bool(Quota.objects.get(key="account=vision/GrpTRESMins").trail)

    # The lab's own answer, with the one line that a site with hard allocations has changed.
    no_decay = ["sh", "-c", '"$@" | sed -E "s/^(PriorityDecayHalfLife +=).*/\\1 00:00:00/"', "sh"]
    add_provider(lab.commands)
    assert not followed()
    add_provider({"command_prefix": [*no_decay, *lab.prefix]})
    assert followed()
