"""The exporter adapter over real HTTP, and its settings in the web form."""

import gzip

import pytest

from fleet import encryption
from fleet.models import Provider
from fleet.providers.errors import Cause, ProviderError
from tests.fleet.providers.metrics_helpers import exporter, scrape_gpus
from tests.standins.exporter import dcgm_page
from tests.support.loopback import send
from tests.support.ports import free_port

HEADERS = "X-Scope-OrgID: hush-tenant\r\nX-Key: a:b"
TARGETS = "http://gpu[1-2].invalid:9400/metrics\r\nhttp://other.invalid/metrics gpu3"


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
    assert (
        scrape_gpus(site, dcgm_page().rstrip())
        == scrape_gpus(site, dcgm_page() + "# EOF")
        == scrape_gpus(site, dcgm_page())
    )


def test_a_cut_between_lines_is_not_a_vanished_gpu_but_a_shorter_page_is(site):
    adapter = exporter(site.url)
    site.pages["/metrics"] = dcgm_page(cards=4)
    adapter.fetch("metrics")
    site.pages["/metrics"] = "".join(dcgm_page(cards=4).splitlines(keepends=True)[:3])
    with pytest.raises(ProviderError, match="cut short"):
        adapter.fetch("metrics")
    site.pages["/metrics"] = dcgm_page(cards=3)
    assert len(adapter.fetch("metrics").readings[0].gpus) == 3


def test_the_poll_fails_only_if_every_target_does(site):
    dead = f"http://127.0.0.1:{free_port()}/metrics"
    with pytest.raises(ProviderError, match=r"None of the 2 targets.*connection refused") as raised:
        exporter(dead, site.url).fetch("metrics")
    assert raised.value.cause is Cause.UNREACHABLE
    site.pages["/metrics"] = dcgm_page()
    read, found, failed = exporter(dead, site.url).test_connection()
    assert (read.text, failed.level) == ("Read 1 of 2 targets: dcgm-exporter.", "warning")
    assert "2 GPUs on 1 node (gpu01)" in found.text and dead in failed.text


@pytest.fixture
def admin(browse):
    return browse("admin")


def add(admin, kind, **values):
    assert admin.post(f"/providers/add/?kind={kind}", {"name": "gpus", **values}).status_code == 302
    return f"/providers/{Provider.objects.get().pk}/"


def secrets():
    return encryption.decrypt(Provider.objects.get().secrets)


def test_a_token_stays_with_its_targets(admin):
    path = add(admin, "exporter", targets=TARGETS, token="hush")
    assert Provider.objects.get().settings["targets"][1] == {"url": "http://other.invalid/metrics", "node": "gpu3"}
    assert TARGETS.replace("\r", "") in admin.get(path).text
    assert "Enter it again" in admin.post(path, {"targets": f"{TARGETS}\nhttp://new.invalid"}).text
    assert admin.post(path, {"targets": TARGETS.splitlines()[0]}).status_code == 302
    assert secrets() == {"token": "hush"}
    assert admin.post(path, {"targets": "http://new.invalid", "forget_token": "on"}).status_code == 302
    assert secrets() == {}


def test_headers_are_secret(admin):
    path = add(admin, "prometheus", url="http://a.invalid", headers=HEADERS)
    assert secrets() == {"headers": {"X-Scope-OrgID": "hush-tenant", "X-Key": "a:b"}}
    assert Provider.objects.get().settings == {"url": "http://a.invalid"}
    assert "hush" not in admin.get(path).text + admin.post(path, {"url": "wrong", "headers": HEADERS}).text
    assert "Enter it again" in admin.post(path, {"url": "http://b.invalid"}).text
