"""The log card in Chromium, against a stand-in mswarm node."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from fleet.models import ChangeCounter
from jobs.logs import cached_tails
from jobs.models import Job
from tests.standins.mswarm import MswarmNode
from tests.support.browser import advance

pytestmark = pytest.mark.embedded  # the database is not its subject

GAP = "element => element.scrollHeight - element.scrollTop - element.clientHeight"


@pytest.fixture
def node():
    with closing(MswarmNode()) as running:
        yield running


def test_a_log_is_followed_searched_and_downloaded(open_as, node, add_provider, poll, page):
    def write(first, last):
        node.emit("render", "stdout", "\n".join(f"\x1b[32mstep {number}\x1b[0m" for number in range(first, last)))

    def refresh():
        """The page around the log changes each time, too."""
        cached_tails.clear()
        Job.objects.filter(pk=job.pk).update(project=(project := f"project-{next(numbers)}"))
        ChangeCounter.bump("jobs")
        asked.clear()
        advance(page)
        expect(page.locator("#live")).to_contain_text(project)

    write(0, 200)
    add_provider(node.settings(interval=3600), "box", "mswarm")
    poll("jobs")
    job, asked, numbers = Job.objects.get(native_id="render"), [], iter(range(100))
    page.on("request", lambda request: "/log/" in request.url and asked.append(request.url))
    open_as("operator", f"/jobs/{job.pk}/")
    card, lines = page.locator("#log"), page.locator("#log-lines")
    expect(lines).to_contain_text("step 198\nstep 199")
    assert lines.evaluate(GAP) < 2

    # New text would drop a selection, so none is asked for.
    write(200, 250)
    lines.evaluate("element => getSelection().selectAllChildren(element)")
    refresh()
    assert asked == [] and page.evaluate("String(getSelection())").endswith("step 199")
    page.evaluate("getSelection().empty()")
    refresh()
    expect(lines).to_contain_text("step 249")
    assert lines.evaluate(GAP) < 2

    lines.evaluate("element => element.scrollTop = 100")
    node.fault = lambda request: (503, {})
    refresh()
    expect(card).to_contain_text("could not be read")
    expect(lines).to_contain_text("step 249")
    expect(lines).to_be_visible()
    node.fault = None
    write(250, 2100)
    refresh()
    expect(card).to_contain_text("The log is cut")
    assert lines.evaluate("element => element.scrollTop") == 100

    # More lines would now push those being read away, so none are asked for.
    write(2100, 2200)
    refresh()
    assert asked == [] and lines.inner_text().startswith("step 100\n")

    card.get_by_role("searchbox").fill("STEP 219")
    advance(page, 0.3)
    expect(card).to_contain_text("11 lines of 2,200")
    refresh()
    assert "q=STEP" in asked[0]
    expect(card.get_by_role("searchbox")).to_be_focused()
    with page.expect_download() as download:
        card.get_by_role("button", name="Download").click()
    assert download.value.path().read_text().splitlines() == [f"step {number}" for number in range(2200)]
