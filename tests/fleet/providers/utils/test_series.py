"""Which readings a page's series give."""

from contextlib import closing
from datetime import UTC, datetime

import pytest
from msgspec import to_builtins

from fleet.providers.exporter.client import Target
from fleet.providers.exporter.metrics import Layouts
from tests.fleet.providers.metrics_helpers import assert_matches, exporter, sample_pages, scrape, scrape_gpus
from tests.standins.exporter import NODE_PAGE, Pages, dcgm_page, lines

AMD, DCGM, SMI = ('gpu_id="0"', "gpu_"), ('gpu="0"', "DCGM_FI_"), ('uuid="a"', "nvidia_smi_")


@pytest.fixture
def site():
    with closing(Pages()) as server:
        yield server


def test_every_sample_page_gives_its_answers(site, samples):
    for name, answers in sample_pages(samples).items():
        (reading,) = scrape(site, (samples / name).read_bytes())
        if answers.pop("kind") == "node_metrics":
            assert_matches(to_builtins(reading.host), answers)
            assert (reading.node, reading.gpus, reading.host.disk_mount) == ("ubuntu-2gb-lon1-01", None, "/")
        else:
            assert_matches(to_builtins(reading.gpus), answers["gpus"])
    assert all(headers["Accept-Encoding"] == "gzip" for _, headers in site.requests)


def test_oddity_6_no_value_markers_are_unknown(site):
    card = 'gpu="0",UUID="GPU-a"'
    whole, decimal = 9223372036854775794, 140737488355328
    page = lines(card, MEMORY_TEMP=whole) + lines(card, "DCGM_FI_PROF_", SM_ACTIVE=decimal)
    (bare,) = scrape_gpus(site, page)
    page += lines(card, GPU_UTIL=whole, GPU_TEMP=0, FB_USED=whole, FB_FREE="NaN", POWER_USAGE=decimal)
    page += lines(card, XID_ERRORS=0x7FFFFFF2, ROW_REMAP_FAILURE=whole, CLOCKS_EVENT_REASONS=whole)
    assert scrape_gpus(site, page) == (bare,)
    assert {key for key, value in to_builtins(bare).items() if value not in (None, ())} == {"index", "uuid"}


@pytest.mark.parametrize("false_zero", ["", lines('UUID="GPU-a"', GPU_UTIL=0)])
def test_oddity_7_mig_load_shows_in_the_slices(site, false_zero):
    template = 'DCGM_FI_PROF_GR_ENGINE_ACTIVE{UUID="GPU-a",GPU_I_ID="%d",GPU_I_PROFILE="3g.40gb"} %s\n'
    (card,) = scrape_gpus(site, template % (1, 0.9) + template % (2, 0) + false_zero)
    assert (card.util_pct, [(item.id, item.util_pct) for item in card.mig]) == (None, [(1, 90), (2, 0)])


@pytest.mark.parametrize(
    ("labels", "workloads"),
    [
        (
            'pod="dcgm-exporter-x1",namespace="gpu-operator",exported_pod="train-0",exported_namespace="ml"',
            ["ml/train-0"],
        ),
        ('pod="dcgm-exporter-x1",namespace="gpu-operator"', []),
        ('pod_name="train-0",pod_namespace="ml"', ["ml/train-0"]),
        ('pod="",namespace="",hpc_job="41"', ["41"]),
    ],
)
def test_oddity_9_the_workload_is_never_the_exporters_own_pod(site, labels, workloads):
    assert list(scrape_gpus(site, lines(f'gpu="0",{labels}', GPU_UTIL=5))[0].workloads) == workloads


def test_a_shared_card_counts_once(site):
    (card,) = scrape_gpus(
        site, "".join(lines(f'gpu="0",UUID="GPU-a",hpc_job="{job}"', POWER_USAGE=200) for job in (1, 2))
    )
    assert (card.power_w, card.workloads) == (200, ("1", "2"))


@pytest.mark.parametrize(
    "page",
    [
        lines('gpu="0"', GPU_UTIL=10) + lines('gpu="1"', GPU_UTIL=20),
        lines('gpu="0",UUID="same"', GPU_UTIL=10) + lines('gpu="1",UUID="same"', GPU_UTIL=20),
        lines('GPU_UUID="same",SERIAL_NUMBER="1"', "gpu_", usage=10)
        + lines('GPU_UUID="same",SERIAL_NUMBER="2"', "gpu_", usage=20),
        "".join(lines(f'uuid="same",index="{index}"', "nvidia_smi_", gpu_info=1) for index in (0, 1))
        + "".join(lines('uuid="same"', "nvidia_smi_", utilization_gpu_ratio=ratio) for ratio in (0.1, 0.2)),
    ],
)
def test_an_absent_or_repeated_uuid_merges_no_cards(site, page):
    assert [gpu.util_pct for gpu in scrape_gpus(site, page)] == [10, 20]


@pytest.mark.parametrize(
    "page",
    [
        lines('gpu="0",uuid="a"', "dcgm_", gpu_utilization=50, fb_used=1, fb_free=3, gpu_temp=60, power_usage=99),
        lines('gpu="0"', GPU_UTIL_RATIO=0.5, FB_USED_BYTES=2**20, FB_CAPACITY_BYTES=2**22)
        + lines('gpu="0"', GPU_TEMP_CELSIUS=60, BOARD_POWER_WATTS=99),
        lines('gpu_id="0"', "amd_gpu_", gfx_activity=50, used_vram=1, total_vram=4, edge_temperature=60)
        + lines('gpu_id="0"', "amd_gpu_", average_package_power=99),
    ],
)
def test_old_new_and_prefixed_names(site, page):
    (gpu,) = scrape_gpus(site, page)
    assert (gpu.util_pct, gpu.mem_used_mib, gpu.mem_total_mib, gpu.temp_c, gpu.power_w) == (50, 1, 4, 60, 99)


@pytest.mark.parametrize("reasons", ["CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS"])
def test_dcgm_health(site, reasons):
    page = lines('gpu="0"', ECC_SBE_VOL_TOTAL=5, ECC_DBE_VOL_TOTAL=1, **{reasons: 0x48})
    page += lines('gpu="0"', CORRECTABLE_REMAPPED_ROWS=2, UNCORRECTABLE_REMAPPED_ROWS=1, ROW_REMAP_PENDING=1)
    page += lines('gpu="0"', ROW_REMAP_FAILURE=0, RETIRED_SBE=4, RETIRED_DBE=7, RETIRED_PENDING=0)
    page += lines('gpu="0",err_code="48"', XID_ERRORS=48) + lines('nvswitch="0"', NVSWITCH_TEMPERATURE_CURRENT=40)
    page += 'DCGM_EXP_XID_ERRORS_COUNT{gpu="0",xid="48"} 2\nDCGM_EXP_XID_ERRORS_COUNT{gpu="1"} 0\n'
    sick, quiet = scrape_gpus(site, page)
    assert (sick.throttle, sick.xid, sick.xid_counts, sick.ecc_corrected, sick.ecc_uncorrected) == (
        0x48,
        48,
        {48: 2},
        5,
        1,
    )
    assert (sick.remapped_rows, sick.remap_pending, sick.remap_failed) == (3, True, False)
    assert (sick.retired_pages, sick.retirement_pending, quiet.xid_counts, quiet.xid) == (11, False, {}, None)


def test_nvidia_gpu_exporter_health(site):
    page = lines(
        'uuid="a"', "nvidia_smi_clocks_throttle_reasons_", sw_power_cap=1, hw_slowdown=0, sw_thermal_slowdown=1
    )
    page += lines('uuid="a"', "nvidia_smi_", ecc_errors_uncorrected_volatile_total=2, remapped_rows_failure=1, index=3)
    (gpu,) = scrape_gpus(site, page)
    assert (gpu.index, gpu.throttle, gpu.ecc_uncorrected, gpu.remap_failed, gpu.in_use) == (3, 0x24, 2, True, None)


def test_amd_partitions_are_not_more_cards(site):
    page = ""
    for number in range(4):
        card, part = divmod(number, 2)
        labels = f'gpu_id="{number}",gpu_partition_id="{part}",gpu_uuid="u{number}",serial_number="s{card}"'
        page += lines(labels, "gpu_", used_vram=100, package_power=0 if part else 500, gfx_activity=0 if part else 80)
    found = [(gpu.uuid, len(gpu.mig), gpu.util_pct, gpu.mem_used_mib, gpu.power_w) for gpu in scrape_gpus(site, page)]
    assert found == [("u0", 2, 80, 200, 500), ("u2", 2, 80, 200, 500)]


def test_host_readings(site):
    host = scrape(site, NODE_PAGE)[0].host
    assert (host.cpu_count, host.cpu_idle_seconds, host.load1, host.mem_total_mib) == (2, 150, 1.5, None)
    assert (host.disk_mount, host.disk_total_mib, host.disk_available_mib) == ("/scratch", 1000, 100)


@pytest.mark.parametrize(
    ("page", "nodes"),
    [
        (dcgm_page("GPU01.example.org"), ["GPU01.example.org"]),
        (dcgm_page("localhost"), ["127.0.0.1"]),
        (lines('gpu="0"', GPU_UTIL=1) + NODE_PAGE, ["box7"]),
        ('node_load1{instance="a:9100"} 1\nnode_load1{instance="[::1]:9100"} 2\n', ["a", "::1"]),
    ],
)
def test_node_names(site, page, nodes):
    assert [reading.node for reading in scrape(site, page)] == nodes
    assert [item.node for item in exporter({"url": site.url, "node": "given"}).fetch("metrics").readings] == ["given"]


@pytest.mark.parametrize(
    ("source", "values", "field", "expected"),
    [
        (AMD, {"package_power": 0, "average_package_power": 41}, "power_w", 41),
        (AMD, {"package_power": 0, "average_package_power": 0, "power_usage": 38}, "power_w", 38),
        (AMD, {"package_power": 0, "average_package_power": 0}, "power_w", None),
        (AMD, {"junction_temperature": 0, "edge_temperature": 35}, "temp_c", 35),
        (AMD, {"gfx_activity": 80, "usage": 0}, "util_pct", 80),
        (AMD, {"total_vram": 65_520, "total_memory": 0}, "mem_total_mib", 65_520),
        (AMD, {"total_vram": 0, "used_vram": 0}, "mem_used_mib", None),
        (AMD, {"total_vram": 65_520, "used_vram": 0}, "mem_used_mib", 0),
        (DCGM, {"DEV_GPU_UTIL": 0, "PROF_GR_ENGINE_ACTIVE": 0.5}, "util_pct", 50),
        (DCGM, {"DEV_GPU_UTIL": 0, "PROF_GR_ENGINE_ACTIVE": 0}, "util_pct", 0),
        (DCGM, {"DEV_GPU_UTIL": 0, "DEV_GPU_TEMP": 30}, "util_pct", 0),
        (DCGM, {"DEV_POWER_USAGE": 250, "DEV_BOARD_POWER_WATTS": 0}, "power_w", 250),
        (SMI, {"power_draw_watts": 0, "power_draw_instant_watts": 70}, "power_w", 70),
        (SMI, {"clocks_event_reasons_active": 0, "clocks_event_reasons_hw_slowdown": 1}, "throttle", 8),
    ],
)
def test_a_0_from_a_sensor_that_the_card_lacks_gives_way_to_another(source, values, field, expected):
    page, reader = lines(*source, **values).encode(), Layouts()
    for _ in ("parsed", "by its layout"):
        [reading] = reader.read(page, Target("http://gpu01/metrics"), datetime.now(UTC)).readings
        assert getattr(reading.gpus[0], field) == expected
