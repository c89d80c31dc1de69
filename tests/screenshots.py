"""Remakes the docs' pictures from the demo: `make screenshot`.

Given a folder, it saves every page there instead, at each size and in both themes. Words after the folder narrow that:
names of pages, sizes (phone, laptop, wall) and themes (light, dark), as in `ARGS="/tmp/shots jobs node phone dark"`.
Wall displays also come in the sizes 4k and portrait. The words researcher and lead show the pages as those people.
"""

import re
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import product
from pathlib import Path

from playwright.sync_api import sync_playwright

from dashboard.demo.simulation.failures import BIG_SWEEP, DISTRIBUTED_JOB, INDEXED_JOB, RUNNING_SWEEP
from dashboard.demo.simulation.past import TOO_LONG_JOB
from dashboard.demo.simulation.workloads import ADMIN, LEAD, LED_DEPARTMENT, RESEARCHER
from tests.support.browser import launch, sign_in
from tests.support.deck import Deck
from tests.support.demo import Demo
from tests.support.tools import ROOT, wait_for

SIZES = {"phone": (390, 800), "laptop": (1360, 860), "wall": (1920, 1080)}
DISPLAY_SIZES = {**SIZES, "4k": (3840, 2160), "portrait": (1080, 1920)}
IMAGES = ROOT / "docs" / "images"
THEMES = ("light", "dark")
READERS = {"researcher": RESEARCHER.name, "lead": LEAD.name}
SECTIONS = "jobs servers nodes quotas usage alerts actions providers accounts admin displays"
FIXED_PATHS = {
    "overview": "/",
    **{name: f"/{name}/" for name in SECTIONS.split()},
    **{name: f"/alerts/{name}/" for name in ("requests", "notifications", "rules", "destinations", "reclaim")},
    "ended-jobs": "/jobs/?state=failed",
    "nodes-by-use": "/nodes/?colour=use",
    "nodes-by-rack": "/nodes/?group=rack",
    **{name: f"/{name}/" for name in ("queue", "calendar", "reservations", "reliability")},
    "capacity": "/capacity/",
    "capacity-by-partition": "/capacity/?by=partition",
    "tariffs": "/tariffs/",
    "reliability-by-node": "/reliability/?by=node",
    "calendar-of-nodes": "/calendar/?q=a100&span=day",
    "plan": "/reservations/plan/",
    "gpu-requests": "/requests/gpus/",
    "gpu-request": "/requests/gpus/1/",
    "review-gpu-request": "/requests/gpus/1/review/",
    "find": "/find/?gpus=4",
    "search": "/search/?q=llama",
    "projects": "/projects/",
    "project": "/projects/vision/",
    "project-settings": "/project-settings/?project=vision",
    "settings": "/settings/",
    "policies": "/alerts/reclaim/policies/",
    "gpu-models": "/gpu-models/",
    "map-spelling": "/gpu-models/map/?spelling=a100",
    "owners": "/people/",
    "person-page": f"/people/{RESEARCHER.name}/",
    "onboard": "/accounts/people/import/",
    "invitations": "/accounts/people/invitations/",
    "people": "/accounts/people/",
    "password": "/accounts/password/",
    "person": "/accounts/people/2/",
    **{f"{name}s": f"/{name}s/" for name in ("price", "budget", "statement")},
    **{f"add-{name}": f"/{name}s/add/" for name in ("price", "budget")},
    "department": f"/projects/{LED_DEPARTMENT}/",
    **{name: f"/{name}/" for name in ("digest", "announcement")},
    "outbox": "/outbox/",
    "api": "/api/v1/docs",
    "edit-display": "/displays/1/",
    "add-provider": "/providers/add/",
    "add-display": "/displays/add/",
    "add-person": "/accounts/people/add/",
    "add-destination": "/alerts/destinations/add/",
    "add-policy": "/alerts/reclaim/add/",
}
LOOKED_UP = """queued too-long failed succeeded training pod idle server failed-server log node faulty-node provider
    maintenance reservation move-reservation cancel-reservation sweep running-sweep indexed-sweep distributed
    out-of-memory cause-not-known suspect"""
DISPLAYS = ("display", "display-crowded", "display-outage", "display-revoked")
RENDERED = ("400", "403_csrf", "500", "503")  # a sound demo does not come to these
RENDER = """import django, sys; django.setup()
from django.template.loader import render_to_string; from dashboard.middleware import DATABASE_FAILED
print(render_to_string(sys.argv[1], {"why": DATABASE_FAILED}))"""
FIRST_RUN = {f"new-{name}": FIXED_PATHS[name] for name in ("overview", "find", *SECTIONS.split()[:8], "displays")}
FIRST_RUN |= {f"new-{name}": FIXED_PATHS[name] for name in ("queue", "calendar", "reservations", "reliability")}
OF_A_NEW_SITE = ("setup", *FIRST_RUN, "new-display")
AFTER_A_STEP = ("404", "dialog", "api-call", "plan-review", "rerun-failed", *RENDERED)
STAGED = ("sign-in", "403", "ask-for-gpus", "reclaim-notice", *AFTER_A_STEP, *DISPLAYS, *OF_A_NEW_SITE)
PAGES = [*FIXED_PATHS, *LOOKED_UP.split(), *STAGED]
LONG_LISTS = (
    "jobs",
    "ended-jobs",
    "servers",
    "nodes",
    "nodes-by-use",
    "nodes-by-rack",
    "api",
)  # only their first screen is saved


def paths_of(demo, api):
    def first(route, **fields):
        items = api.get(f"{route}{'&' if '?' in route else '?'}limit=1000").json()["items"]
        return next((item["id"] for item in items if fields.items() <= item.items()), None)

    def sweep(name):
        return next(item["id"] for item in api.get("sweeps").json()["items"] if item["name"].startswith(name))

    training = first("jobs?state=running", name="llama-8b-sft")
    pod = first("jobs?state=running&provider=cloud&q=reward-model-v4")  # a story, so it runs at any hour
    jobs = {state: first(f"jobs?state={state}&provider=campus") for state in ("queued", "failed", "succeeded")}
    jobs |= {"training": training, "pod": pod, "idle": first("jobs?state=running", name="interactive-debug")}
    # At some hours, a small fleet has no server running.
    jobs |= {"server": first("jobs?provider=notebooks&state=running") or first("jobs?provider=notebooks&state=active")}
    jobs |= {"failed-server": first("jobs?provider=notebooks&state=failed")}
    jobs |= {"too-long": first("jobs?state=queued", name=TOO_LONG_JOB) or jobs["queued"]}  # behind maintenance
    failed = {"distributed": DISTRIBUTED_JOB, "out-of-memory": "tokenize-corpus", "cause-not-known": "export-onnx"}
    jobs |= {page: first(f"jobs?state=failed&q={name}") for page, name in failed.items()}
    sweeps = {"sweep": BIG_SWEEP, "running-sweep": RUNNING_SWEEP, "indexed-sweep": INDEXED_JOB}
    maintenance = first("reservations", maintenance=True)
    return {
        **FIXED_PATHS,
        "maintenance": f"/reservations/{maintenance}/",
        "reservation": f"/reservations/{first('reservations', maintenance=False) or maintenance}/",
        **{f"{verb}-reservation": f"/reservations/{maintenance}/{verb}/" for verb in ("move", "cancel")},
        **{name: f"/jobs/{job_id}/" for name, job_id in jobs.items()},
        **{page: f"/sweeps/{sweep(name)}/" for page, name in sweeps.items()},
        "suspect": f"/nodes/{first('nodes?state=suspect')}/",
        "log": f"/jobs/{pod}/log/",
        "node": f"/nodes/{first('nodes', name='h100-01')}/",
        "faulty-node": f"/nodes/{first('nodes?state=faulty')}/",
        "provider": f"/providers/{first('providers', kind='slurm')}/",
    }


def has_forecasts(api):
    """For every pool in which jobs wait."""
    jobs = api.get("jobs?state=queued&provider=campus").json()["items"]
    return {job["forecast"]["source"] for job in jobs if job["forecast"]} == {"history"}


def fill_lists(demo, api, paths):
    """So that there is an action to list, and requests to decide."""
    api.post(f"{paths['pod'].strip('/')}/extend", json={"minutes": 30}).raise_for_status()
    with closing(demo.api(RESEARCHER.name)) as hers:
        request = {"minutes": 600, "reason": "The last epoch is slower than the others"}
        hers.post(f"{paths['training'].strip('/')}/request_extension", json=request).raise_for_status()
        start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) + timedelta(days=5)
        request = {"starts_at": start.isoformat(), "ends_at": (start + timedelta(days=2)).isoformat(), "gpus": 8}
        request |= {"model": "a100", "reason": "The last runs for a paper"}
        hers.post("reservation_requests", json=request).raise_for_status()


def report(page, message):
    if message.location["url"] != page.url or "status of" not in message.text:  # `save` checks the page's own
        print(f"console on {page.url}: {message.text}")


def open_page(browser, size, theme):
    width, height = DISPLAY_SIZES[size]
    page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=theme, reduced_motion="reduce")
    page.on("console", lambda message: report(page, message))
    page.on("pageerror", lambda error: print(f"error on {page.url}: {error}"))
    return page


def save(page, address, file, *, whole=False, status=200):
    if (found := page.goto(address).status) != status:
        print(f"{file.name}: HTTP {found}")
    if address.endswith(FIXED_PATHS["api"]):
        page.locator(".opblock").first.wait_for()
    page.screenshot(path=file, full_page=whole)


def save_wall(page, demo, name, file):
    """The clock is wound on to turn to the next screen, each of which gets a numbered picture."""
    title, rotate = f"Lab {len(demo.run('display', 'list').splitlines())}", "0" if name == "display-crowded" else "600"
    page.clock.install()
    page.goto(demo.url + demo.run("display", "add", title, "--rotate", rotate, "--theme", "auto"))
    if name == "display":
        for number in range(page.locator(".screen").count()):
            page.screenshot(path=file.with_stem(f"{file.stem}-{number + 1}"))
            with page.expect_response(page.url):
                page.clock.fast_forward(600_000)
            page.locator("#outage").wait_for(state="hidden")
        return
    if name == "display-outage":
        page.route(page.url, lambda route: route.fulfill(body="A proxy's page"))
        page.clock.fast_forward(300_000)
        page.locator("#outage").wait_for()
    elif name == "display-revoked":
        demo.run("display", "revoke", title)
        page.locator("#gone").wait_for()
    page.screenshot(path=file)


@cache
def rendered(demo, name):
    env = {"PYTHONPATH": str(ROOT), "GPUDECK_HOME": str(demo.home), "DJANGO_SETTINGS_MODULE": "dashboard.settings"}
    return subprocess.check_output([sys.executable, "-c", RENDER, f"{name}.html"], env=env, text=True)


def open_extend_dialog(page):
    page.get_by_role("button", name="Extend", exact=True).click()
    page.get_by_text("New end").wait_for()


def save_staged(page, demo, paths, name, file):
    """What an admin sees only after doing something, or when something is wrong."""
    if name == "404":
        save(page, f"{demo.url}/nothing/", file, status=404)
        return
    if name in RENDERED:
        page.route(f"**/{name}", lambda route: route.fulfill(body=rendered(demo, name), content_type="text/html"))
        page.goto(f"{demo.url}/{name}")
    elif name == "dialog":
        page.goto(demo.url + paths["training"])
        open_extend_dialog(page)
    elif name == "rerun-failed":
        page.goto(demo.url + paths["sweep"])
        page.get_by_role("button", name="Rerun failed").first.click()
        page.locator("#dialog-title").wait_for()
    elif name == "plan-review":
        start = datetime.now(UTC) + timedelta(hours=2)
        times = f"start={start:%Y-%m-%dT%H:00Z}&end={start + timedelta(hours=4):%Y-%m-%dT%H:00Z}"
        page.goto(f"{demo.url}{paths['plan']}?provider=campus&nodes=h100-[01-02]&{times}")
        page.get_by_label("Name", exact=True).fill("firmware")
        with page.expect_navigation():
            page.locator("#plan button.primary").click()
    elif name == "api-call":
        page.goto(demo.url + paths["api"])
        call = page.locator(".opblock", has_text="/extend").first
        call.locator(".opblock-summary-path").click()
        call.get_by_role("button", name="Try it out").wait_for()
        call.evaluate("element => element.scrollIntoView()")
    elif name == "reclaim-notice":  # its owner has no account to be warned at, so nothing is stopped
        page.goto(f"{demo.url}/alerts/reclaim/1/")
        if page.get_by_label("Mode").input_value() != "enforce":
            page.get_by_label("Mode").select_option("enforce")
            page.get_by_role("button", name="Save").click()
            page.wait_for_url(demo.url + paths["reclaim"])
        wait_for(lambda: "reclaim-case" in page.goto(demo.url + paths["idle"]).text(), "a reclaim notice", 120)
    page.screenshot(path=file, full_page=name == "plan-review")


def readme_pictures(browser, demo, paths):
    with closing(open_page(browser, "laptop", "light")) as page:
        demo.sign_in(page, RESEARCHER.name)
        save(page, demo.url + paths["overview"], IMAGES / "overview.png")
        page.set_viewport_size({"width": 1280, "height": 720})
        save(page, demo.url + demo.wall, IMAGES / "wall.png")


def save_part(page, file, first, last=None):
    """The page from the top of one element to the bottom of another, with a small margin."""
    top, bottom = (page.locator(selector).first.bounding_box() for selector in (first, last or first))
    height = bottom["y"] + bottom["height"] - top["y"]
    clip = {"x": top["x"] - 8, "y": top["y"] - 8, "width": top["width"] + 16, "height": height + 16}
    page.screenshot(path=file, clip=clip, full_page=True)


def researcher_pictures(browser, demo, paths):
    with closing(open_page(browser, "laptop", "light")) as page:
        demo.sign_in(page, RESEARCHER.name)
        page.goto(f"{demo.url}{paths['find']}&hours=12")
        save_part(page, IMAGES / "find.png", "#finder", "#places")
        page.set_viewport_size({"width": 920, "height": 860})
        for name, path, selectors in (
            ("waiting", paths["too-long"], [".heading", "#waiting"]),
            ("failed", paths["distributed"], [".heading", "#cause"]),
            ("gpu-use", paths["idle"], ["#gpu-use"]),
            ("training", paths["training"], ["#shortfall", "#training .chart"]),
        ):
            page.goto(demo.url + path)
            page.wait_for_selector("#cause mark" if name == "failed" else selectors[-1])
            save_part(page, IMAGES / f"{name}.png", *selectors)
        open_extend_dialog(page)
        page.locator("#dialog").screenshot(path=IMAGES / "extend.png")


def chosen(choices, words):
    return [choice for choice in choices if choice in words] or choices


def looks(browser, folder, names, words):
    """A fresh tab for each size and theme, with the files of those of `names` that are wanted in it."""
    wanted = [name for name in chosen(PAGES, words) if name in names]
    for size, theme in product(chosen(DISPLAY_SIZES, words), chosen(THEMES, words)):
        fitting = [name for name in wanted if size in SIZES or name in DISPLAYS]
        if files := {name: folder / f"{name}-{size}-{theme}.png" for name in fitting}:
            with closing(open_page(browser, size, theme)) as page:
                yield page, files


def every_page(browser, demo, paths, folder, words):
    for page, files in looks(browser, folder, ["sign-in", "403", "ask-for-gpus"], words):
        if "sign-in" in files:
            save(page, demo.url, files["sign-in"])
        demo.sign_in(page, RESEARCHER.name)
        if "403" in files:
            save(page, demo.url + paths["displays"], files["403"], status=403)
        if "ask-for-gpus" in files:
            save(page, f"{demo.url}/requests/gpus/ask/", files["ask-for-gpus"], whole=True)
    for page, files in looks(browser, folder, [*paths, *AFTER_A_STEP], words):
        demo.sign_in(page, next((READERS[word] for word in words if word in READERS), ADMIN))
        for name, file in files.items():
            if name in paths:
                save(page, demo.url + paths[name], file, whole=name not in LONG_LISTS)
            else:
                save_staged(page, demo, paths, name, file)
    for name in DISPLAYS:
        for page, files in looks(browser, folder, [name], words):
            save_wall(page, demo, name, files[name])
    for page, files in looks(browser, folder, ["reclaim-notice"], words):  # last, as it changes other pages
        demo.sign_in(page, ADMIN)
        save_staged(page, demo, paths, "reclaim-notice", files["reclaim-notice"])


def first_run(browser, folder, words):
    """A new installation, with no provider."""
    if not set(chosen(PAGES, words)) & set(OF_A_NEW_SITE):
        return
    with tempfile.TemporaryDirectory() as home, closing(Deck(home)) as deck:
        setup = re.search(r"http\S+/setup/\S+", deck.up().output)
        for page, files in looks(browser, folder, ["setup"], words):
            save(page, setup[0], files["setup"])
        deck.add_user(ADMIN, "admin")
        for page, files in looks(browser, folder, FIRST_RUN, words):
            sign_in(page, deck, ADMIN)
            for name, file in files.items():
                save(page, deck.url + FIRST_RUN[name], file)
        wall = deck.run("display", "add", "Lobby", "--theme", "auto").stdout.strip()
        for page, files in looks(browser, folder, ["new-display"], words):
            save(page, deck.url + wall, files["new-display"])


def main(folder=None, *words):
    known = [*PAGES, *DISPLAY_SIZES, *THEMES, *READERS]
    if unknown := set(words) - set(known):
        sys.exit(f"Not a page, size or theme: {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}.")
    if folder in known:
        sys.exit(f"Give the folder first, or ./{folder} if that is its name.")
    with tempfile.TemporaryDirectory() as home, closing(Demo(home)) as demo, sync_playwright() as playwright:
        api = demo.up().api(ADMIN)
        demo.wait_for_history()
        wait_for(lambda: has_forecasts(api), "the forecasts", 300)
        paths, browser = paths_of(demo, api), launch(playwright)
        if folder is None:
            readme_pictures(browser, demo, paths)
            researcher_pictures(browser, demo, paths)
        else:
            fill_lists(demo, api, paths)
            every_page(browser, demo, paths, Path(folder), words)
            demo.close()
            first_run(browser, Path(folder), words)


if __name__ == "__main__":
    main(*sys.argv[1:])
