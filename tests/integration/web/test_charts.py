"""Charts in Chromium: their axes, and reading them by keyboard and touch."""

import time
from contextlib import closing
from datetime import datetime
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from fleet.metrics import history
from fleet.metrics.frames import machine_frame
from fleet.models import Machine, Node
from tests.jobs.usage.helpers import past
from tests.support.browser import advance, pause_clock, visit
from tests.support.readings import card

LABELS = (
    "axis => [...axis.querySelectorAll('span:not(.unlabelled)')].map(it => it.innerText.replace(/\\s+/g, ' ').trim())"
)
EDGES = "axis => [...axis.children].map(it => it.getBoundingClientRect()).map(it => [it.left, it.right])"


@pytest.fixture
def node_page(provider, measure):
    """GPU 0 was 10% in use until an hour ago, and then not read until it is at 90% now."""
    measure({"gpu01": [card(0)]})
    now = int(time.time())
    frames = {at: machine_frame([card(0, 10.0)], None) for at in range(now - 7 * 3600, now - 3600, 120)}
    history.record({Machine.objects.get().series: frames})
    return f"/nodes/{Node.objects.current().get(name='gpu01').pk}/"


@pytest.fixture
def phone(browser, server, browse):
    """In a zone that is 45 minutes off the hour."""
    screen = {"viewport": {"width": 360, "height": 740}, "has_touch": True}
    with closing(browser.new_page(timezone_id="Asia/Kathmandu", locale="en-GB", **screen)) as page:
        pause_clock(page)
        cookies = browse("viewer").cookies.values()
        page.context.add_cookies([{"name": it.key, "value": it.value, "url": server.url} for it in cookies])
        yield page


def labels(page):
    axis = page.locator(".time-axis").first
    edges = axis.evaluate(EDGES)
    assert all(before[1] < after[0] for before, after in pairwise(edges)) and edges[0][0] > 0 and edges[-1][1] < 360
    return axis.evaluate(LABELS)


def test_the_keyboard_keeps_its_place_through_a_refresh(node_page, page, open_as, measure):
    open_as("viewer", node_page)
    plot, said = page.locator("#chart-gpu-use"), page.locator("#chart-values")
    page.get_by_role("link", name="1y").focus()
    page.keyboard.press("Tab")
    expect(said).to_contain_text("GPU 0 90%")
    page.keyboard.press("ArrowLeft")
    expect(said).to_contain_text("GPU 0 no reading")
    page.keyboard.press("Home")
    page.keyboard.press("PageDown")
    expect(said).to_contain_text("GPU 0 10%")
    moment = page.locator(".readout .muted").inner_text()

    measure({"gpu01": [card(0), card(1)]})
    advance(page)
    expect(page.locator(".readout")).to_contain_text("GPU 1no reading")
    expect(page.locator(".readout .muted")).to_have_text(moment)
    expect(plot).to_be_focused()
    assert page.locator(".time-axis").first.evaluate(LABELS)
    page.keyboard.press("Escape")
    expect(page.locator(".readout")).to_have_count(0)


def test_axes_and_touch_on_a_phone(node_page, phone, server):
    visit(phone, server.url + node_page)
    plot, readout = phone.locator("#chart-gpu-use"), phone.locator(".readout")
    assert {label[2:5] for label in labels(phone)} == {":00"}
    plot.tap(position={"x": 60, "y": 50})
    expect(readout).to_contain_text("GPU 010%")
    box, over = plot.bounding_box(), readout.bounding_box()
    assert over["y"] + over["height"] <= box["y"] or over["y"] >= box["y"] + box["height"]
    touch = phone.context.new_cdp_session(phone)
    for kind, share in (("touchStart", 0.3), ("touchMove", 0.6), ("touchMove", 0.92)):
        point = {"x": box["x"] + share * box["width"], "y": box["y"] + 50}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(readout).to_contain_text("no reading")
    phone.get_by_role("heading", name="History", exact=True).tap()
    expect(readout).to_have_count(0)

    def axis_of(start, hours):
        data = {"start": datetime.fromisoformat(f"{start}+05:45").timestamp(), "step": 36 * hours, "count": 101}
        plot.evaluate("(plot, data) => Object.assign(plot.dataset, data)", data)
        plot.dispatch_event("htmx:after:settle")
        return labels(phone)

    assert axis_of("2024-03-09 20:00", 9) == ["21:00 9 Mar", "00:00 10 Mar", "03:00"]
    assert axis_of("2023-12-20 10:00", 24 * 24) == ["22 Dec 2023", "1 Jan 2024", "8 Jan"]
    assert axis_of("2023-05-20 10:00", 24 * 365) == ["Jul 2023", "Jan 2024"]


def test_usage_columns_have_dates_and_read_out(script, poll, phone, server):
    script.jobs = [past()]
    poll()
    visit(phone, f"{server.url}/usage/?from=2024-03-01&to=2024-03-20")
    assert labels(phone) == ["1 Mar 2024", "8 Mar", "15 Mar"]
    phone.locator(".column-plot").first.focus()
    phone.keyboard.press("PageUp")
    expect(phone.locator("#chart-values")).to_have_text("10 Mar 2024: Used 0.0, Unused 0.0, Idle 0.0, Not measured 2.0")


def test_the_finder_takes_decimals_and_drops_its_answer_for_what_is_no_number(provider, measure, page, open_as):
    measure({"gpu02": [card(index) for index in range(4)]})
    open_as("viewer", "/find/")
    memory = page.get_by_label("GB each")
    memory.fill("79.5")
    advance(page, 0.3)
    expect(page.locator("#places")).to_contain_text("of at least 79.5 GB")
    memory.press_sequentially("e")
    for seconds in (0.3, 3):
        advance(page, seconds)
        expect(page.locator("#live")).to_contain_text("Memory: Enter a number of GB")
        expect(page.locator("#places")).to_have_count(0)
