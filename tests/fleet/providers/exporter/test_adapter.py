"""The exporter adapter, over real HTTP."""

import gzip
import json
import ssl
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import to_builtins

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.exporter import scraping
from fleet.providers.exporter.adapter import ExporterAdapter
from fleet.providers.exporter.targets import Target, expand_targets
from fleet.providers.settings import SettingsError, clean_settings
from fleet.providers.utils.deadline import Deadline
from tests.support.loopback import LoopbackServer, send
from tests.support.ports import free_port
from tests.support.tools import program

NODE_PAGE = """\
node_cpu_seconds_total{cpu="0",mode="idle"} 100
node_cpu_seconds_total{cpu="0",mode="user"} 7
node_cpu_seconds_total{cpu="1",mode="idle"} 50
node_filesystem_avail_bytes{fstype="ext4",mountpoint="/"} 5.24288e+08
node_filesystem_avail_bytes{fstype="xfs",mountpoint="/scratch"} 1.048576e+08
node_filesystem_avail_bytes{fstype="squashfs",mountpoint="/opt/image"} 0
node_filesystem_size_bytes{fstype="ext4",mountpoint="/"} 1.048576e+09
node_filesystem_size_bytes{fstype="xfs",mountpoint="/scratch"} 1.048576e+09
node_filesystem_size_bytes{fstype="squashfs",mountpoint="/opt/image"} 4096
node_load1 1.5
node_uname_info{nodename="box7"} 1
"""


def lines(labels, prefix="DCGM_FI_DEV_", **values):
    return "".join(f"{prefix}{name}{{{labels}}} {value}\n" for name, value in values.items())


def dcgm_page(host="gpu01", cards=2):
    values = {"SM_CLOCK": 1410, "GPU_UTIL": 97, "FB_FREE": 1000, "FB_USED": 3000, "VGPU_LICENSE_STATUS": 0}
    return "".join(
        lines(f'gpu="{index}",UUID="GPU-{index}",Hostname="{host}"', **{name: value})
        for name, value in values.items()
        for index in range(cards)
    )


def checked(adapter_class, values):
    cleaned = clean_settings(adapter_class.all_settings(), values, Path())
    if problems := adapter_class.settings_problems(cleaned):
        raise SettingsError(problems)
    return adapter_class.with_defaults(cleaned)


def exporter(*targets, seconds=60, **values):
    return ExporterAdapter(checked(ExporterAdapter, {"targets": list(targets), **values}), {}, Deadline(seconds))


def assert_matches(found, expected):
    """Only what `expected` names, and decimals to 0.01."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_matches(found[key], value)
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_matches(one, other)
    else:
        assert found == (pytest.approx(expected, abs=0.01) if isinstance(expected, int | float) else expected)


def sample_pages(samples):
    expected = json.loads((samples / "expected.json").read_text())
    pages = {name: answers for name, answers in expected.items() if name.endswith(".prom")}
    assert len(pages) >= 13
    return pages


class Pages(LoopbackServer):
    """Serves `pages` by path: text, or a function of the handler."""

    def __init__(self, tls=None):
        self.pages, self.requests = {}, []
        super().__init__(self.respond, tls)
        self.server.socket.listen(512)

    def respond(self, handler):
        self.requests.append((handler.path, handler.headers))
        page = self.pages.get(handler.path)
        if callable(page):
            page(handler)
        elif page is None:
            send(handler, 404, b"")
        else:
            data = page if isinstance(page, bytes) else page.encode()
            send(handler, 200, gzip.compress(data), {"Content-Encoding": "gzip"})

    def read(self, page):
        self.pages["/metrics"] = page
        return exporter(self.url).fetch("metrics").readings

    def gpus(self, page):
        (reading,) = self.read(page)
        return reading.gpus


@pytest.fixture
def site():
    with closing(Pages()) as server:
        yield server


def test_every_sample_page_gives_its_answers(site, samples):
    for name, answers in sample_pages(samples).items():
        (reading,) = site.read((samples / name).read_bytes())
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
    (bare,) = site.gpus(page)
    page += lines(card, GPU_UTIL=whole, GPU_TEMP=0, FB_USED=whole, FB_FREE="NaN", POWER_USAGE=decimal)
    page += lines(card, XID_ERRORS=0x7FFFFFF2, ROW_REMAP_FAILURE=whole, CLOCKS_EVENT_REASONS=whole)
    assert site.gpus(page) == (bare,)
    assert {key for key, value in to_builtins(bare).items() if value not in (None, ())} == {"index", "uuid"}


@pytest.mark.parametrize("false_zero", ["", lines('UUID="GPU-a"', GPU_UTIL=0)])
def test_oddity_7_mig_load_shows_in_the_slices(site, false_zero):
    template = 'DCGM_FI_PROF_GR_ENGINE_ACTIVE{UUID="GPU-a",GPU_I_ID="%d",GPU_I_PROFILE="3g.40gb"} %s\n'
    (card,) = site.gpus(template % (1, 0.9) + template % (2, 0) + false_zero)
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
    assert list(site.gpus(lines(f'gpu="0",{labels}', GPU_UTIL=5))[0].workloads) == workloads


def test_a_shared_card_counts_once(site):
    (card,) = site.gpus("".join(lines(f'gpu="0",UUID="GPU-a",hpc_job="{job}"', POWER_USAGE=200) for job in (1, 2)))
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
    assert [gpu.util_pct for gpu in site.gpus(page)] == [10, 20]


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
    (gpu,) = site.gpus(page)
    assert (gpu.util_pct, gpu.mem_used_mib, gpu.mem_total_mib, gpu.temp_c, gpu.power_w) == (50, 1, 4, 60, 99)


@pytest.mark.parametrize("reasons", ["CLOCK_THROTTLE_REASONS", "CLOCKS_EVENT_REASONS"])
def test_dcgm_health(site, reasons):
    page = lines('gpu="0"', ECC_SBE_VOL_TOTAL=5, ECC_DBE_VOL_TOTAL=1, **{reasons: 0x48})
    page += lines('gpu="0"', CORRECTABLE_REMAPPED_ROWS=2, UNCORRECTABLE_REMAPPED_ROWS=1, ROW_REMAP_PENDING=1)
    page += lines('gpu="0"', ROW_REMAP_FAILURE=0, RETIRED_SBE=4, RETIRED_DBE=7, RETIRED_PENDING=0)
    page += lines('gpu="0",err_code="48"', XID_ERRORS=48) + lines('nvswitch="0"', NVSWITCH_TEMPERATURE_CURRENT=40)
    page += 'DCGM_EXP_XID_ERRORS_COUNT{gpu="0",xid="48"} 2\nDCGM_EXP_XID_ERRORS_COUNT{gpu="1"} 0\n'
    sick, quiet = site.gpus(page)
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
    (gpu,) = site.gpus(page)
    assert (gpu.index, gpu.throttle, gpu.ecc_uncorrected, gpu.remap_failed, gpu.in_use) == (3, 0x24, 2, True, None)


def test_amd_partitions_are_not_more_cards(site):
    page = ""
    for number in range(4):
        card, part = divmod(number, 2)
        labels = f'gpu_id="{number}",gpu_partition_id="{part}",gpu_uuid="u{number}",serial_number="s{card}"'
        page += lines(labels, "gpu_", used_vram=100, package_power=0 if part else 500, gfx_activity=0 if part else 80)
    found = [(gpu.uuid, len(gpu.mig), gpu.util_pct, gpu.mem_used_mib, gpu.power_w) for gpu in site.gpus(page)]
    assert found == [("u0", 2, 80, 200, 500), ("u2", 2, 80, 200, 500)]


def test_host_readings(site):
    host = site.read(NODE_PAGE)[0].host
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
    assert [reading.node for reading in site.read(page)] == nodes
    assert [item.node for item in exporter({"url": site.url, "node": "given"}).fetch("metrics").readings] == ["given"]


def test_targets_expand():
    entries = ["http://g[08-10]:9400", "http://[fe80::1]:[1-2]/m/", {"url": "http://h[1,3]/m", "node": "n[5-6]"}]
    assert expand_targets(entries) == [
        *(Target(f"http://g{number}:9400/metrics") for number in ("08", "09", "10")),
        *(Target(f"http://[fe80::1]:{port}/m/") for port in (1, 2)),
        Target("http://h1/m", "n5"),
        Target("http://h3/m", "n6"),
    ]
    typed = "http://g[08-10]:9400\r\n\r\n http://[fe80::1]:[1-2]/m/\nhttp://h[1,3]/m  n[5-6]"
    assert checked(ExporterAdapter, {"targets": typed})["targets"] == entries


@pytest.mark.parametrize(
    ("targets", "said"),
    [
        ([], "list of 1 to"),
        (["gpu01:9400"], "must start with http"),
        (["http://g[1-3/metrics"], "unbalanced"),
        (["http://g[3-1]/metrics"], "rising range"),
        (["http://g[1-999]-[1-999]/metrics"], "more than 5,000"),
        (["http://me:secret@g/metrics"], "must not hold"),
        (["http://a..b/metrics"], "not a valid address"),
        ([{"url": "http://g[1-2]", "node": "one"}], "one name for each"),
        ([{"url": "http://g", "nod": "one"}], "Did you mean 'node'"),
        ([{"node": "one"}], "needs a url"),
        ([7], "as text"),
    ],
)
def test_bad_targets_are_refused(targets, said):
    with pytest.raises(SettingsError, match=said):
        checked(ExporterAdapter, {"targets": targets})


PACKED = {"Content-Encoding": "gzip"}
BAD_PAGES = {
    "html": ("<!doctype html><title>Exporter</title>", "HTML"),
    "binary": (bytes(range(256)), "not a metrics page"),
    "prose": ("Service temporarily unavailable\n", "not a metrics page"),
    "json": ('{"status": "ok"}\n', "not a metrics page"),
    "empty": ("", "empty"),
    "foreign": ("go_goroutines 7\n", "no GPU or host metrics"),
    "no driver": ("nvidia_smi_command_exit_code 9\n", "lists no GPU"),
    "cut in a label": (dcgm_page()[:-30], "cut short"),
    "cut in a value": (dcgm_page().partition("} 97")[0] + "} 9", "cut short"),
    "cut after a heading": (dcgm_page() + "# TYPE DCGM_FI_DEV_XID_ERRORS gauge\n", "cut short"),
    "cut in transit": (lambda h: send(h, 200, dcgm_page().encode(), {"Content-Length": 9999}), "broke off"),
    "cut gzip": (lambda h: send(h, 200, gzip.compress(dcgm_page().encode())[:-9], PACKED), "cut short"),
    "huge": (lambda h: send(h, 200, gzip.compress(b"#\n" * 5 * 2**20), PACKED), "8 MiB limit"),
    "redirect": (lambda h: send(h, 302, b"", {"Location": "/good"}), "redirect"),
    "locked": (lambda h: send(h, 401, b""), "credentials"),
    "broken": (lambda h: send(h, 500, dcgm_page().encode()), "HTTP 500"),
    "missing": (None, "HTTP 404"),
}


@pytest.mark.parametrize(("page", "said"), BAD_PAGES.values(), ids=BAD_PAGES)
def test_a_bad_page_fails_its_own_target(site, page, said):
    site.pages = {"/bad": page, "/good": dcgm_page()}
    report = exporter(f"{site.url}/bad", f"{site.url}/good").fetch("metrics")
    assert [reading.source for reading in report.readings] == [f"{site.url}/good"]
    (failure,) = report.failures
    assert failure.source == f"{site.url}/bad" and said in failure.message


def test_a_missing_last_line_break_is_forgiven_where_nothing_can_be_lost(site):
    assert site.gpus(dcgm_page().rstrip()) == site.gpus(dcgm_page() + "# EOF") == site.gpus(dcgm_page())


def test_a_cut_between_lines_is_not_a_vanished_gpu_but_a_shorter_page_is(site):
    adapter = exporter(site.url)
    site.pages["/metrics"] = dcgm_page(cards=4)
    adapter.fetch("metrics")
    site.pages["/metrics"] = "".join(dcgm_page(cards=4).splitlines(keepends=True)[:3])
    with pytest.raises(ProviderError, match="cut short"):
        adapter.fetch("metrics")
    site.pages["/metrics"] = dcgm_page(cards=3)
    assert len(adapter.fetch("metrics").readings[0].gpus) == 3


def test_hanging_targets_do_not_starve_the_rest(site, monkeypatch):
    monkeypatch.setattr(scraping, "WORKERS", 4)
    site.pages = {f"/hang{number}": lambda handler: site.closing.wait() for number in range(8)} | {"/good": dcgm_page()}
    report = exporter(f"{site.url}/hang[0-7]", f"{site.url}/good", seconds=6).fetch("metrics")
    assert len(report.readings) == 1
    assert ["did not finish" in failure.message for failure in report.failures] == [True] * 8


def test_targets_are_scraped_at_once(site):
    everyone = threading.Barrier(40, timeout=30)

    def page(handler):
        everyone.wait()
        send(handler, 200, dcgm_page(handler.path[1:]).encode())

    site.pages = {f"/gpu{number}": page for number in range(40)}
    assert len(exporter(f"{site.url}/gpu[0-39]", timeout=40).fetch("metrics").readings) == 40


def test_the_poll_fails_only_if_every_target_does(site):
    dead = f"http://127.0.0.1:{free_port()}/metrics"
    with pytest.raises(ProviderError, match=r"None of the 2 targets.*connection refused") as raised:
        exporter(dead, site.url).fetch("metrics")
    assert raised.value.cause is Cause.UNREACHABLE
    site.pages["/metrics"] = dcgm_page()
    read, found, failed = exporter(dead, site.url).test_connection()
    assert (read.text, failed.level) == ("Read 1 of 2 targets: dcgm-exporter.", "warning")
    assert "2 GPUs on 1 node (gpu01)" in found.text and dead in failed.text


def test_tls_and_credentials(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=lab", "-keyout", key, "-out", certificate]
    subprocess.run([program("openssl"), *request, "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with closing(Pages(tls)) as site:
        site.pages["/metrics"] = dcgm_page()
        assert "not trusted" in exporter(site.url).test_connection()[0].text
        assert exporter(site.url, ca_file=str(certificate), token="abc").fetch("metrics").readings
    assert [headers["Authorization"] for _, headers in site.requests] == ["Bearer abc"]
