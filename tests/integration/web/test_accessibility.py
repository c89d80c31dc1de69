"""Every page of one demo in a real browser: light on a laptop, dark on a phone."""

from contextlib import closing

import pytest
from axe_playwright_python.sync_playwright import Axe
from django.template.loader import render_to_string
from playwright.sync_api import expect

from dashboard.demo.simulation.workloads import ADMIN, RESEARCHER
from tests.screenshots import SIZES, fill_lists, paths_of
from tests.support.browser import open_menu
from tests.support.demo import Demo

pytestmark = pytest.mark.embedded  # as the demo always is

VISUAL_RULES = ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]  # the rest go by the markup
NEVER_SERIOUS = {"region": {"enabled": False}}  # and slow
DEVICES = (("laptop", "light", {"rules": NEVER_SERIOUS}), ("phone", "dark", {"runOnly": VISUAL_RULES}))
# Contrast is slow to work out, so lists are checked by their first rows, and the top bar and sidebar only once.
REPEATED_PARTS = (
    ":is(tbody tr, .tile, .entries li, .rule, .keys > *):nth-child(n + 7), :nth-child(n + 2) > .opblock-tag-section"
)
# Colours that fade from the other theme are measured at their end.
RUN_AXE = """([context, options]) => new Promise(requestAnimationFrame)
    .then(() => document.getAnimations().forEach(change => change instanceof CSSTransition && change.finish()))
    .then(() => axe.run(context, {...options, resultTypes: ["violations"], preload: false}))
    .then(results => results.violations.filter(rule => ["serious", "critical"].includes(rule.impact)))"""
# Without its version, a refresh brings the whole partial. Gives the ids of the elements that it made anew.
REPLACED_BY_A_REFRESH = """live => new Promise((done) => {
  const before = [...live.querySelectorAll("[id]")];
  const dropVersion = ({ detail }) => delete detail.ctx.request.headers["X-Live-Version"];
  live.addEventListener("htmx:before:request", dropVersion);
  live.addEventListener("htmx:after:settle", ({ target, detail }) => {
    if (target !== live || !detail.newContent.length) return;
    live.removeEventListener("htmx:before:request", dropVersion);
    done(before.filter((old) => !old.isConnected && document.getElementById(old.id)).map((old) => old.id));
  });
  document.dispatchEvent(new Event("changed"));
})"""
DIALOGS = (
    ("training", "Extend"),
    ("training", "Stop"),
    ("queued", "Rerun"),
    ("node", "Drain"),
    ("sweep", "Rerun failed"),
)
TITLES = {"Rerun failed": "Rerun 30 tasks?"}  # of the dialogs that do not repeat their button


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with closing(Demo(tmp_path_factory.mktemp("demo"))) as running:
        running.up("--demo-gpus", "280").wait_for_history()
        with closing(running.api(ADMIN)) as api:
            running.paths = paths_of(running, api)
            fill_lists(running, api, running.paths)
        yield running


class Inspector:
    def __init__(self, page, demo):
        self.page, self.url, self.axe, self.findings = page, demo.url, Axe(), []
        page.on("console", lambda message: self.note(f"console: {message.text}"))
        page.on("request", lambda request: request.url.startswith(f"{self.url}/") or self.note(request.url))

    def note(self, finding):
        self.findings.append(f"{self.page.url.removeprefix(self.url)}: {finding}")

    def open(self, path):
        assert self.page.goto(self.url + path).status == 200, path
        expect(self.page.get_by_text("Reading the log…")).to_have_count(0)
        for live in self.page.locator("#live").all():
            if replaced := live.evaluate(REPLACED_BY_A_REFRESH):
                self.note(f"a refresh replaces {replaced[:5]}")
        if path == "/api/v1/docs":  # with one call unfolded
            self.page.locator(".opblock-post .opblock-summary-path").first.click()
            expect(self.page.get_by_role("button", name="Try it out")).to_be_visible()

    def check(self, part="html"):
        self.page.evaluate(self.axe.axe_script)
        context = {"include": part, "exclude": REPEATED_PARTS + (", header.top, #navigation" if part == "html" else "")}
        for size, theme, options in DEVICES:
            emulate(self.page, size, theme)
            for rule in self.page.evaluate(RUN_AXE, [context, options]):
                self.note(f"{rule['id']} on a {size}: {[node['html'][:120] for node in rule['nodes'][:3]]}")
            if self.page.evaluate("document.documentElement.scrollWidth > innerWidth"):
                self.note(f"scrolls sideways on a {size}")


def emulate(page, size, theme):
    page.set_viewport_size(dict(zip(("width", "height"), SIZES[size], strict=True)))
    page.emulate_media(color_scheme=theme, reduced_motion="reduce")
    # The API reference takes its theme from a script, which hears of the change later than the sheets do.
    follows = "dark => !document.getElementById('swagger-ui') || document.documentElement.matches('.dark-mode') == dark"
    page.wait_for_function(follows, arg=theme == "dark")


def tab_to(page, control):
    for _ in range(30):
        if control.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab does not reach {control}")


def test_every_page_and_dialog_is_accessible_quiet_and_self_contained(demo, page):
    inspector = Inspector(page, demo)
    outage = render_to_string("503.html", {"why": "The database does not answer."})  # error pages share one frame
    page.route("**/outage", lambda route: route.fulfill(body=outage, content_type="text/html"))
    inspector.open("/outage")
    inspector.check()
    page.unroute("**/outage")
    for path in ("/accounts/login/", demo.wall):
        inspector.open(path)
        inspector.check()
    demo.sign_in(page, ADMIN)
    for path in demo.paths.values():
        inspector.open(path)
        inspector.check()
    for name, button in DIALOGS:
        inspector.open(demo.paths[name])
        page.get_by_role("button", name=button, exact=True).first.press("Enter")
        expect(page.locator("#dialog-title")).to_contain_text(TITLES.get(button, button))
        inspector.check("dialog")
    page.keyboard.press("Escape")
    inspector.open("/jobs/")
    expect(open_menu(page.locator("tbody tr").first)).to_contain_text("Details")
    inspector.check("#row-menu")
    page.get_by_label("Search jobs, nodes and people").fill("llama")
    expect(page.locator("#search-results a").first).to_be_visible()
    inspector.check("header.top, #navigation")
    assert not inspector.findings, "\n".join(inspector.findings)


def test_a_researcher_sees_own_jobs_and_free_gpus_without_scrolling(demo, page):
    inspector = Inspector(page, demo)
    demo.sign_in(page, RESEARCHER.name)
    emulate(page, "laptop", "light")
    expect(page.locator("#needs")).to_be_in_viewport(ratio=1)
    expect(page.locator("#my-jobs li").first).to_be_in_viewport(ratio=1)
    expect(page.locator(".pools")).to_be_in_viewport(ratio=1)
    inspector.check()
    assert not inspector.findings, "\n".join(inspector.findings)


def test_a_phone_shows_every_link_and_each_row_s_state_and_buttons(demo, page):
    demo.sign_in(page, ADMIN)
    emulate(page, "phone", "dark")
    for path in ("/jobs/", "/servers/", "/nodes/"):
        page.goto(demo.url + path)
        page.get_by_role("button", name="Menu", exact=True).first.click()
        edges = page.locator("#navigation a, tbody :is(.badge, button)").evaluate_all(
            "found => found.map(element => element.getBoundingClientRect().right)"
        )
        assert len(edges) > 9 and 0 < min(edges) <= max(edges) <= SIZES["phone"][0], path


def test_the_sidebar_stays_narrow_from_page_to_page(demo, page):
    demo.sign_in(page, ADMIN)
    emulate(page, "laptop", "light")
    before = page.locator("main").bounding_box()["width"]
    page.get_by_role("button", name="Narrow sidebar").click()
    page.get_by_role("navigation", name="Main").get_by_role("link", name="Settings").click()
    expect(page.locator("h1")).to_have_text("Settings")
    assert page.locator("main").bounding_box()["width"] > before + 100


def test_a_node_is_found_and_drained_by_keyboard_alone(demo, page):
    demo.sign_in(page, ADMIN)
    emulate(page, "phone", "dark")
    page.keyboard.press("/")
    page.keyboard.type("a100-01")
    expect(page.locator("#search-results a").first).to_contain_text("a100-01")
    page.keyboard.press("ArrowDown")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    drain = page.locator(".heading").get_by_role("button", name="Drain")
    tab_to(page, drain)
    page.keyboard.press("Enter")
    tab_to(page, page.locator("dialog").get_by_label("Reason"))
    page.keyboard.type("Loud fan")
    page.keyboard.press("Enter")
    expect(page.locator("dialog")).to_contain_text("Confirmed")
    page.keyboard.press("Escape")
    expect(drain).to_be_focused()
    expect(page.locator("h1 .badge").first).to_contain_text("Drain")  # its state; an action under way has one too
    expect(page.locator("#live .notice", has_text="Loud fan")).to_be_visible()


def test_slash_searches_from_the_admin_pages_too(demo, page):
    demo.sign_in(page, ADMIN)
    page.goto(demo.url + demo.paths["admin"])
    page.keyboard.press("/")
    page.keyboard.type("a100-01\n")
    expect(page.get_by_role("heading", name="Search: a100-01")).to_be_visible()
