"""Remakes the README's pictures from the demo: `make screenshot`.

Given a folder, it saves every page there instead, at each size and in both themes. Names of pages after it narrow that.
"""

import shutil
import sys
import tempfile
from contextlib import closing
from itertools import product
from pathlib import Path

from playwright.sync_api import sync_playwright

from dashboard.demo.simulation.people import ADMIN, RESEARCHER
from tests.demo.running import Demo
from tests.support.browser import launch
from tests.support.tools import ROOT, wait_for

SIZES = {"phone": (390, 800), "laptop": (1360, 860), "wall": (1920, 1080)}
THEMES = ("light", "dark")
SECTIONS = "jobs servers nodes quotas usage alerts actions providers accounts admin"
LONG_LISTS = ("jobs", "ended-jobs", "servers", "nodes", "nodes-by-use", "wall")  # only their first screen is saved
FOR_README = {"overview": "overview", "training": "job", "servers": "servers", "wall": "wall"}  # by page: its file


def paths_of(demo, api):
    def first(route, **fields):
        items = api.get(f"{route}{'&' if '?' in route else '?'}limit=1000").json()["items"]
        return next((item["id"] for item in items if fields.items() <= item.items()), None)

    training = first("jobs?state=running", name="llama-8b-sft")
    pod = first("jobs?state=running&provider=cloud", kind="batch")
    jobs = {state: first(f"jobs?state={state}&provider=campus") for state in ("queued", "failed", "succeeded")}
    jobs |= {"training": training, "pod": pod, "idle": first("jobs?state=running", name="interactive-debug")}
    jobs |= {"server": first("jobs?provider=notebooks&state=running")}
    jobs |= {"failed-server": first("jobs?provider=notebooks&state=failed")}
    return {
        "overview": "/",
        **{name: f"/{name}/" for name in SECTIONS.split()},
        **{name: f"/jobs/{job_id}/" for name, job_id in jobs.items()},
        "ended-jobs": "/jobs/?state=failed",
        "log": f"/jobs/{pod}/log/",
        "nodes-by-use": "/nodes/?colour=use",
        "node": f"/nodes/{first('nodes', name='h100-01')}/",
        "faulty-node": f"/nodes/{first('nodes?state=faulty')}/",
        "find": "/find/?gpus=4",
        "search": "/search/?q=llama",
        "add-provider": "/providers/add/",
        "provider": f"/providers/{first('providers', kind='slurm')}/",
        "password": "/accounts/password/",
        "wall": demo.wall,
    }


def open_page(browser, size, theme):
    width, height = SIZES[size]
    page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=theme, reduced_motion="reduce")
    page.on("console", lambda message: print(f"console on {page.url}: {message.text}"))
    page.on("pageerror", lambda error: print(f"error on {page.url}: {error}"))
    return page


def save(page, address, file, *, whole=False):
    status = page.goto(address).status
    if status != 200:
        print(f"{file.name}: HTTP {status}")
    page.screenshot(path=file, full_page=whole)


def readme_pictures(browser, demo, api, paths):
    wait_for(lambda: api.get("jobs?provider=notebooks&state=starting").json()["items"], "a server that starts", 600)
    page = open_page(browser, "laptop", "light")
    demo.sign_in(page, RESEARCHER.name)
    for name, file in FOR_README.items():
        if name == "wall":
            page.set_viewport_size({"width": 1600, "height": 900})
        save(page, demo.url + paths[name], ROOT / "docs" / f"{file}.png")


def every_page(browser, demo, paths, folder, wanted):
    folder.mkdir(parents=True, exist_ok=True)
    for size, theme in product(SIZES, THEMES):
        with closing(open_page(browser, size, theme)) as page:
            if "sign-in" in wanted:
                save(page, demo.url, folder / f"sign-in-{size}-{theme}.png")
            demo.sign_in(page, ADMIN)
            for name in (name for name in paths if name in wanted):
                save(page, demo.url + paths[name], folder / f"{name}-{size}-{theme}.png", whole=name not in LONG_LISTS)
            if "dialog" in wanted:
                page.goto(demo.url + paths["training"])
                page.get_by_role("button", name="Extend", exact=True).click()
                page.get_by_text("New end").wait_for()
                page.screenshot(path=folder / f"dialog-{size}-{theme}.png")


def main(folder=None, *only):
    with tempfile.TemporaryDirectory() as cache, closing(Demo(cache)) as demo, sync_playwright() as playwright:
        api = demo.up().api(ADMIN)
        demo.wait_for_history()
        paths, browser = paths_of(demo, api), launch(playwright, shutil.which("chromium"))
        names = [*paths, "sign-in", "dialog"]
        if unknown := set(only) - set(names):
            sys.exit(f"No such page: {', '.join(sorted(unknown))}. The pages are: {', '.join(names)}.")
        if folder is None:
            readme_pictures(browser, demo, api, paths)
        else:
            queued = paths["queued"].strip("/")
            api.post(f"{queued}/extend", json={"minutes": 30}).raise_for_status()  # so that there is an action to list
            every_page(browser, demo, paths, Path(folder), only or names)


if __name__ == "__main__":
    main(*sys.argv[1:])
