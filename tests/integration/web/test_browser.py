"""From the first sign-in to actions on a real Slurm, in Chromium against `gpudeck up`."""

import re

from playwright.sync_api import expect

from tests.support.browser import choose, sign_in
from tests.support.deck import PASSWORD
from tests.support.fake_slurm import TOKEN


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

    choose(row, "Extend")
    page.get_by_label("Add", exact=True).fill("2")
    expect(page.get_by_role("dialog")).to_contain_text(re.compile(r"New end: .* \(3 h in all\)"))
    confirm(page, "Extend")
    assert lab.show(job_id)["TimeLimit"] == "03:00:00"

    choose(row, "Rerun")
    expect(page.get_by_role("dialog")).to_contain_text("The current run is killed")
    confirm(page, "Rerun")
    assert lab.show(job_id)["Restarts"] == "1"
    expect(row).to_contain_text("Queued")
    lab.start_now(job_id)
    expect(row).to_contain_text("Running")

    choose(row, "Stop")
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
