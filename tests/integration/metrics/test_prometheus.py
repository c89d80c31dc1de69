"""Both adapters against a real Prometheus and the pages that it scrapes."""

import contextlib
from pathlib import Path

import pytest
from msgspec import to_builtins

from fleet.providers.errors import ProviderError
from tests.fleet.providers.metrics_helpers import (
    assert_matches,
    exporter,
    prometheus,
    sample_pages,
)
from tests.standins.exporter import NODE_PAGE, lines
from tests.support.prometheus_lab import PrometheusLab
from tests.support.tools import wait_for

pytestmark = pytest.mark.embedded  # the database is not its subject


@pytest.fixture(scope="module")
def env():
    with contextlib.closing(PrometheusLab()) as lab:
        lab.up()
        yield lab.env


@pytest.fixture
def spare(env):
    """Shows a page as the target that is otherwise down, and returns its readings once `ready` likes them."""
    path = Path(env["PAGES_DIR"]) / "gpu04.txt"

    def readings():
        with contextlib.suppress(ProviderError):
            return prometheus(env["URL"], selector='{instance=~"gpu04:.*"}').fetch("metrics").readings
        return []

    def show(page, ready=bool):
        path.with_suffix(".new").write_text(page)
        path.with_suffix(".new").replace(path)
        return wait_for(lambda: (found := readings()) and ready(found) and found, "the page to be scraped")

    yield show
    path.unlink(missing_ok=True)
    wait_for(lambda: not readings(), "the target to go down")


def by_node(report):
    gpus = {item.node: item.gpus for item in report.readings if item.gpus}
    return gpus, {item.node: item.host for item in report.readings if item.host}


def test_querying_gives_what_scraping_gives(env):
    queried = prometheus(env["URL"]).fetch("metrics")
    scraped = exporter(f"{env['EXPORTER_URL']}/gpu[01-04].txt", f"{env['EXPORTER_URL']}/node.txt").fetch("metrics")
    gpus, hosts = by_node(queried)
    assert (gpus, hosts) == by_node(scraped)
    assert {node: len(cards) for node, cards in gpus.items()} == dict.fromkeys(hosts, 4) and len(hosts) == 3
    assert [(gpu.util_pct, gpu.xid) for gpu in gpus["gpu02"]] == [(0, 0), (0, 0), (0, 0), (0, 48)]
    assert gpus["gpu03"][0].workloads == ("nlp/finetune-llm-x7k2p",)
    assert [failure.source for failure in queried.failures] == ["gpu04:9400"]


def test_the_connection_test(env):
    said = " ".join(finding.text for finding in prometheus(env["URL"]).test_connection())
    assert "version " in said and "12 GPUs on 3 nodes" in said and "gpu04:9400" in said
    assert "no data" in prometheus(env["URL"], selector='job="none"').test_connection()[0].text
    assert "path" in prometheus(env["URL"] + "/wrong").test_connection()[0].text


def test_backfill(env):
    adapter = prometheus(env["URL"], selector='instance!="gpu04:9400"')
    newer, older = adapter.fetch("backfill"), adapter.fetch("backfill")
    assert (newer.more, older.more, older.readings) == (True, False, [])
    assert len(newer.readings) == len({(item.node, item.at) for item in newer.readings}) >= 3 * 358
    assert all(item.at.second == 0 and item.at.timestamp() < adapter.facts["first_polled"] for item in newer.readings)
    assert all(len(item.gpus) == 4 and item.host.load1 == 12.5 for item in newer.readings[: 3 * 358])
    assert len({item.gpus[0].util_pct for item in newer.readings if item.node == "gpu01"}) > 10


def test_cpus_and_disks_are_reduced_by_the_server(env, spare):
    (reading,) = spare(NODE_PAGE, lambda found: found[0].host.cpu_pct is not None)
    host = reading.host
    assert (reading.node, host.cpu_count, host.cpu_pct, host.load1) == ("gpu04", 2, 100, 1.5)  # never idle again
    assert (host.disk_mount, host.disk_total_mib, host.disk_available_mib) == ("/scratch", 1000, 100)
    adapter = prometheus(env["URL"], selector='instance="gpu04:9400"', backfill_hours=1)
    adapter.facts["first_polled"] = int(reading.at.timestamp()) + 62  # so that a whole minute follows the samples
    assert adapter.fetch("backfill").readings[-1].host == host


def test_a_new_pod_replaces_the_old_one(spare):
    page = lines('gpu_id="0",pod="%s",namespace="ml"', "amd_gpu_", gfx_activity="%d")
    spare(page % ("old", 90))
    (reading,) = spare(page % ("new", 10), lambda found: "ml/new" in found[0].gpus[0].workloads)
    assert [(gpu.util_pct, gpu.workloads) for gpu in reading.gpus] == [(10, ("ml/new",))]


def test_sample_pages_give_their_answers_through_prometheus(spare, samples):
    pages = sample_pages(samples)
    names = ["dcgm/a100-mig-3-slices.prom", "amd/early-names-excerpt.prom", "nvidia-gpu-exporter/h100.prom"]
    for name in names:
        expected = pages[name]["gpus"]
        for gpu in expected:
            gpu["mig"].sort(key=lambda item: item["id"])
        uuid = expected[0]["uuid"]
        (reading,) = spare((samples / name).read_text(), lambda found, uuid=uuid: found[0].gpus[0].uuid == uuid)
        found = to_builtins(reading.gpus)
        assert_matches([gpu | {"mig": sorted(gpu["mig"], key=lambda item: item["id"])} for gpu in found], expected)
