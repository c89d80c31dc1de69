"""The calendar in a browser: its axis, its groups and its selection."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from dashboard.pagination import MAX_SELECTION
from tests.support.browser import advance
from tests.support.fake_slurm import job, node


def test_open_racks_and_the_selection_outlast_refreshes_and_lead_to_the_plan(slurm, add_provider, poll, page, open_as):
    slurm.nodes += [node(f"n{number}") for number in range(90)]
    add_provider(slurm.settings(racks={"A1": "gpu[01-02]", "B1": "n[0-89]"}))
    poll()
    open_as("operator", "/calendar/")
    expect(page.locator("#axis .now")).to_be_visible()
    expect(page.locator("#zone")).to_contain_text("Times in ")

    def press(name):
        page.get_by_role("button", name=name, exact=True).press("Enter")
        advance(page)

    page.get_by_label("Select the 2 nodes of A1").check()
    press("A1")
    expect(page.get_by_label("Select gpu02")).to_be_checked()
    expect(page.get_by_role("button", name="A1", exact=True)).to_be_focused()
    page.get_by_label("Select gpu02").uncheck()
    slurm.jobs.append(job(2, node="gpu02"))
    poll()
    advance(page)
    expect(page.locator("#calendar")).to_contain_text("train-2")
    assert page.get_by_label("Select the 2 nodes of A1").evaluate("box => box.indeterminate")

    press("Later")
    expect(page.locator("#axis .now")).to_have_count(0)
    assert "since=" in page.url and "open=" in page.url
    press("Now")
    expect(page.locator("#axis .now")).to_be_visible()
    press("A1")
    expect(page.get_by_label("Select gpu01")).to_have_count(0)
    expect(page.locator("#selection-status")).to_have_text("1 selected")

    page.get_by_label("Select the 90 nodes of B1").check()
    page.locator("#selection").get_by_role("button", name="Plan maintenance").click()
    expect(page.locator("[name=nodes]")).to_have_value("gpu01,n[0-9],n[10-89]")


def test_a_refresh_keeps_the_place_and_a_huge_selection_can_only_be_planned(slurm, add_provider, poll, page, open_as):
    slurm.nodes += [node(f"n{number}") for number in range(MAX_SELECTION)]
    add_provider(slurm.settings())
    poll()
    open_as("operator", "/calendar/")
    page.locator(".pick-group").check()
    expect(page.locator("#selection").get_by_role("button", name="Drain")).to_be_disabled()
    expect(page.locator("#selection-status")).to_contain_text(f"Drain and Resume take {MAX_SELECTION} at a time.")
    for name in ("n40", "n41"):
        page.get_by_label(f"Select {name}", exact=True).uncheck()
    expect(page.locator("#selection").get_by_role("button", name="Drain")).to_be_enabled()

    box = page.get_by_label("Select n41", exact=True)
    before = box.bounding_box()
    slurm.jobs.append(job(2, node="gpu02"))
    poll()
    advance(page)
    expect(page.locator("#calendar")).to_contain_text("train-2")
    assert box.bounding_box() == before and page.evaluate("scrollY") > 1000
    expect(box).to_be_focused()

    page.get_by_role("button", name="on the next page").click()
    advance(page)
    expect(page.get_by_label("Select n77", exact=True)).to_be_checked()
    expect(page.get_by_label("Select n77", exact=True)).to_be_in_viewport()
    page.get_by_role("button", name="Close all").click()
    advance(page)
    expect(page.locator(".pick")).to_have_count(0)
    expect(page.locator("#selection-status")).to_have_text(f"{MAX_SELECTION} selected")


def next_change(zone, hours):
    """When the zone's clocks are next put forward by so many hours."""
    start, hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) + timedelta(hours=9), timedelta(hours=1)
    moments = (start + passed * hour for passed in range(24 * 380))
    return next(
        at
        for at in moments
        if at.astimezone(zone).utcoffset() - (at - hour).astimezone(zone).utcoffset() == hours * hour
    )


@pytest.mark.parametrize(("zone", "change"), [("Europe/Berlin", 1), ("Europe/Berlin", -1), ("America/Santiago", 1)])
def test_the_axis_follows_the_viewers_clock_when_it_changes(provider, page, open_as, monkeypatch, zone, change):
    monkeypatch.setattr("jobs.queue.calendar.FURTHEST", timedelta(days=400))
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTimezoneOverride", {"timezoneId": zone})
    session.send("Emulation.setLocaleOverride", {"locale": "en-GB"})
    page.set_viewport_size({"width": 1700, "height": 700})
    since = next_change(ZoneInfo(zone), change) - timedelta(hours=8)
    open_as("viewer", f"/calendar/?span=day&since={since:%Y-%m-%dT%H:%MZ}")
    expect(page.locator("#zone")).to_have_text(f"Times in {zone}")
    marks = page.locator("#axis span").evaluate_all("all => all.map(it => [parseFloat(it.style.left), it.textContent])")
    moments = [(since + timedelta(hours=round(left * 24 / 100))).astimezone(ZoneInfo(zone)) for left, _ in marks]
    days = [
        f"{at:%a} {at.day}" if at.day != before.day else None
        for before, at in zip([since.astimezone(ZoneInfo(zone)), *moments], moments, strict=False)
    ]
    assert [words for _, words in marks] == [day or f"{at:%H:%M}" for day, at in zip(days, moments, strict=True)]
    assert any(days) and all(day or at.hour % 2 == 0 for day, at in zip(days, moments, strict=True))
