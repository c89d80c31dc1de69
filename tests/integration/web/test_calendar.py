"""The calendar in a browser: its axis, its groups and its selection."""

from playwright.sync_api import expect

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
    expect(page.locator("[name=nodes]")).to_have_value("gpu01,n[0-89]")
