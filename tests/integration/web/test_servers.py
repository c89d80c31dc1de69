"""In Chromium, against `gpudeck up` and a real JupyterHub."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.browser import choose, open_menu, sign_in
from tests.support.deck import Deck


@pytest.fixture(scope="module")
def deck(tmp_path_factory, migrated, hub_server):
    with closing(Deck(tmp_path_factory.mktemp("deck"), like=migrated)) as shared:
        shared.apply(hub=hub_server.settings(kind="jupyterhub", interval=2))
        shared.add_user("op", "operator")
        yield shared.up()


@pytest.fixture
def hub(hub_lab, deck, page):
    """The lab, with an operator on the servers page."""
    sign_in(page, deck, "op", "/servers/")
    expect(row_of(page, "train")).to_contain_text("Running")
    page.evaluate("window.neverReloaded = true")
    yield hub_lab
    assert page.evaluate("window.neverReloaded")


def row_of(page, name):
    return page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))


def card_of(page, name):
    return page.locator("#starts > section").filter(has=page.get_by_role("link", name=name, exact=True))


def act(page, row, verb, warning):
    choose(row, verb)
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(warning)
    dialog.get_by_role("button", name=verb, exact=True).dblclick()
    expect(dialog.get_by_text("Confirmed")).to_be_visible()
    dialog.get_by_role("button", name="Close").click()


def test_a_slow_start_advances_to_ready(hub, page):
    hub.spawn("ivan", "notebook", gpus=2, delay=20)
    card = card_of(page, "notebook")
    expect(card).to_contain_text("2 GPUs")
    expect(card.get_by_role("listitem").filter(has_text="Waiting for a GPU node")).to_be_visible()
    bar = card.get_by_role("progressbar")
    early = int(bar.get_attribute("value"))
    expect(card.get_by_role("listitem").filter(has_text="Pulling the image")).to_be_visible()
    assert 20 <= early < int(bar.get_attribute("value"))
    expect(card.get_by_text("Server requested")).to_have_count(1)

    row = row_of(page, "notebook")
    expect(row).to_contain_text("Running")
    expect(card).to_have_count(0)
    expect(open_menu(row).get_by_role("menuitem", name="Open")).to_have_attribute(
        "href", f"{hub.url}/user/ivan/notebook/"
    )


def test_a_failed_start_says_why_and_a_server_is_restarted_and_stopped(hub, page):
    first = hub.spawn("judy", "work", gpus=1, profile="small", delay=8)
    expect(row_of(page, "broken")).to_contain_text(re.compile(r"Failed.*no node has 8 free GPUs", re.S))
    hub.spawn("judy", "doomed", delay=4, fail="the image <b>cuda</b> does not exist")
    expect(row_of(page, "doomed")).to_contain_text(re.compile(r"Failed.*the image <b>cuda</b> does not exist", re.S))

    row = row_of(page, "work")
    expect(row).to_contain_text("Running")
    act(page, row, "Restart", "unsaved work is lost")
    expect(card_of(page, "work")).to_be_visible()
    second = hub.wait("judy", "work", "ready")
    assert second["started"] > first["started"]
    expect(row).to_contain_text("Running")

    act(page, row, "Stop", "unsaved work is lost")
    assert hub.show("judy", "work")["stopped"]
    expect(row).to_contain_text("Stopped")

    act(page, row, "Start again", "profile small, 1 GPU")
    expect(card_of(page, "work")).to_be_visible()
    assert hub.show("judy", "work")["user_options"] == first["user_options"]
