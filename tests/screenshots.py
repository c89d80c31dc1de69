"""Remakes the README's pictures from the demo: `make screenshot`.

Given a folder, it saves every page there instead, at each size and in both themes. Words after the folder narrow that:
names of pages, sizes (phone, laptop, wall) and themes (light, dark), as in `ARGS="/tmp/shots jobs node phone dark"`.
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
from tests.support.tools import ROOT

SIZES = {"phone": (390, 800), "laptop": (1360, 860), "wall": (1920, 1080)}
THEMES = ("light", "dark")
SECTIONS = "jobs servers nodes quotas usage alerts actions providers accounts admin displays"
FIXED_PATHS = {
    "overview": "/",
    **{name: f"/{name}/" for name in SECTIONS.split()},
    **{name: f"/alerts/{name}/" for name in ("requests", "notifications", "rules", "destinations", "reclaim")},
    "ended-jobs": "/jobs/?state=failed",
    "nodes-by-use": "/nodes/?colour=use",
    "find": "/find/?gpus=4",
    "search": "/search/?q=llama",
    "people": "/accounts/people/",
    "password": "/accounts/password/",
    "person": "/accounts/people/2/",
    "prices": "/admin/usage/price/",
    "add-budget": "/admin/usage/budget/add/",
    "add-provider": "/providers/add/",
    "add-display": "/displays/add/",
    "add-person": "/accounts/people/add/",
    "add-destination": "/alerts/destinations/add/",
    "add-policy": "/alerts/reclaim/add/",
}
LOOKED_UP = "queued failed succeeded training pod idle server failed-server log node faulty-node provider"
PAGES = [*FIXED_PATHS, *LOOKED_UP.split(), "sign-in", "dialog", "display"]
LONG_LISTS = ("jobs", "ended-jobs", "servers", "nodes", "nodes-by-use")  # only their first screen is saved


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
        **FIXED_PATHS,
        **{name: f"/jobs/{job_id}/" for name, job_id in jobs.items()},
        "log": f"/jobs/{pod}/log/",
        "node": f"/nodes/{first('nodes', name='h100-01')}/",
        "faulty-node": f"/nodes/{first('nodes?state=faulty')}/",
        "provider": f"/providers/{first('providers', kind='slurm')}/",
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


def save_wall(page, demo, file):
    """A numbered picture of each screen. The clock is wound on to turn to the next."""
    page.clock.install()
    page.goto(demo.url + demo.run("display", "add", file.stem, "--rotate", "600", "--theme", "auto"))
    for number in range(page.locator(".screen").count()):
        page.screenshot(path=file.with_stem(f"{file.stem}-{number + 1}"))
        with page.expect_response(page.url):
            page.clock.fast_forward(600_000)
        page.locator("#outage").wait_for(state="hidden")


def readme_pictures(browser, demo, paths):
    with closing(open_page(browser, "laptop", "light")) as page:
        demo.sign_in(page, RESEARCHER.name)
        save(page, demo.url + paths["overview"], ROOT / "docs" / "overview.png")
        page.set_viewport_size({"width": 1280, "height": 720})
        save(page, demo.url + demo.wall, ROOT / "docs" / "wall.png")


def every_page(browser, demo, paths, folder, words):
    def chosen(choices):
        return [choice for choice in choices if choice in words] or choices

    folder.mkdir(parents=True, exist_ok=True)
    wanted = chosen(PAGES)
    for size, theme in product(chosen(SIZES), chosen(THEMES)):
        files = {name: folder / f"{name}-{size}-{theme}.png" for name in wanted}
        with closing(open_page(browser, size, theme)) as page:
            if "sign-in" in wanted:
                save(page, demo.url, files["sign-in"])
            demo.sign_in(page, ADMIN)
            for name in (name for name in wanted if name not in ("sign-in", "dialog", "display")):
                save(page, demo.url + paths[name], files[name], whole=name not in LONG_LISTS)
            if "dialog" in wanted:
                page.goto(demo.url + paths["training"])
                page.get_by_role("button", name="Extend", exact=True).click()
                page.get_by_text("New end").wait_for()
                page.screenshot(path=files["dialog"])
            if "display" in wanted:
                save_wall(page, demo, files["display"])


def main(folder=None, *words):
    known = [*PAGES, *SIZES, *THEMES]
    if unknown := set(words) - set(known):
        sys.exit(f"Not a page, size or theme: {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}.")
    if folder in known:
        sys.exit(f"Give the folder first, or ./{folder} if that is its name.")
    with tempfile.TemporaryDirectory() as cache, closing(Demo(cache)) as demo, sync_playwright() as playwright:
        api = demo.up().api(ADMIN)
        demo.wait_for_history()
        paths, browser = paths_of(demo, api), launch(playwright, shutil.which("chromium"))
        if folder is None:
            readme_pictures(browser, demo, paths)
        else:
            pod = paths["pod"].strip("/")
            api.post(f"{pod}/extend", json={"minutes": 30}).raise_for_status()  # so that there is an action to list
            every_page(browser, demo, paths, Path(folder), words)


if __name__ == "__main__":
    main(*sys.argv[1:])
