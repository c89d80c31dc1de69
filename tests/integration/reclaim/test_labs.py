"""Reclaim on the real Slurm and Prometheus labs, with a real SMTP server, set up in Chromium."""

import re
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import sign_in
from tests.support.mail import MailServer
from tests.support.prometheus_lab import PrometheusLab
from tests.support.tools import wait_for

MINUTES = {"warn_after": "0.1", "warn_again_after": "0.12", "stop_after": "0.14"}


@pytest.fixture
def prometheus():
    with closing(PrometheusLab()) as server:
        server.up()
        yield server.env


@pytest.fixture
def mail():
    with closing(MailServer()) as server:
        yield server


def rewrite(path, change):
    fresh = path.with_suffix(".new")
    fresh.write_text(change(path.read_text()))
    fresh.replace(path)


def test_only_the_wholly_idle_job_is_warned_and_stopped(lab, prometheus, mail, deck, page):
    idle = lab.submit("-J", "forgotten", "--gres=gpu:t4:1", "-t", "60")
    unread = lab.submit("-J", "unread", "--gres=gpu:t4:1", "-t", "60", user="carol")
    slot = {job: re.search(r"IDX:(\d)", lab.run("scontrol", "-d", "show", "job", job))[1] for job in (idle, unread)}
    exporter_page = Path(prometheus["PAGES_DIR"]) / "gpu03.txt"
    rewrite(exporter_page, lambda text: text.replace(f'gpu="{slot[idle]}"', f'gpu="{slot[idle]}",hpc_job="{idle}"'))

    deck.env |= {"GPUDECK_EMAIL_URL": mail.url, "GPUDECK_URL": deck.url}
    readings = {"kind": "prometheus", "url": prometheus["URL"], "site": "hpc", "interval": 2}
    deck.apply(hpc=lab.both | {"interval": 2, "same_usernames": True}, readings=readings)
    for name, role in {"boss": "admin", "alice": "researcher", "carol": "researcher"}.items():
        deck.add_user(name, role, "--email", f"{name}@example.org")
    api = deck.up().api("boss")

    def about_idleness(name):
        return [subject for subject in mail.subjects(name) if "idle" in subject]

    sign_in(page, deck, "boss", "/alerts/reclaim/")
    page.get_by_role("button", name="Confirm the order").click()
    page.get_by_role("alertdialog").get_by_role("button", name="Confirm the order").click()
    expect(page.locator("#orders")).to_contain_text("By boss")
    page.get_by_role("link", name="Add policy").click()
    page.get_by_label("Provider").select_option(label="hpc")
    for name, minutes in MINUTES.items():
        page.fill(f"#id_{name}", minutes)
        page.fill(f"#id_later_{name}", minutes)
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#cases tbody tr")).to_have_count(2)
    expect(page.locator("#policies")).to_contain_text("Trial")
    assert about_idleness("alice") == []
    rewrite(exporter_page, lambda text: re.sub(rf'.*gpu="{slot[unread]}".*\n', "", text))
    wait_for(lambda: "missing" in {fault["kind"] for fault in api.get("faults").json()["items"]}, "a poll without it")
    wait_for(lambda: any(case["closed_at"] for case in api.get("reclaim_cases").json()["items"]), "its trial to end")
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Mode").select_option("enforce")
    page.get_by_role("button", name="Save").click()

    wait_for(lambda: len(about_idleness("alice")) == 3, "two warnings and the stop", seconds=180)
    assert about_idleness("alice") == [
        f"Warning: Job {idle} forgotten is idle and will be stopped",
        f"Last warning: Job {idle} forgotten is idle and will be stopped",
        f"Job {idle} forgotten was stopped for being idle",
    ]
    expect(page.locator("#cases")).to_contain_text("It was stopped.")
    assert lab.show(idle)["JobState"] in ("CANCELLED", "COMPLETING")

    # The trial listed both, so with its readings the other would have been warned and stopped too.
    assert [lab.show(job)["JobState"] for job in ("3", "4", "5", unread)] == ["RUNNING"] * 4
    (stop,) = api.get("actions").json()["items"]
    assert (stop["actor"], stop["state"], stop["target_label"]) == ("Reclaim policy", "confirmed", f"{idle} forgotten")
    jobs = {job["native_id"]: job for job in api.get("jobs?limit=1000").json()["items"]}
    assert jobs["4"]["gpu_use"]["idle_gpu_hours"] > 0
    cases = api.get("reclaim_cases").json()["items"]
    assert {case["job_id"] for case in cases} == {jobs[idle]["id"], jobs[unread]["id"]}
    (spared,) = [case for case in cases if case["job_id"] == jobs[unread]["id"]]
    assert (spared["trial"], spared["action_id"]) == (True, None)
    assert spared["outcome"] == "It went back to work, or its readings broke off."
    assert about_idleness("carol") == []
    assert "Traceback" not in deck.output
