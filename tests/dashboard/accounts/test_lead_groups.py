"""Groups of single sign-on that name the leads of a project."""

import pytest

from dashboard.accounts.sso import NotAdmitted, admit
from dashboard.runtime.environment import oidc
from fleet.models import AuditEntry, ChangeCounter, SignOnGroup
from fleet.sign_on_groups import MAX_GROUPS
from tests.dashboard.accounts.test_sso import ALICE, BASE
from tests.support.projects import state_project

pytestmark = pytest.mark.both_databases


@pytest.fixture
def sign_in(monkeypatch, db):
    for name, value in BASE.items():
        monkeypatch.setenv(f"GPUDECK_OIDC_{name}", value)
    state_project("vision", lead_groups=["vision-pi"])
    return lambda *groups: admit(oidc(), ALICE | {"groups": list(groups)})


def led(person):
    return [project.name for project in person.as_actor().led_projects]


def test_each_sign_in_decides_and_only_a_change_of_leads_redraws_pages(sign_in):
    assert led(sign_in("lab", "Vision-PI")) == []
    assert led(sign_in("lab", "vision-pi")) == ["vision"]
    versions = ChangeCounter.current()
    sign_in("lab", "vision-pi", "choir")
    assert {topic: ChangeCounter.current()[topic] for topic in ("providers", "projects")}.items() <= versions.items()
    assert led(sign_in("lab")) == []
    changes = [change for entry in AuditEntry.objects.filter(source="sso").order_by("pk") for change in entry.changes]
    assert [change[1:] for change in changes if "lead" in change[0]] == [[None, ["vision-pi"]], [["vision-pi"], None]]


def test_a_group_that_an_admin_names_later_needs_no_new_sign_in(sign_in):
    person = sign_in("lab", "audio-pi")
    state_project("audio", lead_groups=["audio-pi"])
    assert led(person) == ["audio"]


def test_a_group_that_leads_gives_no_role(sign_in):
    person = sign_in("lab", "vision-pi")
    with pytest.raises(NotAdmitted):
        sign_in("vision-pi")
    assert led(person) == [] and not SignOnGroup.objects.exists()


@pytest.mark.parametrize(("field", "value"), [("uses_sso", False), ("sso_subject", None), ("is_active", False)])
def test_groups_go_with_the_identity(sign_in, field, value):
    person = sign_in("lab", "vision-pi")
    setattr(person, field, value)
    person.save()
    assert led(person) == [] and not SignOnGroup.objects.exists()


def test_groups_are_bounded_and_never_repaired(sign_in):
    odd = ["vision-pi\x00", "vision-pi\n", "\ud800", "", "v" * 256]
    assert led(sign_in("lab", *odd)) == [] and SignOnGroup.objects.get().name == "lab"
    assert led(sign_in("lab", *(f"a{n}" for n in range(MAX_GROUPS + 5)), "vision-pi")) == ["vision"]
    assert SignOnGroup.objects.count() == MAX_GROUPS
