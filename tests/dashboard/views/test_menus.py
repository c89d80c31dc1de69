"""The menus of rows, and the lists that have them."""

import re

import pytest

from fleet.models import Node, Quota
from fleet.providers.base import Ability
from fleet.providers.reports import LogTail
from jobs.models import Job
from tests.dashboard.pages import HTMX
from tests.support.scripted import batch, quota, server
from tests.support.web import words

LONG_ID, LONG_REASON = "team/" + "x" * 80, "It waits. " * 60 + "That is all"


@pytest.fixture(autouse=True)
def site(provider, script, poll):
    script.jobs = [
        batch("b1"),
        batch(LONG_ID, "queued", reason=LONG_REASON),
        server("nb", "running", url="http://hub.invalid/nb"),
    ]
    script.quotas = [quota("vision", project="vision")]
    script.abilities, script.log = {"stop": Ability(), "extend": Ability("It has no time limit.")}, LogTail(text="")
    poll()


def menu(client, item):
    """The labels that can be chosen, and the whole text."""
    response = client.get(f"/{item._meta.model_name}s/{item.pk}/menu/", headers=HTMX)
    return re.findall(r'role="menuitem"(?! aria-disabled)[^>]*>([^<]+)', response.text), words(response)


def test_a_menu_has_what_its_reader_may_do_and_says_why_not_the_rest(browse):
    job = Job.objects.get(native_id="b1")
    chosen, text = menu(browse("researcher", "alice"), job)
    assert chosen == ["Details", "Log", "Stop"] and text.endswith("Extend It has no time limit.")
    chosen, text = menu(browse("researcher", "bob"), job)
    assert chosen == ["Details"] and "Extend Stop Only its owner or an operator" in text
    assert menu(browse("viewer"), job) == (["Details"], "b1 Details")
    assert menu(browse("operator"), Job.objects.get(native_id="nb"))[0] == ["Open", "Details", "Log", "Stop"]


def test_nodes_and_quotas_have_menus_too(browse):
    node = Node.objects.get(name="gpu01")
    assert menu(browse("operator"), node)[0] == ["Details", "Jobs that ran here", "Drain"]
    assert "Only operators" in menu(browse("researcher"), node)[1]
    assert menu(browse("viewer"), Quota.objects.get(key="vision"))[0] == ["Jobs of vision"]


@pytest.mark.parametrize("path", ["/jobs/", "/servers/", "/nodes/", "/quotas/"])
def test_a_row_has_one_button_and_is_the_same_for_everyone_of_a_role(path, browse):
    def rows(name):
        page = browse("researcher", name).get(path).text
        return re.findall(r"<tr id=.*?</tr>", re.sub(r"(<time[^>]*>)[^<]*", r"\1", page), re.S)

    owner = rows("alice")
    assert owner == rows("bob") and {row.count("<button") for row in owner} == {1}


def test_ids_and_reasons_are_whole(browse):
    Job.objects.filter(native_id=LONG_ID).update(name="long")
    text = words(browse("viewer").get("/jobs/"))
    assert LONG_ID in text and LONG_REASON in text
