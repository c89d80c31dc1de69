"""Cases that a bill must get right, from the provider's reply to the API. A cluster added twice is in test_twins.py."""

import os
import subprocess
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import call_command

from fleet.models import Feed, Provider
from jobs.models import Job
from jobs.usage.models import Price
from tests.jobs.usage.helpers import HOUR, epoch, past, slurm_job, slurm_record, start_server, stop_server
from tests.support import fake_nvidia_smi as smi
from tests.support import fake_slurm as fake
from tests.support import kube_objects as make
from tests.support.web import words

ALWAYS = "from=2024-01-01&to=2999-01-01"
A100 = {"gpu.product": "NVIDIA-A100-SXM4-40GB", "gpu.count": "2"}
SLICE = "nvidia.com/mig-1g.5gb"


@pytest.fixture
def read(api):
    """By key: one figure, or several."""

    def figures(by="provider", *names):
        found = {
            it["key"]: [it[name] for name in names or ["gpu_hours"]] for it in api.items(f"usage?{ALWAYS}&by={by}")
        }
        return {key: tuple(values) if len(values) > 1 else values[0] for key, values in found.items()}

    return figures


@pytest.fixture
def cluster(slurm, add_provider):
    slurm.jobs = []
    add_provider(slurm.settings(history_days=5))
    return slurm


@pytest.fixture
def prices(db):
    Price.objects.create(model="A100", per_hour=2, currency="EUR")
    Price.objects.create(model="H100", per_hour=6, currency="EUR")


def tres(name, count):
    return {"allocated": [{"type": "gres", "name": name, "count": count}]}


def read_history_again(look, when):
    Provider.objects.update(facts={})
    look(when, "history")


def test_a_server_that_ran_twice_in_an_outage_is_billed_for_what_was_seen(jupyterhub, add_provider, look, read):
    add_provider(jupyterhub.settings(), "hub", "jupyterhub")
    server = start_server(jupyterhub, 56)
    server.options = {"profile": "small"}
    look(56)
    look(55)
    stop_server(server, 1)  # it stopped 55 h ago, and ran again for the hour before this
    look(0)
    assert read("owner", "gpu_hours", "uncertain_gpu_hours") == {"alice": (1, 54)}


def test_four_processes_on_one_card_are_billed_for_one(add_provider, poll, read, prices, tmp_path, monkeypatch):
    def see(hours_on, processes):
        monkeypatch.setattr("django.utils.timezone.now", lambda: began + timedelta(hours=hours_on))
        smi.install(tmp_path, smi.report(smi.card(1, "".join(smi.process(it.pid) for it in processes))))
        poll("jobs")

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    add_provider({}, "box", "nvidia-smi")
    with ExitStack() as stack:
        four = [stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)) for _ in range(4)]
        began = datetime.now(UTC)
        see(0, four)
        see(2, four)
        assert read("model", "gpu_hours", "running") == {"T4": (pytest.approx(2, abs=0.005), 4)}
        see(2.001, [])
    assert read("model", "gpu_hours", "jobs") == {"T4": (pytest.approx(2, abs=0.005), 4)}


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "imported"])
@pytest.mark.parametrize(
    ("gres", "detail", "recorded", "expected"),
    [
        ("gpu:a100_1g.5gb:7", "gpu:a100_1g.5gb:1(IDX:0)", tres("gpu", 1), 1),
        ("gpu:a100:2,shard:a100:8", "shard:a100:1(1/4,0/4)", tres("shard", 1), 1.75),
    ],
    ids=["a 1g slice", "a shard of four"],
)
def test_a_part_of_a_card_for_7_hours_on_slurm(cluster, look, read, prices, watched, gres, detail, recorded, expected):
    cluster.nodes = [fake.node("gpu01", gres=gres, used="shard:a100:0(0/4,0/4)" if "shard" in gres else "")]
    wanted = {"A100": (pytest.approx(expected), {"EUR": pytest.approx(2 * expected)})}
    if watched:
        cluster.jobs = [slurm_job(1, 8, gres_detail=[detail], tres_req_str=f"gres/{detail.split(':')[0]}=1")]
        look(1, "nodes", "jobs")
        assert read("model", "gpu_hours", "cost") == wanted
    cluster.jobs, cluster.history = [], [slurm_record(1, 8, 1, tres=recorded)]
    look(0, "history", "jobs", "nodes")
    assert read("model", "gpu_hours", "cost") == wanted


@pytest.mark.parametrize(
    ("resource", "units", "labels", "expected"),
    [(SLICE, "14", {}, 1), (make.GPU, "8", {"gpu.replicas": "4"}, 1.75)],
    ids=["a 1g slice", "a time slice of four"],
)
def test_a_part_of_a_card_for_7_hours_on_kubernetes(kube, add_provider, look, read, resource, units, labels, expected):
    kube.nodes = [make.node("gpu01", {resource: units}, A100 | labels)]
    pod = kube.add_pod("part", {resource: "1"}, age=8 * HOUR)
    add_provider(kube.settings(), "k8s", "kubernetes")
    look(4.5, "nodes", "jobs")
    assert read("model") == {"A100": pytest.approx(expected / 2)}
    make.finish(pod, 0, age=HOUR)
    look(0)
    assert read("model") == {"A100": pytest.approx(expected)}


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "first seen ended"])
def test_an_end_dated_a_day_ahead_is_not_believed_even_later(cluster, look, read, browse, watched):
    if watched:
        cluster.jobs = [slurm_job(1, 50)]
        look(49.001, "nodes", "jobs")
    cluster.jobs = [slurm_job(1, 50, state="COMPLETED", end_time=fake.boxed(epoch(25)))]
    cluster.history = [slurm_record(1, 50, 25)]
    look(49, "jobs", "history")
    wanted = {"hpc": (pytest.approx(2, abs=0.01), 1)}
    assert read("provider", "gpu_hours", "misdated") == wanted
    assert "Check its clock" in Feed.objects.get(name="jobs").notices[0]
    assert "dates its end in the future" in words(browse("viewer").get(f"/jobs/{Job.objects.get().pk}/"))
    cluster.jobs = []
    look(1, "jobs", "history")
    read_history_again(look, 1)
    assert read("provider", "gpu_hours", "misdated") == wanted
    Job.objects.all().delete()  # as pruning does
    read_history_again(look, 0)
    assert read("provider", "gpu_hours", "misdated") == wanted


def test_a_kubernetes_job_that_loses_its_pod_is_billed_to_the_last_sighting(kube, add_provider, look, read):
    job, _ = kube.run("train", age=10 * HOUR, gpus=2)
    add_provider(kube.settings(), "k8s", "kubernetes")
    look(8)
    kube.drop_pods_of(job)
    look(7.99)
    job["status"]["conditions"] = [make.condition("Failed", age=HOUR, reason="DeadlineExceeded")]
    look(0)
    assert read("provider", "gpu_hours", "uncertain_gpu_hours", "failed") == {"k8s": (4, pytest.approx(0.02), 1)}


def test_a_price_that_is_changed_in_june_leaves_march(store, clock, api_of, prices):
    clock("2024-06-10 12:00")
    admin = api_of("admin")
    store(past("1"), past("2", "2024-06-10 08:00", "2024-06-10 10:00"))
    assert admin.post("prices", {"model": "a100", "per_hour": 5, "currency": "EUR"}).status_code < 300
    costs = {item["key"]: item["cost"] for item in admin.items(f"usage?{ALWAYS}&by=month")}
    assert costs == {"2024-03": {"EUR": 4}, "2024-06": {"EUR": 10}}


@pytest.mark.parametrize("pruned", [False, True], ids=["kept", "pruned"])
@pytest.mark.parametrize("order", [("nodes", "history"), ("history", "nodes")], ids="-".join)
def test_a_job_that_names_no_model_keeps_the_one_that_its_node_had(cluster, look, read, prices, order, pruned):
    cluster.history = [slurm_record(1, 40, 28)]
    look(27, *order)
    assert read("model", "gpu_hours", "cost") == {"A100": (24, {"EUR": 48})}
    cluster.nodes = [fake.node("gpu01", gres="gpu:h100:4", used="gpu:h100:0(IDX:N/A)")]
    look(20, "nodes")
    if pruned:
        Job.objects.all().delete()
    cluster.history.append(slurm_record(2, 10, 9))
    read_history_again(look, 0)
    call_command("recount_usage")
    assert read("model", "gpu_hours", "cost") == {"A100": (24, {"EUR": 48}), "H100": (2, {"EUR": 12})}


def test_a_running_job_that_is_stored_before_its_node_gets_its_model(cluster, look, read):
    cluster.jobs = [slurm_job(1, 5, gres_detail=["gpu:2(IDX:0-1)"])]
    look(4)
    assert read("model") == {"": 2}
    look(3, "nodes", "jobs")
    assert read("model") == {"A100": 4}
    cluster.jobs, cluster.history = [], [slurm_record(1, 5, 2)]
    look(0)
    assert read("model") == {"A100": 6}


def add_hub(jupyterhub, add_provider):
    """In a site of its own."""
    add_provider(jupyterhub.settings(), "hub", "jupyterhub")
    assert Provider.objects.filter(site="hub").count() == 1


@pytest.mark.parametrize("order", ["hub k8s", "k8s hub"])
@pytest.mark.parametrize("state", [{"namespace": "jupyterhub", "pod_name": "jupyter-alice"}, {}], ids=["named", "not"])
def test_a_notebook_s_pod_counts_once_for_its_project(jupyterhub, kube, add_provider, look_at, read, order, state):
    add_provider(kube.settings(), "k8s", "kubernetes")
    add_hub(jupyterhub, add_provider)
    server = start_server(jupyterhub, 5, **state)
    about = {"namespace": "jupyterhub", "annotations": {"hub.jupyter.org/username": "alice"}}
    kube.add_pod("jupyter-alice", {make.GPU: "2"}, age=5 * HOUR, **about)
    look_at(4, order)
    assert read("project", "gpu_hours", "jobs") == {"speech": (2, 1)}
    look_at(2, order)
    stop_server(server, 2)
    kube.clear()
    look_at(1.999, order)
    assert read("project", "gpu_hours", "jobs") == {"speech": (6, 1)}
    assert (read("owner"), read("provider")) == ({"alice": 6}, {"k8s": 6})


@pytest.mark.parametrize("order", ["hub hpc", "hpc hub"])
def test_a_notebook_s_slurm_job_counts_once(jupyterhub, cluster, add_provider, look_at, read, order):
    add_hub(jupyterhub, add_provider)
    server, cluster.jobs = start_server(jupyterhub, 5, job_id="77"), [slurm_job(77, 5)]
    look_at(4, order)
    assert read("provider", "gpu_hours", "jobs") == {"hpc": (2, 1)}
    stop_server(server, 2)
    cluster.jobs, cluster.history = [], [slurm_record(77, 5, 2)]
    look_at(0, order)
    look_at(0, "hpc", "history")
    assert (read("provider", "gpu_hours", "jobs"), read("project")) == ({"hpc": (6, 1)}, {"speech": 6})


def test_a_notebook_s_slurm_job_stays_its_own_when_requeued(jupyterhub, cluster, add_provider, look_at, read):
    add_hub(jupyterhub, add_provider)
    server, cluster.jobs = start_server(jupyterhub, 5, job_id="77"), [slurm_job(77, 5)]
    look_at(4, "hub hpc")
    cluster.jobs, cluster.history = [slurm_job(77, 3, restart_cnt=1)], [slurm_record(77, 5, 3, state="REQUEUED")]
    look_at(2, "hpc", "history", "jobs")
    assert read("project") == {"speech": 6}
    stop_server(server, 1)
    cluster.jobs = []
    cluster.history.append(slurm_record(77, 3, 1, restart_cnt=1))
    look_at(0, "hub hpc")
    assert read("project", "gpu_hours", "jobs") == {"speech": (8, 1)}


@pytest.mark.parametrize("order", ["other hub hpc", "hpc hub other"])
@pytest.mark.parametrize(
    "namesake", [{"since": 5, "user_name": "bob"}, {"since": 9}, {"since": 4.5}], ids=["bob's", "older", "newer"]
)
def test_a_notebook_is_not_another_cluster_s_job_of_the_same_id(
    jupyterhub, cluster, add_provider, look_at, read, order, namesake
):
    with closing(fake.FakeSlurm()) as other:
        add_provider(other.settings(), "other")
        add_hub(jupyterhub, add_provider)
        start_server(jupyterhub, 5, job_id="77")
        cluster.jobs, other.jobs = [slurm_job(77, 5)], [slurm_job(77, **namesake)]
        look_at(4, order)
    assert list(Job.objects.exclude(front=None).values_list("provider__name", flat=True)) == ["hpc"]
    assert read("project") == {"speech": 2, "vision": 2 * (namesake["since"] - 4)}


@pytest.mark.parametrize("reason", ["JobHeldUser", "Dependency"])
@pytest.mark.parametrize("watched", [True, False], ids=["watched", "imported"])
def test_a_wait_counts_from_when_the_job_became_eligible(cluster, look, read, api, reason, watched):
    eligible, times = epoch(3), {"submit_time": fake.boxed(epoch(8))}
    if watched:
        cluster.jobs = [fake.job(1, "PENDING", state_reason=reason, **times)]
        look(4)
        assert (read("provider", "waiting", "wait_p50_seconds"), api.job(1)["eligible_at"]) == (
            {"hpc": (1, None)},
            None,
        )
        cluster.jobs = [fake.job(1, **times, eligible_time=fake.boxed(eligible), start_time=fake.boxed(eligible + 60))]
        look(2)
        assert read("provider", "wait_p50_seconds") == {"hpc": 60}
    cluster.jobs = []
    cluster.history = [fake.past_job(1, submitted=epoch(8), eligible=eligible, start=eligible + 60, end=epoch(1))]
    look(0, "jobs", "history")
    assert read("provider", "wait_p50_seconds") == {"hpc": 60}
    assert datetime.fromisoformat(api.job(1)["eligible_at"]) == make.ago(3 * HOUR)


def test_a_model_is_found_by_any_of_its_spellings(cluster, look, browse, api):
    cluster.jobs = [slurm_job(1, 5, model="h100"), slurm_job(2, 9, node="gpu02")]
    look(0)
    viewer = browse("viewer")
    for name in ("H100", "h100", "nvidia_h100"):
        assert [row.hours for row in viewer.get(f"/usage/?{ALWAYS}&model={name}").context["page"].rows] == ["10.0"]
        assert api.get(f"usage?{ALWAYS}&model={name}")["total"]["gpu_hours"] == 10
