"""One Chromium for all these tests, and the application in this process for those that are about the browser alone."""

from contextlib import closing, contextmanager

import pytest
from django.db import connections
from playwright.sync_api import expect, sync_playwright

from tests.support.browser import launch, pause_clock, visit
from tests.support.live_server import LiveServer


@pytest.fixture(scope="package")
def browser():
    """Not for the whole session: Playwright keeps an event loop running in this thread."""
    expect.set_options(timeout=30_000)
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        with closing(launch(playwright)) as running:
            yield running
        connections.close_all()  # under an event loop, Django opens connections of their own


@contextmanager
def checked_page(browser):
    """With cookies of its own. A script's error, or a breach of the content security policy, fails the test."""
    errors = []
    with closing(browser.new_page(viewport={"width": 1360, "height": 700})) as tab:
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield tab
    assert errors == []


@pytest.fixture
def page(browser):
    with checked_page(browser) as tab:
        yield tab


@pytest.fixture
def other_page(browser):
    with checked_page(browser) as tab:
        yield tab


@pytest.fixture
def server(transactional_db):
    with closing(LiveServer()) as running:
        yield running


@pytest.fixture
def open_as(server, page, browse):
    """Opens a page as someone. Its clock is paused, so it refreshes only when the test calls `advance`."""
    pause_clock(page)

    def open_page(role, path, name=None):
        cookies = browse(role, name).cookies.values()
        page.context.add_cookies([{"name": it.key, "value": it.value, "url": server.url} for it in cookies])
        visit(page, server.url + path)

    return open_page
