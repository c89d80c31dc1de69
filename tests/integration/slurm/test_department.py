"""From a coordinator in Slurm to a lead with an account, a page and a digest, as an admin and that lead get there."""

import re
from contextlib import closing

import psycopg
import pytest
from playwright.sync_api import expect

from tests.integration.slurm.test_site import Site
from tests.support.deck import PASSWORD, Deck
from tests.support.lab import empty_lab
from tests.support.mail import MailServer
from tests.support.tools import wait_for

pytestmark = pytest.mark.scaled

LONG_AGO = "2020-01-06"


@pytest.fixture
def department():
    """carol coordinates science, which has vision below it, and not nlp."""
    with empty_lab() as lab:
        lab.run("sacctmgr", "-i", "add", "account", "science")
        lab.run("sacctmgr", "-i", "modify", "account", "vision", "set", "parent=science")
        lab.run("sacctmgr", "-i", "add", "coordinator", "account=science", "names=carol")
        yield lab


def test_a_coordinator_is_invited_stops_a_job_and_gets_one_digest(
    department, installed_gpudeck, migrated, page, tmp_path
):
    job_id = department.submit("-J", "forgotten", "--gres=gpu:a100:4")
    department.submit("-J", "not-hers", "--gres=gpu:t4:1", user="bob")
    with closing(Deck(tmp_path, installed_gpudeck, like=migrated)) as deck, closing(MailServer()) as mail:
        deck.env |= {"GPUDECK_EMAIL_URL": mail.url, "GPUDECK_URL": deck.url, "GPUDECK_PRIVATE_JOBS": "true"}
        deck.apply(hpc=department.both | {"interval": 1})
        deck.add_user("boss", "admin")
        with deck.up().api("boss") as boss:
            Site(boss, "hpc").find("projects", name="vision", parent="science", leads=["carol"])
            Site(boss, "hpc").find("jobs", native_id=job_id, state="running")
            grant = {"project": "science", "gpu_hours": 0.01, "first_day": LONG_AGO, "last_day": "2999-01-01"}
            assert (made := boss.post("budgets", json=grant)).is_success, made.text
            wait_for(lambda: boss.get("budgets").json()["items"][0]["remaining"] == 0, "the budget to be spent")
            (a100,) = boss.get("capacity", params={"by": "model", "model": "a100"}).json()["items"]
            assert a100["installed_gpu_hours"] == pytest.approx(2 * a100["down_gpu_hours"], rel=0.05)  # gpu02

        everyone = ("user", "import", "--provider", "hpc", "--pattern", "{name}@example.org", "--invite")
        deck.run(*everyone, "--apply", deck.run(*everyone).stdout.split()[-1])

        def mail_to_carol(about):
            return [
                it.get_content() for it in mail.messages if it["To"].startswith("carol@") and about in it["Subject"]
            ]

        wait_for(lambda: mail_to_carol("invited"), "her invitation")
        page.goto(re.search(r"http\S+", mail_to_carol("invited")[0])[0])
        page.get_by_label("New password", exact=True).fill(PASSWORD)
        page.get_by_label("New password confirmation").fill(PASSWORD)
        page.get_by_role("button", name="Set password and sign in").click()
        page.get_by_role("link", name="science", exact=True).first.click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("science")
        assert "not-hers" not in page.content()
        page.get_by_role("row").filter(has_text="forgotten").get_by_role("button").first.click()
        page.get_by_role("menuitem", name="Stop").click()
        page.locator("#dialog").get_by_role("button", name="Stop").click()
        department.wait(job_id, "CANCELLED")
        assert page.goto(f"{deck.url}/projects/nlp/").status == 404

        with psycopg.connect(deck.env["DATABASE_URL"], autocommit=True) as database:

            def count(rows):
                return database.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]

            wait_for(lambda: count("digests_progress"), "the first look at the digests")
            for _ in range(2):  # the second time, as if it had died just before it noted that the round was over
                assert "Traceback" not in deck.output
                deck.kill()
                database.execute(f"UPDATE digests_progress SET last_week = '{LONG_AGO}'")
                deck.up()
                wait_for(lambda: count(f"digests_progress WHERE last_week > '{LONG_AGO}'"), "the round")
                wait_for(lambda: not count("alerts_delivery WHERE topic = 'digest' AND due_at IS NOT NULL"), "its mail")
        (digest,) = mail_to_carol("Your GPU week")
        assert (
            "Project science" in digest and "The budget of science from 2020-01-06 to 2999-01-01 is used up." in digest
        )
        page.context.clear_cookies()
        page.goto(re.search(r"Stop these mails: (\S+)", digest)[1])
        page.get_by_role("button", name="Stop the digest").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("You get no more digests")
        assert deck.stop() == 0 and "Traceback" not in deck.output
