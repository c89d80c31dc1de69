"""The real adapters against the simulated providers."""

import subprocess
from pathlib import Path

import httpx
import pytest

from dashboard.demo.simulation.hardware import MINUTE, Platform
from dashboard.demo.simulation.workloads import DEPARTMENTS, HUB_NAMESPACE, LEAD, LED_DEPARTMENT, RESEARCHER, End, Role
from dashboard.demo.simulator import as_toml, provider_settings
from fleet.actions import engine
from fleet.config import read_provider_file
from fleet.models import Feed, ProjectSource, Provider
from fleet.projects import project_tree
from fleet.providers.registry import kinds
from fleet.providers.slurm.simulated import DemoSlurmAdapter
from jobs.models import Job


def running(world, role):
    return next(job for job in world.running.values() if job.role is role)


def feed_problems():
    return [(str(feed), feed.error, feed.notices) for feed in Feed.objects.all() if feed.error or feed.notices]


@pytest.mark.parametrize(("gpus", "bulky"), [(4, False), (150, True)])
def test_gpudeck_sees_the_world_as_it_is_while_time_passes(connect, poll, api, gpus, bulky):
    simulator = connect(gpus, bulky=bulky)
    world = simulator.world
    for _ in range(4):
        nodes = {node["name"]: (node["gpus_total"], node["gpus_allocated"]) for node in api.items("nodes")}
        assert nodes == {name: (node.size, len(node.holders)) for name, node in world.nodes.items()}
        assert Job.objects.filter(ended_at=None, front=None).count() == sum(not it.ended for it in world.jobs.values())
        assert feed_problems() == []
        simulator.simulation.advance(world.now + MINUTE)
        poll()
    assert not Job.objects.filter(state="lost").exists()
    assert [gpu["util_pct"] is not None for gpu in api.items("gpus?limit=1000")] == [True] * gpus


def test_its_settings_pass_every_connection_test_and_another_token_none(db, serve, tmp_path):
    def findings(token):
        Path(file := tmp_path / "providers.toml").write_text(as_toml(provider_settings(16, simulator.port, token)))
        return {entry.name: {it.level for it in entry.findings(connect=True)} for entry in read_provider_file(file)}

    simulator = serve(16)
    assert not any("error" in levels for levels in findings(simulator.token).values())
    assert {name for name, levels in findings("another").items() if "error" in levels} == set(Platform)


def test_bulky_replies_are_as_large_as_real_ones(serve):
    simulator = serve(bulky=True, backlog=200)
    address = f"http://127.0.0.1:{simulator.port}"
    with httpx.Client(base_url=address, headers={"X-SLURM-USER-TOKEN": simulator.token}, trust_env=False) as client:
        listing = client.get("/slurm/slurm/v0.0.45/jobs")
        assert len(listing.json()["jobs"]) > 200
        assert len(listing.content) / len(listing.json()["jobs"]) == pytest.approx(8000, rel=0.1)
        assert len(client.get("/exporters/h100-01/dcgm/metrics").content) == pytest.approx(44_000, rel=0.1)
        assert client.post("/slurm/slurm/v0.0.45/job/1", content=b"{").status_code == 400


def test_a_waiting_kubernetes_job_is_held_and_released(connect, poll, api, work):
    simulator = connect()
    world = simulator.world
    job = running(world, Role.STEADY).again(world.now)
    job.gpus = 64  # so that it keeps waiting
    world.submit(job)
    poll()
    assert work(api.ask(job.uid("job"), "hold")).message == "The Job is held. Only an operator can lift the hold."
    simulator.simulation.advance(world.now + MINUTE)
    assert work(api.ask(job.uid("job"), "unhold")).state == "confirmed"
    assert (api.job(job.uid("job"))["state"], job.held, job.end) == ("queued", "", None)


@pytest.mark.parametrize("role", [Role.LATE, Role.STEADY], ids=["slurm", "kubernetes"])
def test_extend_stop_and_rerun(connect, poll, api, work, role):
    simulator = connect()
    world, job = simulator.world, running(simulator.world, role)
    native_id, limit = job.id if role is Role.LATE else job.uid("job"), job.limit
    assert work(api.ask(native_id, "extend", {"minutes": 90})).state == "confirmed"
    assert api.job(native_id)["time_limit_minutes"] == job.limit == limit + 90
    assert work(api.ask(native_id, "stop")).state == "confirmed"
    assert (api.job(native_id)["state"], job.id in world.running) == ("stopped", False)
    assert work(api.ask(native_id, "rerun")).state == "confirmed"
    assert any(again.role is role and not again.ended for again in world.jobs.values())
    poll()
    assert feed_problems() == []


@pytest.mark.parametrize("role", [Role.LATE, Role.STEADY], ids=["slurm", "kubernetes"])
def test_a_running_job_is_rerun_on_the_gpus_that_it_frees(connect, api, work, role):
    simulator = connect()
    world, job = simulator.world, running(simulator.world, role)
    action = work(api.ask(job.id if role is Role.LATE else job.uid("job"), "rerun"))
    engine.advance(action.pk)
    action.refresh_from_db()
    assert action.state == "confirmed"
    simulator.simulation.advance(world.now + MINUTE)
    assert running(world, role).started > job.ended > 0


def test_a_server_starts_slowly_is_stopped_and_starts_again(connect, poll, api, work):
    simulator = connect()
    simulator.simulation.advance(simulator.world.now + 5)
    poll()
    assert (api.job("maya/analysis")["state"], api.job("maya/analysis")["progress"]) == ("starting", 35)
    assert "Failed to pull image" in api.job("priya/custom-image")["reason"]
    simulator.simulation.advance(simulator.world.now + 3 * MINUTE)
    poll()
    assert api.job("maya/analysis")["state"] == "running"
    assert work(api.ask("maya/analysis", "stop")).state == "confirmed"
    assert work(api.ask("maya/analysis", "rerun")).state == "confirmed"
    assert not simulator.world.servers["maya", "analysis"].ended


@pytest.mark.parametrize("name", ["a100-02", "l40s-02"])
def test_a_drained_node_takes_no_job_until_it_is_resumed(connect, api, work, name):
    simulator = connect()
    world, node = simulator.world, simulator.world.nodes[name]
    assert work(api.ask_node(name, "drain", {"reason": "Loose cable"})).state == "confirmed"
    assert api.node(name)["reason"] == "Loose cable"
    before = set(node.holders.values())
    simulator.simulation.advance(world.now + 60 * MINUTE)
    assert not any(node in job.by_node for job in world.jobs.values() if job.started > node.drained_at)
    assert set(node.holders.values()) <= before
    assert work(api.ask_node(name, "resume")).state == "confirmed"
    assert not node.drained_at


def test_a_pod_has_a_log(connect, api):
    job = running(connect().world, Role.STEADY)
    assert "step 5390/16200 loss=" in api.get(f"jobs/{api.job(job.uid('job'))['id']}/log")["text"]


def test_slurm_jobs_have_logs_and_no_command_is_run(connect, api, monkeypatch):
    monkeypatch.setitem(kinds(), "slurm", DemoSlurmAdapter)
    monkeypatch.setattr(subprocess, "Popen", None)
    world = connect().world
    failing = running(world, Role.IDLE)
    world.finish(failing, End.FAILED)

    def log(job):
        return api.client.get(f"/api/v1/jobs/{api.job(job.id)['id']}/log").text

    assert "loss=" not in log(running(world, Role.LATE))
    campus = Provider.objects.get(name=Platform.SLURM)
    Provider.objects.filter(pk=campus.pk).update(settings=campus.settings | {"simulated_logs": True})
    assert "step 19950/24000 loss=" in log(running(world, Role.LATE))
    assert "Waiting for a debugger" in log(running(world, Role.FORGOTTEN))
    assert "CUDA out of memory" in log(failing) and "Exited with exit code 1" in log(failing)


def test_the_projects_come_from_the_simulated_providers(connect):
    world = connect(64).world
    tree, slurm = project_tree(), Provider.objects.get(kind="slurm")
    departments = {item.name: {child.name for child in item.children} for item in tree.roots if item.children}
    assert departments == {name: set(below) for name, below in DEPARTMENTS.items()}
    assert {item.name for item in tree.roots} == {*DEPARTMENTS, HUB_NAMESPACE}
    members = sorted(person.name for person in world.past.people if person.project == "vision")
    sources = {source.kind: source.members for source in tree.get("vision").sources}
    assert sources == {"account": members, "namespace": [], "group": members}
    assert LEAD in world.past.people
    assert tree.coordinated_by(slurm.pk, [LEAD.name]) == {LED_DEPARTMENT, *DEPARTMENTS[LED_DEPARTMENT]}
    assert tree.coordinated_by(slurm.pk, [RESEARCHER.name]) == set()
    rows = ProjectSource.objects.filter(provider=slurm).values_list("shares", flat=True)
    of_people = [share for shares in rows for share in shares if "user" in share]
    assert len(of_people) == len(world.past.people) and all(0 < share["factor"] < 1 for share in of_people)
    assert [sum(share[part] for share in of_people) for part in ("due", "used")] == pytest.approx([1, 1], abs=0.01)
