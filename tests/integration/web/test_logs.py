"""The log card in Chromium, against `gpudeck up` and a stand-in mswarm node."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.standins.mswarm import MswarmNode
from tests.support.browser import sign_in

pytestmark = pytest.mark.embedded  # the database is not its subject

GAP = "element => element.scrollHeight - element.scrollTop - element.clientHeight"
WATCH = """document.addEventListener("htmx:beforeRequest", (event) => {
  if (event.detail.elt.id === "log-text") document.body.dataset.held = event.defaultPrevented;
})"""


def test_a_log_is_followed_searched_and_downloaded(deck, page):
    with closing(MswarmNode()) as node:

        def write(first, last):
            node.emit("render", "stdout", "\n".join(f"\x1b[32mstep {number}\x1b[0m" for number in range(first, last)))

        write(0, 200)
        deck.apply(box=node.settings(kind="mswarm"))
        deck.add_user("op", "operator")
        sign_in(page, deck.up(), "op", "/jobs/")
        page.get_by_role("row").filter(has_text="render").get_by_role("link").first.click()
        card, lines = page.locator("#log"), page.locator("#log-lines")
        expect(lines).to_contain_text("step 198\nstep 199")
        write(200, 250)
        expect(lines).to_contain_text("step 249")
        assert lines.evaluate(GAP) < 2

        lines.evaluate("element => element.scrollTop = 100")
        node.fault = lambda request: (503, {})
        expect(card).to_contain_text("could not be read")
        expect(lines).to_contain_text("step 249")
        node.fault = None
        write(250, 2100)
        expect(card).to_contain_text("The log is cut")
        assert lines.evaluate("element => element.scrollTop") == 100

        # More lines would now push those being read away, so none are asked for.
        write(2100, 2200)
        page.evaluate(WATCH)
        expect(page.locator("body")).to_have_attribute("data-held", "true")
        assert lines.inner_text().startswith("step 100\n")

        card.get_by_role("searchbox").fill("STEP 219")
        expect(card).to_contain_text("11 lines of 2,200")
        with page.expect_download() as download:
            card.get_by_role("button", name="Download").click()
        assert download.value.path().read_text().splitlines() == [f"step {number}" for number in range(2200)]
