"""What cannot be undone asks first."""

import re

import pytest

from dashboard.accounts.models import ApiToken
from tests.support.tools import ROOT
from tests.support.web import form_values, words

BUTTON = re.compile(r"<button\b(?P<tag>(?:{%.*?%}|[^>])*)>(?P<label>.*?)</button>", re.DOTALL)
VERBS = "archive|clear|deactivate|decline|delete|join|new link|remove|revoke|unlink|withdraw"
DESTRUCTIVE = re.compile(rf"(?<![a-z])({VERBS}|risky|danger)(?![a-z])", re.IGNORECASE)
# These pages are themselves the question, or lead only to it.
QUESTIONS = ("actions/confirm", "accounts/revoke_tokens", "billing/withdraw", "billing/price_table", "providers/delete")
QUESTIONS += ("reservations/cancel", "reservation_requests/review", "projects/confirm", "projects/settings")
REVERSIBLE = ("withdraw_order",)  # by the button that takes its place


def unasked(source):
    for button in BUTTON.finditer(source):
        tag = button["tag"]
        changes_nothing = "hx-post" not in tag and ("hx-get" in tag or 'type="button"' in tag)
        asks = re.search(r'hx-confirm="[^"]+\?"', tag) and re.search(r'data-consequence="[^"]+"', tag)
        must_ask = DESTRUCTIVE.search(button[0]) or "hx-confirm" in tag
        if must_ask and not (asks or changes_nothing or any(name in tag for name in REVERSIBLE)):
            yield button[0]


def test_every_destructive_button_names_its_question_and_its_consequence():
    files = [file for file in (ROOT / "templates").rglob("*.*") if f"{file.parent.name}/{file.stem}" not in QUESTIONS]
    assert [(file.name, button) for file in files for button in unasked(file.read_text())] == []


@pytest.mark.parametrize(
    "button",
    [
        "<button>Revoke</button>",
        '<button class="risky">Go</button>',
        """<button {% if a > 1 %}hx-post="{% url 'remove_thing' 1 %}"{% endif %}>OK</button>""",
        '<button hx-post="/" hx-confirm="Are you sure?">Delete</button>',
    ],
)
def test_the_search_finds_one_that_does_not(button):
    assert list(unasked(button)) == [button]


def test_revoking_in_djangos_admin_asks(browse, person):
    admin, secret = browse("admin"), ApiToken.issue(person("researcher"), "nightly")
    selection = {"action": "revoke", "_selected_action": ApiToken.objects.get().pk}
    question = admin.post("/admin/accounts/apitoken/", selection)
    assert "nightly" in words(question) and ApiToken.holder(secret)
    admin.post("/admin/accounts/apitoken/", form_values(question) | {"confirmed": "yes"})
    assert ApiToken.holder(secret) is None
