"""In Chromium, against `gpudeck up`."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import sign_in
from tests.support.campus import populate
from tests.support.deck import PASSWORD
from tests.support.fake_slurm import TOKEN, boxed, job


def confirm(page, verb):
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name=verb, exact=True).dblclick()
    expect(dialog.get_by_text("Confirmed")).to_be_visible()
    dialog.get_by_role("button", name="Close").click()


def test_a_job_on_real_slurm_appears_and_is_extended_rerun_and_stopped(lab, deck, page):
    deck.apply(hpc=lab.both | {"interval": 1})
    deck.add_user("op", "operator")
    sign_in(page, deck.up(), "op", "/jobs/")
    expect(page.get_by_role("link", name="train-resnet")).to_be_visible()
    page.evaluate("window.neverReloaded = true")

    job_id = lab.submit("-J", "fresh-from-sbatch", "--gres=gpu:t4:1", "-t", "60")
    row = page.get_by_role("row").filter(has_text="fresh-from-sbatch")
    expect(row).to_contain_text("Running")

    row.get_by_role("button", name="Extend").click()
    page.get_by_label("Add", exact=True).fill("2")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"New end: .* \(3 h in all\)"))
    confirm(page, "Extend")
    assert lab.show(job_id)["TimeLimit"] == "03:00:00"

    row.get_by_role("button", name="Rerun").click()
    expect(page.get_by_role("dialog")).to_contain_text("The current run is killed")
    confirm(page, "Rerun")
    assert lab.show(job_id)["Restarts"] == "1"
    expect(row).to_contain_text("Queued")
    lab.start_now(job_id)
    expect(row).to_contain_text("Running")

    row.get_by_role("button", name="Stop").click()
    confirm(page, "Stop")
    assert lab.show(job_id)["JobState"] == "CANCELLED"
    expect(row).to_have_count(0)
    assert page.evaluate("window.neverReloaded")

    page.get_by_role("link", name="Audit log", exact=True).click()
    expect(page.locator("tbody .badge")).to_have_text(["Confirmed"] * 3)


def test_a_newcomer_gets_from_the_link_to_a_live_cluster(empty_deck, slurm, page):
    deck = empty_deck
    page.goto(re.search(r"http\S+/setup/\S+", deck.up().output)[0])
    page.get_by_label("Username").fill("root")
    for field in page.locator("[type=password]").all():
        field.fill(PASSWORD)
    page.get_by_role("button", name="Create admin").click()
    page.get_by_role("link", name="Add provider").click()
    for label, value in {"Name": "hpc", "slurmrestd address": slurm.url, "Slurm user": "me", "Token": "bad"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_role("button", name="Test connection").click()
    expect(page.locator("#findings")).to_contain_text("refused the token")
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.get_by_role("button", name="Test connection").click()
    expect(page.locator("#findings")).to_contain_text("Connected to Slurm")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("h2")).to_contain_text("Current")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".stat b").first).to_have_text("6")
    page.get_by_role("link", name="Providers").click()
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("alert").filter(has_text="Polling is paused")).to_be_visible()


@pytest.mark.embedded  # it is about the browser
def test_a_refresh_keeps_focus_text_scroll_ticks_and_the_dialog(deck, slurm, page):
    populate(slurm)
    deck.apply(hpc=slurm.settings(interval=1))
    deck.add_user("op", "operator")
    sign_in(page, deck.up(), "op", "/jobs/")
    expect(page.locator(".pick")).to_have_count(50)

    def new_job_shows(number):
        slurm.jobs.append(job(number, name=f"newest-{number}", submit_time=boxed(int(time.time()))))
        expect(page.get_by_role("link", name=f"newest-{number}")).to_be_attached()

    search = page.locator("main").get_by_role("searchbox")
    search.press_sequentially("10")
    expect(page).to_have_url(f"{deck.url}/jobs/?q=10&state=active")
    new_job_shows(1)
    expect(search).to_be_focused()
    expect(search).to_have_value("10")

    ticked = page.locator(f"#{page.locator('.pick').nth(30).get_attribute('id')}")
    ticked.check()
    top = ticked.bounding_box()["y"]
    new_job_shows(2)
    expect(ticked).to_be_focused()
    expect(page.locator(".pick:checked")).to_have_id(ticked.get_attribute("id"))
    assert page.evaluate("scrollY") > 500 and abs(ticked.bounding_box()["y"] - top) < 60

    page.locator(".pick").nth(5).check()
    page.locator("#selection").get_by_role("button", name="Stop", exact=True).click()
    page.get_by_label("Reason").fill("half typed")
    new_job_shows(3)
    expect(page.get_by_role("heading", name="Stop 2 jobs?")).to_be_visible()
    expect(page.get_by_label("Reason")).to_have_value("half typed")
    page.get_by_role("dialog").get_by_role("button", name="Stop").click()
    expect(page.get_by_role("dialog").get_by_text("Confirmed")).to_have_count(2)
    assert len(slurm.writes) == 2


@pytest.mark.embedded  # it is about the browser
def test_trouble_is_said_loudly_over_the_last_picture(deck, slurm, page):
    deck.apply(hpc=slurm.settings(interval=1))
    deck.add_user("val", "viewer")
    sign_in(page, deck.up(), "val", "/jobs/")
    picture = page.get_by_role("link", name="train-1")
    expect(picture).to_be_visible()

    slurm.overrides["GET slurm/jobs"] = (502, b"")
    expect(page.get_by_text("hpc is stale")).to_be_visible()
    expect(picture).to_be_visible()
    slurm.overrides.clear()

    deck.stop()
    expect(page.get_by_text("Connection lost")).to_be_visible()
    expect(picture).to_be_visible()
    deck.up()
    expect(page.get_by_text("Connection lost")).to_be_hidden()
    expect(page.get_by_text("hpc is stale")).to_be_hidden()

    page.context.clear_cookies()
    expect(page).to_have_url(f"{deck.url}/accounts/login/?next=/jobs/")
    expect(page.locator("#live")).to_have_count(0)
