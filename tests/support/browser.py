import os
import shutil
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from tests.support.deck import PASSWORD
from tests.support.tools import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
# Each window would load its hidden address bar as web pages, which takes more CPU than most tests. This list
# replaces Playwright's own, so it repeats the features that use the network or disturb a test.
DISABLED_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,InitialWebUI,SpareRendererForSitePerProcess,"
    "AimEnabled,HttpsFirstBalancedModeAutoEnable,HttpsUpgrades,LensOverlay,MediaRouter,NetworkTimeServiceQuerying,"
    "OptimizationHints,PreconnectToSearch,AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,"
    "PaintHolding"
)


def launch(playwright):
    """Chromium's headless shell takes a fifth less CPU than the whole browser."""
    found = map(shutil.which, ("chromium-headless-shell", "google-chrome"))
    chromium = os.environ.get("GPUDECK_TEST_CHROMIUM") or next(filter(None, found), None) or program("chromium")
    arguments = [*QUIET, LOOPBACK_ONLY, "--disable-gpu", f"--disable-features={DISABLED_FEATURES}"]
    return playwright.chromium.launch(executable_path=chromium, args=arguments)


def sign_in(page, deck, name, path="/"):
    page.goto(deck.url + path)
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(deck.url + path)


def pause_clock(page):
    now = datetime.now(UTC)
    page.clock.install(time=now - timedelta(hours=1))
    page.clock.pause_at(now)


def advance(page, seconds=3):
    """Runs a page's timers, by default far enough for a refresh, and waits until its htmx requests have ended."""
    page.clock.fast_forward(round(1000 * seconds))
    expect(page.locator(".htmx-request")).to_have_count(0)


def visit(page, address):
    """With a paused clock: htmx starts on a timer."""
    page.goto(address)
    advance(page, 0.01)


def open_menu(row):
    row.get_by_role("button", name="Menu of").click()
    return row.page.locator("#row-menu")


def choose(row, label):
    open_menu(row).get_by_role("menuitem", name=label, exact=True).click()
