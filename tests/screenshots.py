"""Remakes the README's screenshot: `make screenshot`. Given a folder, it saves every page there instead."""

import os
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import django
from django.apps import apps
from playwright.sync_api import sync_playwright

from tests.support import campus_readings
from tests.support.browser import launch, sign_in
from tests.support.campus import populate
from tests.support.deck import Deck
from tests.support.fake_slurm import FakeSlurm
from tests.support.loopback import LoopbackServer, send
from tests.support.tools import ROOT

LOOKS = {"light": (1360, 860, "light"), "dark": (1360, 860, "dark"), "phone": (390, 800, "light")}


def every_page(page, deck, api, folder, look):
    def save(name):
        page.screenshot(path=folder / f"{name}-{look}.png", full_page=name not in ("jobs", "nodes", "use"))

    def first(route):
        return api.get(route).json()["items"][0]["id"]

    paths = {name: f"/{name}/" for name in ("jobs", "nodes", "actions", "providers", "accounts")}
    paths |= {name: f"/jobs/{first(f'jobs?state={name}')}/" for name in ("running", "queued", "failed")}
    paths |= {"overview": "/", "node": f"/nodes/{first('nodes?state=faulty')}/", "add": "/providers/add/"}
    wasteful = next(
        job
        for job in api.get("jobs?state=running&limit=1000").json()["items"]
        if (job["gpu_use"] or {}).get("idle_gpu_hours") and job["gpus"] > 1
    )
    paths |= {"use": "/nodes/?colour=use", "wasteful": f"/jobs/{wasteful['id']}/"}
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


def add_past(deck, slurm):
    os.environ.update(deck.env, DJANGO_SETTINGS_MODULE="dashboard.settings")
    django.setup()
    campus_readings.store_past(slurm, apps.get_model("fleet.Provider").objects.get(name="gpus"))


def main():
    with tempfile.TemporaryDirectory() as home, closing(FakeSlurm()) as slurm, closing(Deck(home)) as deck:
        populate(slurm)
        exporters = LoopbackServer(lambda handler: send(handler, 200, campus_readings.page(slurm, handler.path[1:])))
        targets = [f"{exporters.url}/{node['name']}" for node in slurm.nodes if "DOWN" not in node["state"]]
        gpus = {"kind": "exporter", "site": "campus", "targets": targets}
        deck.apply(campus=slurm.settings(same_usernames=True, interval=60), gpus=gpus)
        deck.run("poll", "campus")
        add_past(deck, slurm)
        deck.add_user("alice", "admin")
        api = deck.up().api("alice")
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
