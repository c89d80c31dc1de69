"""Remakes the README's screenshot: `make screenshot`. Given a folder, it saves every page there instead."""

import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.browser import launch, sign_in
from tests.support.campus import populate
from tests.support.deck import Deck
from tests.support.fake_slurm import FakeSlurm
from tests.support.tools import ROOT, wait_for

LOOKS = {"light": (1360, 860, "light"), "dark": (1360, 860, "dark"), "phone": (390, 800, "light")}


def every_page(page, deck, api, folder, look):
    def save(name):
        page.screenshot(path=folder / f"{name}-{look}.png")

    def first(route):
        return api.get(route).json()["items"][0]["id"]

    paths = {name: f"/{name}/" for name in ("jobs", "nodes", "actions", "providers", "accounts")}
    paths |= {name: f"/jobs/{first(f'jobs?state={name}')}/" for name in ("running", "queued", "failed")}
    paths |= {"overview": "/", "node": f"/nodes/{first('nodes?state=draining')}/", "add": "/providers/add/"}
    for name, path in paths.items():
        page.goto(deck.url + path)
        save(name)
    page.goto(deck.url + paths["running"])
    page.get_by_role("button", name="Extend").click()
    page.get_by_text("New end").wait_for()
    save("extend")
    page.locator("#dialog .go").click()
    page.locator("#dialog").get_by_text("Confirmed").wait_for()
    save("outcome")


def main():
    with tempfile.TemporaryDirectory() as home, closing(FakeSlurm()) as slurm, closing(Deck(home)) as deck:
        populate(slurm)
        deck.apply(campus=slurm.settings(same_usernames=True, interval=5))
        deck.add_user("alice", "admin")
        api = deck.up().api("alice")
        wait_for(lambda: all(feed["succeeded_at"] for feed in api.get("providers").json()["items"][0]["feeds"]), "data")
        with sync_playwright() as playwright:
            browser = launch(playwright, shutil.which("chromium"))
            for look, (width, height, scheme) in LOOKS.items():
                page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=scheme)
                page.on("console", lambda message: print("console:", message.text))
                page.on("pageerror", lambda error: print("error:", error))
                sign_in(page, deck, "alice")
                if len(sys.argv) == 1:
                    page.screenshot(path=ROOT / "docs" / "overview.png")
                    return
                every_page(page, deck, api, Path(sys.argv[1]), look)


if __name__ == "__main__":
    main()
