"""From an upload in Chromium to the mail, with gpudeck's own workers and a real SMTP server."""

import re
import time
from contextlib import closing

from playwright.sync_api import expect

from tests.support.browser import sign_in
from tests.support.deck import PASSWORD
from tests.support.fake_slurm import boxed, job
from tests.support.mail import MailServer
from tests.support.tools import wait_for

INVITED = "You are invited to gpudeck"


def test_people_are_invited_once_and_alerts_reach_those_who_never_sign_in(deck, slurm, page):
    slurm.jobs = [job(1, user_name="dana"), job(2, user_name="eli", first=2)]
    with closing(MailServer()) as mail:
        deck.env |= {"GPUDECK_EMAIL_URL": mail.url, "GPUDECK_URL": deck.url}
        deck.apply(hpc=slurm.settings(interval=2))
        deck.run("poll")
        deck.add_user("boss", "admin")
        deck.run("user", "add", "fay", "--role", "researcher", "--email", "fay@example.org")
        deck.run("user", "invite", "fay")  # while gpudeck is down
        sign_in(page, deck.up(), "boss", "/people/")
        page.get_by_role("link", name="Link or invite").click()
        saved = 'Username;E-Mail;Name\r\n\r\ndana;dana@example.org;"Dana; ""Zoë"""\r\n'.encode("utf-16")
        page.get_by_label("CSV file").set_input_files({"name": "a.csv", "mimeType": "text/csv", "buffer": saved})
        page.locator("#from-file").get_by_label("Invite them").check()
        page.locator("#from-file").get_by_role("button", name="Preview").click()
        expect(page.locator("#changes")).to_contain_text('Dana; "Zoë"')
        page.get_by_role("button", name="Apply and invite 1").click()
        expect(page.get_by_text("Done: 1 new account, 1 linked name, 1 invitation.")).to_be_visible()

        by_pattern = ("user", "import", "--provider", "hpc", "--pattern", "{name}@example.org")
        deck.run(*by_pattern, "--apply", deck.run(*by_pattern).stdout.split()[-1])
        slurm.jobs[1] = slurm.jobs[1] | {"time_limit": boxed(240), "start_time": boxed(int(time.time()) - 13_800)}
        slurm.jobs[1] |= {"end_time": boxed(int(time.time()) + 600)}
        wait_for(lambda: all(map(mail.subjects, ("dana", "eli", "fay"))), "two invitations and an alert", 120)
        texts = {message["To"].partition("@")[0]: message.get_content() for message in reversed(mail.messages)}
        assert "train-2" in mail.subjects("eli")[0] and "You have no password for gpudeck" in texts["eli"]
        assert [mail.subjects(name).count(INVITED) for name in ("dana", "eli", "fay")] == [1, 0, 1]

    page.context.clear_cookies()
    page.goto(re.search(r"http\S+", texts["dana"])[0])
    page.get_by_label("New password", exact=True).fill(PASSWORD)
    page.get_by_label("New password confirmation").fill(PASSWORD)
    page.get_by_role("button", name="Set password and sign in").click()
    expect(page.locator("#my-jobs")).to_contain_text("train-1")
    assert "Traceback" not in deck.output
