"""The wall in Chromium: against `gpudeck up`, and against the application behind a proxy that misbehaves."""

import re
from datetime import UTC, datetime

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from dashboard.wall import views
from dashboard.wall.models import Display
from tests.dashboard.wall.fleets import make_fleet
from tests.support.browser import sign_in
from tests.support.fake_slurm import job
from tests.support.live_server import overflowing, refresh
from tests.support.tools import wait_for

pytestmark = pytest.mark.embedded  # the database is not its subject

SIZES = [(1920, 1080), (3840, 2160), (1080, 1920)]
HTML = {"Content-Type": "text/html"}


def refresh_until(page, condition):
    """Has the wall ask again and again, in place of waiting for its own refreshes."""
    wait_for(lambda: refresh(page) or condition(), "the wall to change")


def serious_findings(page):
    violations = Axe().run(page).response["violations"]
    return [(item["id"], item["nodes"][0]["html"]) for item in violations if item["impact"] in ("serious", "critical")]


def test_outage_recovery_hidden_names_and_revocation(slurm, deck, page, other_page):
    """A viewer's list of jobs goes through the same outages."""
    deck.add_user("val", "viewer")
    deck.apply(hpc=slurm.settings(interval=1))
    panels = ["--panel", "free", "--panel", "jobs"]
    named = deck.run("display", "add", "Office", *panels).stdout
    assert re.fullmatch(r"/wall/[\w-]+/\n", named)
    hidden = deck.run("display", "add", "Lobby", *panels, "--hide-names").stdout.strip()
    page.goto(deck.up().url + named.strip())
    expect(page.get_by_text("alice")).to_be_visible()

    page.goto(deck.url + hidden)
    page.evaluate("window.neverReloaded = true")
    totals, banner = page.locator(".totals"), page.get_by_role("alert")
    expect(totals).to_contain_text("6 of 8 free")
    expect(page.get_by_text("Batch job")).to_be_visible()

    sign_in(other_page, deck, "val", "/jobs/")
    row, stale, lost = (other_page.get_by_text(text) for text in ("train-1", "hpc is stale", "Connection lost"))
    expect(row).to_be_visible()

    token, slurm.token = slurm.token, "another"
    expect(banner).to_contain_text(re.compile(r"No update since .*\d:\d\d.*from hpc", re.S))
    expect(totals).to_contain_text("\N{EN DASH} of 8 free")
    expect(stale).to_be_visible()
    expect(row).to_be_visible()
    slurm.token = token
    expect(banner).to_have_count(0)
    expect(stale).to_be_hidden()

    deck.stop()
    refresh_until(page, banner.is_visible)
    expect(banner).to_contain_text(re.compile(r"No update since .*\d:\d\d.*server cannot be reached", re.S))
    expect(totals).to_contain_text("1 running")
    expect(lost).to_be_visible()
    expect(row).to_be_visible()
    slurm.jobs.append(job(2, first=2))
    deck.up()
    expect(totals).to_contain_text("2 running")
    expect(banner).to_have_count(0)
    expect(other_page.get_by_text("train-2")).to_be_visible()
    expect(lost).to_be_hidden()
    assert not re.search("alice|train-|vision", page.content())

    deck.run("display", "revoke", "Lobby")
    refresh(page)
    expect(page.get_by_text("This link is not valid")).to_be_visible()
    assert not re.search("Lobby|running|A100", page.content())
    assert page.evaluate("window.neverReloaded") and page.context.cookies() == []
    assert [line.split()[0] for line in deck.run("display", "list").stdout.splitlines()] == ["revoked", "active"]


@pytest.mark.parametrize("gpus", [4, 16_000])
def test_it_fits_every_screen(gpus, server, page):
    provider, messages = make_fleet(gpus), []
    page.on("console", lambda message: messages.append(message.text))
    page.clock.install()
    paths = [Display.add("W" * 60, rotate_seconds=600), Display.add("All at once", rotate_seconds=0, theme="light")]
    for stale in (0, 1):  # the banner takes room
        provider.feeds.update(failures=stale)
        for path in paths:
            page.goto(server.url + path)
            headings = set()
            for _ in range(page.locator(".screen").count()):
                for width, height in SIZES:
                    page.set_viewport_size({"width": width, "height": height})
                    page.evaluate("dispatchEvent(new Event('resize'))")
                    assert overflowing(page) == [], (width, height, path == paths[0], stale)
                headings |= set(page.locator("h2:visible").all_inner_texts())
                if page.locator(".waiting").is_visible():
                    more = re.sub(r"\D", "", page.locator(".waiting .more").text_content())
                    assert page.locator(".waiting li:visible").count() + int(more or 0) == gpus * 5 // 8
                if gpus == 4 and stale == (path == paths[0]):
                    assert serious_findings(page) == []
                with page.expect_response(server.url + path):
                    page.clock.fast_forward(600_000)
                expect(page.locator("#outage")).to_be_hidden()
            assert len(headings) == 9  # it rotated through them all
    assert messages == []
    assert all("/static/css/typeface.css" in referer for referer in server.referers)  # never the secret address


def test_a_proxy_that_errs_or_hangs_and_a_wrong_clock(server, page):
    make_fleet(4)
    page.clock.install(time=datetime(2001, 1, 1, tzinfo=UTC))
    path = Display.add("Lobby")
    page.goto(server.url + path)
    outage = page.locator("#outage")
    expect(page.locator("#age")).to_have_text(re.compile(r"Data from \d+ s ago"))

    cut = {"X-Wall-Version": "new", "X-Wall-Release": views.release(), "X-Wall-Now": "1"}
    for answer in (
        ("502 Bad Gateway", HTML, b"<h1>Proxy</h1>"),
        ("404 Not Found", HTML, b"<h1>Proxy</h1>"),
        ("200 OK", HTML, b"<div>Proxy</div>"),
        ("302 Found", {"Location": "/accounts/login/"}, b""),
        ("200 OK", HTML | cut, b"<div>Prox"),
    ):
        server.intercept = lambda environ, answer=answer: answer
        refresh_until(page, outage.is_visible)
        assert "of 4 free" in page.inner_text("main") and "Prox" not in page.content() and overflowing(page) == []
        server.intercept = lambda environ: None
        refresh_until(page, outage.is_hidden)

    hung = []
    server.intercept = lambda environ: hung.append(1) or (server.closing.wait() and ("504 Timeout", HTML, b""))
    refresh_until(page, lambda: hung)
    page.clock.set_system_time(datetime(2050, 1, 1, tzinfo=UTC))
    page.clock.fast_forward(16_000)
    expect(outage).to_contain_text(re.compile(r"This picture is \d\d s old"))
    server.intercept = lambda environ: None
    refresh_until(page, outage.is_hidden)


def test_it_reloads_after_an_upgrade_and_survives_a_server_that_is_down_just_then(server, page, monkeypatch):
    make_fleet(4)
    page.goto(server.url + Display.add("Lobby"))
    page.evaluate("window.oldPage = true")
    down = ("502 Bad Gateway", HTML, b"<h1>Proxy</h1>")
    server.intercept = lambda environ: "wall.js" in environ["PATH_INFO"] and down
    monkeypatch.setattr(views, "release", lambda: "next")
    refresh_until(page, page.locator("#outage").is_visible)
    assert page.evaluate("window.oldPage")

    asked = []

    def dies_after_the_last_file(environ):
        dead = any("wall.js" in path for path in asked)
        asked.append(environ["PATH_INFO"])
        return dead and down

    server.intercept = dies_after_the_last_file
    refresh(page)
    page.wait_for_url("**?release=next")
    assert not page.evaluate("window.oldPage")
    refresh_until(page, page.locator("#outage").is_visible)
    expect(page.locator(".totals")).to_contain_text("of 4 free")
    server.intercept = lambda environ: None
    refresh_until(page, page.locator("#outage").is_hidden)
