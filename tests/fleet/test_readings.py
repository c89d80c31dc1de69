"""Readings from real sources, through the poll engine, to the API and the pages."""

import json
import os
import re
from contextlib import closing

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleet import config
from fleet.models import Fault, Feed
from fleet.providers.reports import HostReading
from tests.support import fake_nvidia_smi
from tests.support.campus import populate
from tests.support.loopback import LoopbackServer, send
from tests.support.ports import free_port
from tests.support.readings import card
from tests.support.tools import SAMPLES

ANSWERS = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {}
GPU_CAPTURES = [name for name, answer in ANSWERS.items() if answer["kind"] == "gpu_metrics" and name[-4:] != ".csv"]


@pytest.fixture
def pages():
    served = {}
    with closing(LoopbackServer(lambda handler: send(handler, 200, served[handler.path[1:]]))) as server:
        yield served, server.url


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return lambda xml: fake_nvidia_smi.install(tmp_path, xml)


def dcgm(host, *utils):
    lines = (f'DCGM_FI_DEV_GPU_UTIL{{gpu="{n}",UUID="GPU-{n}",Hostname="{host}"}} {x}\n' for n, x in enumerate(utils))
    return "".join(lines).encode()


def same(found, wanted):
    return all(found[name] == pytest.approx(value, abs=0.01) for name, value in wanted.items() if name != "mig")


@pytest.mark.parametrize("name", GPU_CAPTURES or ["absent"])
def test_every_capture_gives_its_answers(name, samples, pages, nvidia_smi, add_provider, poll, api, browse):
    served, url = pages
    served["page"] = (samples / name).read_bytes()
    if name.endswith(".xml"):
        nvidia_smi(served["page"])
        add_provider({}, kind="nvidia-smi")
    else:
        add_provider({"targets": [f"{url}/page"]}, kind="exporter")
    poll()
    assert set(Feed.objects.values_list("error", flat=True)) == {""}
    gpus = api.items("gpus")
    for found, wanted in zip(gpus, ANSWERS[name]["gpus"], strict=True):
        assert same(found, wanted), (found, wanted)
        by_id = {part["id"]: part for part in found["mig"]}
        assert len(by_id) == len(wanted["mig"]) and all(same(by_id[part["id"]], part) for part in wanted["mig"])
    for path in ("/", "/jobs/", "/nodes/?colour=use", f"/nodes/{gpus[0]['node_id']}/"):
        assert browse("operator").get(path).status_code == 200


def test_the_host_capture(samples, pages, add_provider, poll, api):
    served, url = pages
    served["page"] = (samples / "node-exporter/linux-1.0.1.prom").read_bytes()
    add_provider({"targets": [f"{url}/page"]}, kind="exporter")
    poll()
    wanted = {key: value for key, value in ANSWERS["node-exporter/linux-1.0.1.prom"].items() if key != "kind"}
    assert same(api.items("nodes")[0]["host"], wanted)


def test_oddity_6_a_no_value_marker_is_not_stored_or_averaged(pages, add_provider, poll, api, browse):
    served, url = pages
    served["page"] = dcgm("n1", 9223372036854775794, 60)
    add_provider({"targets": [f"{url}/page"]}, kind="exporter")
    poll()
    assert [gpu["util_pct"] for gpu in api.items("gpus")] == [None, 60]
    assert set(browse("viewer").get("/").context["history"]["charts"][0].lines[0].means) == {None, 60}


def test_a_bad_target_marks_only_its_own_node_stale(provider, pages, add_provider, poll, api, browse):
    served, url = pages
    served.update(a=dcgm("GPU01.example.org", 1, 2, 3, 4), b=dcgm("gpu02:9400", 5, 6, 7, 8))
    targets = [f"{url}/a", f"{url}/b", f"http://127.0.0.1:{free_port()}/metrics"]
    add_provider({"targets": targets, "site": "hpc"}, "gpus", "exporter")
    poll("metrics")
    served["b"] = served["b"][:-30]
    poll("metrics")
    assert [(gpu["node"], gpu["util_pct"], gpu["stale"]) for gpu in api.items("gpus")[::4]] == [
        ("gpu01", 1, False),
        ("gpu02", 5, True),
    ]
    assert len(api.items("gpus")) == 8 and not api.items("providers?provider=gpus")[0]["stale"]
    assert f"{url}/b" in browse("admin").get("/providers/").text
    assert "readings are stale" in browse("admin").get(f"/nodes/{api.node('gpu02')['id']}/").text


def test_a_node_that_matches_nothing_is_listed_until_the_scheduler_has_it(provider, slurm, poll, measure, api, browse):
    measure({"gpu01": [card(0)], "stray": [card(0, 0.0)]})
    assert (api.node("stray")["gpus_total"], api.node("stray")["gpus_free"]) == (1, None)
    assert re.search(r"1 node matches nothing in site hpc.*stray", browse("admin").get("/providers/").text, re.DOTALL)
    slurm.nodes.append(slurm.nodes[1] | {"name": "stray"})
    poll("nodes")
    assert [node["provider"] for node in api.items("nodes")] == ["hpc"] * 3
    assert api.items("gpus?node=stray")[0]["util_pct"] == 0


def test_a_machine_on_its_own_stays_while_its_target_fails_and_goes_with_it(measure, api):
    measure({"a": [card(0, in_use=False)], "b": [card(0)]}, ago=60)
    assert api.node("a")["gpus_free"] == 1
    measure({"b": [card(0)]}, ago=30, failing=["a"])
    assert (api.node("a")["state"], api.node("a")["gpus_free"], api.node("a")["stale"]) == ("unknown", None, True)
    measure({"b": [card(0)]})
    assert [node["name"] for node in api.items("nodes")] == ["b"]


def test_two_sources_of_one_machine_count_once_and_one_takes_over(measure, api, browse):
    measure({"n1": [card(0, 10.0)]}, ago=60, name="first")
    measure({"n1": [card(0, 20.0)]}, ago=50, name="second")
    assert [gpu["util_pct"] for gpu in api.items("gpus")] == [10]
    power = browse("viewer").get("/?range=1h").context["history"]["charts"][1].lines[0].means
    assert max(filter(None, power)) == pytest.approx(0.3)
    measure({"other": [card(0)]}, ago=30, name="first", failing=["n1"])
    measure({"n1": [card(0, 20.0)]}, name="second")
    assert [gpu["util_pct"] for gpu in api.items("gpus?node=n1")] == [20]


def test_cpu_use_comes_from_two_readings_of_the_counter(measure, api):
    for ago, idle, wanted in [(60, 1000.0, None), (30, 1030.0, 75), (0, 5.0, None)]:
        measure({"n1": [card(0)]}, ago=ago, hosts={"n1": HostReading(cpu_count=4, cpu_idle_seconds=idle)})
        assert api.node("n1")["host"]["cpu_pct"] == pytest.approx(wanted, abs=2)


def test_a_workstation_adds_itself_and_shows_its_processes_as_jobs(nvidia_smi, db, poll, api, browse):
    busy = fake_nvidia_smi.card(0, processes=fake_nvidia_smi.process(os.getpid()))
    nvidia_smi(fake_nvidia_smi.report(busy, fake_nvidia_smi.card(1)))
    assert [len(config.add_detected_providers()) for _ in range(2)] == [1, 0]
    poll("jobs")
    poll("metrics")
    poll("jobs")
    poll("metrics")
    [process] = api.items("jobs")
    assert (process["kind"], process["state"], process["gpus"], process["actions"]) == ("process", "running", 1, [])
    assert process["owner"] and process["gpu_use"]
    assert [gpu["state"] for gpu in api.items("gpus")] == ["allocated", "free"]
    assert browse("admin").get("/providers/add/?kind=nvidia-smi").status_code == 404


@pytest.mark.both_databases
def test_the_grid_can_be_coloured_five_ways(provider, measure, browse):
    measure({"gpu01": [card(0, 0.0, temp_c=90.0, xid=0), card(1, xid=48), card(2, None, mem_used_mib=None)]})
    wanted = {
        "allocation": ["allocated", "allocated flagged", "free", "free"],
        "use": ["use level-0", "use level-4 flagged", "unknown", "unknown"],
        "memory": ["memory level-4", "memory level-4 flagged", "unknown", "unknown"],
        "temperature": ["temperature level-4", "temperature level-2 flagged", "temperature level-2", "unknown"],
        "health": ["ok", "fault", "unknown", "unknown"],
    }
    for colouring, cells in wanted.items():
        page = browse("viewer").get(f"/nodes/?colour={colouring}").text
        assert re.findall(r'<i class="gpu ([^"]+)" title', page)[:4] == cells
    assert 'class="spark"' in page and 'class="spark"' in browse("viewer").get("/jobs/").text


@pytest.mark.both_databases
def test_paging_and_queries_with_many_measured_nodes(provider, slurm, poll, measure, api, browse):
    client = browse("operator")

    def queries():
        with CaptureQueriesContext(connection) as made:
            for path in ("/", "/jobs/", "/nodes/"):
                client.get(path)
            api.get("gpus"), api.get("jobs"), api.get("nodes")
        return len(made)

    measure({"gpu01": [card(0, 0.0, xid=48)]}, ago=30)
    few = queries()
    populate(slurm)
    poll("jobs", "nodes")
    measure({node["name"]: [card(n, 0.0, xid=48) for n in range(4)] for node in slurm.nodes})
    assert queries() <= few + 3
    seen, cursor = [], ""
    while cursor is not None:
        reply = api.get(f"gpus?limit=35&cursor={cursor}")
        seen, cursor = seen + [(gpu["node"], gpu["index"]) for gpu in reply["items"]], reply["next"]
    assert len(seen) == len(set(seen)) == 192


def test_the_api_finds_a_faults_gpu_by_the_node_and_index_that_it_gives(provider, measure, api):
    measure({"GPU02.example.org": [card(0), card(0, uuid="GPU-other", xid=48)]})
    [fault] = api.items("faults")
    health = {gpu["index"]: gpu["health"] for gpu in api.items(f"gpus?node={fault['node']}")}
    assert len(health) == 4 and health[fault["gpu_index"]] == "fault"


@pytest.mark.both_databases
def test_names_that_grow_in_lower_case_still_fit_their_columns(measure):
    measure({"İ" * 255: [card(0, uuid="İ" * 255, xid=48)]})
    assert max(map(len, Fault.objects.values_list("card", "machine__key").get())) <= 255
