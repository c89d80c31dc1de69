"""The real Slurm and Prometheus labs as one site, in Chromium."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.browser import sign_in
from tests.support.prometheus_lab import PrometheusLab
from tests.support.tools import wait_for


@pytest.fixture(scope="module")
def prometheus():
    with closing(PrometheusLab()) as server:
        server.up()
        yield server.env


def test_gpus_idleness_and_a_fault_are_found(lab, prometheus, deck, page):
    readings = {"kind": "prometheus", "url": prometheus["URL"], "site": "hpc", "interval": 2}
    deck.apply(hpc=lab.both | {"interval": 2}, readings=readings)
    deck.add_user("op", "operator")
    api = deck.up().api("op")
    sign_in(page, deck, "op")

    expect(page.locator(".stat").first).to_contain_text("of 12")
    page.get_by_role("link", name="Jobs", exact=True).click()
    idle = page.locator("#job-list tbody tr", has_text="ddp-two-nodes")
    expect(idle.locator(".figure")).to_contain_text("%")
    assert [gpu["stale"] for gpu in api.get("gpus").json()["items"]] == [False] * 12

    idle.get_by_role("link").click()
    expect(page.locator("#gpu-use")).to_contain_text("It has not used 2 of its 4 GPUs yet.")
    expect(page.locator("#gpu-use")).to_contain_text("assumed")

    page.get_by_role("link", name="Nodes", exact=True).click()
    expect(page.locator(".cells .gpu")).to_have_count(12)
    page.get_by_label("Colour the grid by").select_option("health")
    expect(page.locator(".cells .gpu.fault")).to_have_count(1)
    page.locator(".tile").filter(has=page.locator(".fault")).click()
    expect(page.locator("h1")).to_contain_text("gpu02")
    fault = page.locator("#health tbody tr")
    expect(fault.locator("td").nth(1)).to_have_text("3")
    expect(fault).to_contain_text("XID 48")

    fault.get_by_role("button", name="Clear").click()
    page.get_by_role("alertdialog").get_by_role("button", name="Clear").click()
    expect(fault).to_contain_text("Cleared by op")

    def shows_a_past_reading():
        page.mouse.move(0, 0)
        page.locator(".plot").nth(2).hover()
        return "GPU 332 °C" in "".join(page.locator(".readout").all_text_contents())

    wait_for(shows_a_past_reading, "backfilled history under the pointer")
