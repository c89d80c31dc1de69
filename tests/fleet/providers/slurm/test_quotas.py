"""GPU limits, in the shapes that the lab's Slurm cannot serve."""

import time

import pytest

from fleet.models import Feed, Quota
from fleet.providers.slurm.quotas import controller_use
from fleet.providers.slurm.schemas import Holder
from jobs.models import Job
from tests.fleet.providers.slurm.records import association
from tests.support.fake_slurm import boxed, job, partition


def gpus(total=None, **typed):
    counts = {"gpu": total} | {f"gpu:{model}": count for model, count in typed.items()}
    return [{"type": "gres", "name": name, "count": count} for name, count in counts.items() if count is not None]


def qos(name, total=(), flags=(), **per):
    return {"name": name, "flags": flags, "limits": {"max": {"tres": {"total": total, "per": per}}}}


def running(job_id, count=2, state="RUNNING", **fields):
    return job(job_id, state, gpus=count, tres_alloc_str=f"cpu=8,gres/gpu={count},gres/gpu:a100={count}") | fields


def waiting(job_id, reason, request="gres/gpu=2", **fields):
    return job(job_id, "PENDING", state_reason=reason, tres_req_str=request, **fields)


def share(name, parent, kind, factor, seconds):
    usage = [{"name": "cpu", "value": 1}, {"name": "gres/gpu", "value": seconds}]
    return {"name": name, "parent": parent, "type": [kind], "fairshare": {"factor": factor}, "tres": {"usage": usage}}


@pytest.fixture
def read(slurm, add_provider, poll):
    """(limit, used) by key."""
    slurm.jobs, slurm.qos = [running(1)], [qos("normal")]
    slurm.associations = [association("vision", parent="root", total=gpus(8)), association("vision", "alice")]
    add_provider(slurm.settings(same_usernames=True))

    def run():
        poll("quotas")
        poll("jobs")
        assert Feed.objects.get(name="quotas").error == ""
        return {row.key: ("unlimited" if row.unlimited else row.limit, row.used) for row in Quota.objects.all()}

    return run


def test_unlimited_zero_and_unknown_differ_and_idle_accounts_get_no_row(slurm, read):
    slurm.associations = [
        association("vision", parent="root", total=gpus(-1, h100=0)),
        *(association(f"idle{n}", parent="root") for n in range(2000)),
        *(association("vision", f"user{n}") for n in range(2000)),
    ]
    assert read() == {
        "account=vision/GrpTRES": ("unlimited", 2),
        "account=vision/GrpTRES/h100": (0, 0),
        "qos=normal/GrpTRESMins": (None, None),
    }


def test_use_is_counted_up_the_tree_as_slurm_charges_it(slurm, read, api_of):
    slurm.associations = [
        association("science", parent="root", total=gpus(20, a100=12), each_job=gpus(4)),
        association("vision", parent="science", each_job=gpus(4)),
        association("vision", "alice", each_job=gpus(4)),
        association("vision", "alice", partition="gpu", total=gpus(5), each_job=gpus(2)),
        association("vision", "carol", each_job=gpus(4)),
    ]
    slurm.jobs += [running(2, 1, "SUSPENDED"), running(3, 4, user_name="carol"), job(4, "PENDING")]
    slurm.jobs += [running(5, 4, "CANCELLED+COMPLETING"), running(6, 4, "COMPLETED")]
    assert {key: found for key, found in read().items() if key.startswith("account")} == {
        "account=science/GrpTRES": (20, 7),
        "account=science/GrpTRES/a100": (12, 7),
        "account=science/MaxTRES": (4, None),
        "account=vision,user=alice,partition=gpu/GrpTRES": (5, 3),
        "account=vision,user=alice,partition=gpu/MaxTRES": (2, None),
    }
    assert {row["subject"] for row in api_of("researcher", "carol").items("quotas?mine=true")} == {"science", "normal"}


@pytest.mark.parametrize("doubt", [{"nodes": 7}, {"job_state": ["HIBERNATING"]}, {"tres_alloc_str": "cpu=8"}])
def test_use_that_cannot_be_counted_exactly_is_unknown(doubt, slurm, read):
    slurm.jobs.append(running(2, **doubt))
    assert read()["account=vision/GrpTRES"] == (8, None)


def test_use_is_unknown_where_other_peoples_jobs_may_be_hidden(slurm, read):
    slurm.jobs = []
    assert read()["account=vision/GrpTRES"] == (8, 0)
    slurm.overrides["GET slurmdb/user/.*"] = (200, {"users": [{"name": "gpudeck", "administrator_level": ["None"]}]})
    assert read()["account=vision/GrpTRES"] == (8, None)


@pytest.mark.parametrize("number", [boxed, float])
def test_gpu_time_and_fair_share_come_from_shares(number, slurm, read, api):
    slurm.associations[0] = association("vision", parent="root", minutes=gpus(2**33))
    slurm.qos = [qos("normal", user=gpus(6))]
    listed = [
        share("vision", "root", "ASSOCIATION", number(0), 7200),
        share("alice", "vision", "USER", number(0.25), 6),
    ]
    slurm.shares = {"shares": listed}
    assert read()["account=vision/GrpTRESMins"] == (2**33, 120)
    account = api.quota("account=vision/GrpTRESMins")
    assert (account["fair_share"], account["details"]["Fair-share"]) == (None, "alice 0.25")
    assert api.quota("user=alice,qos=normal/MaxTRESPU")["fair_share"] == 0.25

    slurm.overrides["GET slurm/shares"] = (500, b"")
    assert read()["account=vision/GrpTRESMins"] == (2**33, None)
    assert "could not be read" in Feed.objects.get(name="quotas").notices[0]


def test_a_limit_for_each_user_has_a_row_only_for_those_with_jobs(slurm, read):
    slurm.associations += [association("vision", "carol"), association("vision", "dan", qos=["other"])]
    slurm.qos = [qos("normal", user=gpus(6)), qos("half", gpus(50), ["RELATIVE"])]
    found = read()
    assert (found["user=alice,qos=normal/MaxTRESPU"], found["qos=half/GrpTRES"]) == ((6, 2), (None, 0))
    assert dict(Quota.objects.filter(limit=6).values_list("subject", "members")) == {
        "alice": ["alice"],
        "normal": ["carol"],
    }


def test_a_waiting_job_names_the_limit_that_it_would_exceed(slurm, read):
    slurm.associations[0] = association("vision", parent="science", total=gpus(8, a100=2), minutes=gpus(10))
    slurm.associations.append(association("science", parent="root", total=gpus(4)))
    slurm.qos = [qos("normal", user=gpus(9), job=gpus(3)), qos("part", user=gpus(3), account=gpus(3))]
    slurm.partitions = [partition("gpu", qos={"assigned": "part"})]
    cases = [
        ("AssocGrpGRES", "gres/gpu=1,gres/gpu:a100=1", "account=vision/GrpTRES/a100"),
        ("AssocGrpGRES", "gres/gpu=3", "account=science/GrpTRES"),
        ("AssocGrpGRES", "gres/gpu=1,gres/nic=4", ""),
        ("AssocGrpGRESMinutes", "gres/gpu=1", "account=vision/GrpTRESMins"),
        ("QOSMaxGRESPerUser", "gres/gpu=2", "user=alice,qos=part/MaxTRESPU"),
        ("MaxGRESPerAccount", "gres/gpu=2", "account=vision,qos=part/MaxTRESPA"),
        ("QOSMaxGRESPerJob", "gres/gpu=4", "qos=normal/MaxTRES"),
        ("Resources", "gres/gpu=4", ""),
    ]
    slurm.jobs += [waiting(10 + n, reason, request) for n, (reason, request, _) in enumerate(cases)]
    read()
    found = Job.objects.filter(state="queued").order_by("native_id").values_list("waits_on", flat=True)
    assert list(found) == [key for *_, key in cases]


def test_a_job_that_asks_for_more_than_a_whole_quota_can_never_start(slurm, read):
    slurm.associations[0] = association("vision", total=gpus(3))
    slurm.jobs += [waiting(10 + n, "AssocGrpGRES", f"gres/gpu={n}") for n in (3, 4, 5)]
    slurm.jobs[-1]["partition"] = "gpu,other"  # whose QOS may lift the limit
    read()
    assert [job.wait.never for job in Job.objects.filter(state="queued").order_by("native_id")] == [False, True, False]


def test_only_this_clusters_associations_count(slurm, read, poll):
    slurm.associations = [association("vision", total=gpus(n), cluster=name) for n, name in ((8, "here"), (1, "there"))]
    poll("quotas")
    assert "several clusters" in Feed.objects.get(name="quotas").error
    slurm.jobs[0]["cluster"] = "here"
    assert read()["account=vision/GrpTRES"] == (8, 2)


def test_the_last_known_limits_stay_and_bind_while_accounting_is_away(slurm, read, poll, api):
    slurm.qos = [{"name": "normal", "limits": {"max": {"wall_clock": {"per": {"job": boxed(130)}}}}}]
    read()
    slurm.overrides["GET slurmdb/.*"] = (502, b"")
    poll("quotas")
    assert (api.quota("account=vision/GrpTRES")["limit"], Feed.objects.get(name="quotas").failures) == (8, 1)
    assert "QOS normal" in api.ask(1, "extend", {"minutes": 11}).json()["detail"]


def test_without_accounting_the_partitions_limit_is_still_learned(slurm, read, poll, api):
    slurm.accounting = False
    poll("quotas", "jobs")
    assert not Feed.objects.get(name="quotas").offered
    assert "partition gpu" in api.ask(1, "extend", {"minutes": 3000}).json()["detail"]


def test_newer_controllers_name_their_users():
    line = "QOS=fast(2) GrpTRES=cpu=N(4),gres/gpu=9(3) User Limits= dan(7)={MaxJobsPU=N(1) MaxTRESPU=gres/gpu:t4=N(2)}"
    assert controller_use(f"Welcome\n{line}\n") == {
        (Holder(qos="fast"), "GrpTRES", ""): 3,
        (Holder(user="dan", qos="fast"), "GrpTRES", "t4"): 2,
    }


def test_gpu_time_that_decays_is_not_forecast_to_run_out(slurm, read, poll):
    slurm.associations[0] = association("vision", parent="root", minutes=gpus(1000))
    slurm.shares = {"shares": [share("vision", "root", "ASSOCIATION", 0.0, 7200)]}
    read()
    quota = Quota.objects.filter(key="account=vision/GrpTRESMins")
    quota.update(trail=[[int(time.time()) - 86400, 120]])
    for seconds in (9000, 7200):  # it ends where it began
        slurm.shares = {"shares": [share("vision", "root", "ASSOCIATION", 0.0, seconds)]}
        poll("quotas")
    assert (quota.get().used, quota.get().accumulates, quota.get().runs_out_at) == (120, True, None)


@pytest.mark.parametrize(("flags", "forecast"), [([], False), (["NO_DECAY"], True), (["NoDecay"], True)])
def test_gpu_time_of_a_qos_is_forecast_only_without_decay(slurm, read, monkeypatch, flags, forecast):
    monkeypatch.setattr("fleet.providers.slurm.quotas.Usage.of", lambda *args: 120)  # only the commands give it
    slurm.qos = [qos("normal", flags=flags)]
    read()
    assert bool(Quota.objects.get(key="qos=normal/GrpTRESMins").trail) == forecast
