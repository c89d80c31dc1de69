"""A form that was opened before someone else's change."""

import pytest

from dashboard.accounts.models import ApiToken, User
from dashboard.alerts.models import Destination, Preference, rules_by_kind
from dashboard.reclaim.models import Policy
from dashboard.views import providers as provider_views
from dashboard.wall.models import Display
from fleet import config, encryption
from fleet.models import GpuSpelling, Identity, Provider
from jobs.usage.models import Budget
from tests.dashboard.pages import HTMX
from tests.support.web import form_values, words

ROWS = {
    "person": ("/accounts/people/{}/", lambda hpc: User.objects.create(username="bob", role="operator")),
    "person in admin": ("/admin/accounts/user/{}/change/", lambda hpc: User.objects.create(username="bob")),
    "token in admin": (
        "/admin/accounts/apitoken/{}/change/",
        lambda hpc: ApiToken.objects.create(user=User.objects.create(username="bob")),
    ),
    "display": ("/displays/{}/", lambda hpc: Display.objects.create(name="Lobby", panels=["free"])),
    "destination": ("/alerts/destinations/{}/", lambda hpc: Destination.objects.create(name="chat")),
    "policy": ("/alerts/reclaim/{}/", lambda hpc: Policy.objects.create(provider=hpc, mode="enforce")),
    "budget": ("/budgets/{}/", lambda hpc: Budget.objects.create(project="vision", gpu_hours=10)),
    "mapping": ("/gpu-models/map/?spelling=big", lambda hpc: GpuSpelling.objects.create(spelling="big", name="T4")),
}


@pytest.fixture
def admin(browse):
    return browse("admin")


@pytest.mark.parametrize(
    ("kind", "since", "typed"),
    [
        ("person", {"role": "viewer"}, {"first_name": "Bob"}),
        ("person", {"is_active": False}, {"first_name": "Bob"}),
        ("person in admin", {"is_active": False, "role": "researcher"}, {"first_name": "Bob"}),
        ("token in admin", {"expires_at": "2031-02-03 04:05:06+00:00"}, {"name": "ci"}),
        ("display", {"names": "hide", "panels": ["jobs"]}, {"name": "Hall"}),
        ("destination", {"enabled": False}, {"name": "room"}),
        ("policy", {"mode": "off", "exempt_owners": ["a", "b"], "snooze": 90}, {"stops_per_hour": 7}),
        ("budget", {"gpu_hours": 20.0}, {"period": "week"}),
        ("mapping", {"memory_gib": 16}, {"name": "L4"}),
    ],
)
def test_both_changes_are_kept(kind, since, typed, admin, provider):
    address, make = ROWS[kind]
    row = make(provider)
    opened = form_values(admin.get(address := address.format(row.pk)))
    type(row).objects.filter(pk=row.pk).update(**since)
    response = admin.post(address, opened | typed)
    assert response.status_code == 302, words(response)
    row.refresh_from_db()
    assert {name: str(getattr(row, name)) for name in since | typed} == {
        name: str(value) for name, value in (since | typed).items()
    }


def test_two_changes_to_one_field_wait_for_a_second_save(admin):
    bob = User.objects.create(username="bob", role="researcher")
    opened = form_values(admin.get(address := f"/accounts/people/{bob.pk}/"))
    User.objects.filter(pk=bob.pk).update(role="viewer", last_name="Ng")
    refused = admin.post(address, opened | {"role": "operator", "first_name": "Bob"})
    assert "changed to “Viewer” after you opened the form" in words(refused)
    assert User.objects.filter(role="viewer", first_name="").exists()
    admin.post(address, form_values(refused))
    assert User.objects.filter(role="operator", first_name="Bob", last_name="Ng").exists()


def test_ticks_are_merged_one_by_one(admin):
    display = Display.objects.create(name="Lobby", panels=["free", "grid"])
    opened = form_values(admin.get(address := f"/displays/{display.pk}/"))
    Display.objects.update(panels=["grid", "use"])
    saved = admin.post(address, opened | {"panels": ["free", "jobs"]}, follow=True)
    assert set(Display.objects.get().panels) == {"jobs", "use"}
    assert "is kept: Panels." in words(saved)


def test_rules_and_subscriptions(admin, person):
    rules = form_values(admin.get("/alerts/rules/"))
    admin.post("/alerts/rules/", {name: value for name, value in rules.items() if name != "idle-enabled"})
    admin.post("/alerts/rules/", {name: value for name, value in rules.items() if name != "quota-enabled"})
    assert {"idle", "quota"} <= {name for name, rule in rules_by_kind().items() if not rule.enabled}

    admin.post("/alerts/notifications/choices/", {"topic": ["quota"]})
    opened = form_values(admin.get("/alerts/notifications/"))
    admin.post("/alerts/notifications/choices/", opened | {"topic": []})
    admin.post("/alerts/notifications/choices/", opened | {"topic": ["quota", "idle"]})
    assert [name for name, chosen in Preference.objects.get().choices.items() if chosen] == ["idle"]


@pytest.mark.parametrize("since", ["renamed", "unlinked", "linked"])
def test_linked_names_in_djangos_admin(since, admin, provider):
    bob = User.objects.create(username="bob")
    links = Identity.objects.filter(user=bob)
    Identity.objects.create(user=bob, provider=provider, username="b")
    opened = form_values(admin.get(address := f"/admin/accounts/user/{bob.pk}/change/"))
    if since == "linked":
        Identity.objects.create(user=bob, provider=provider, username="c")
    else:
        links.update(username="c") if since == "renamed" else links.delete()
    before = list(links.values())
    response = admin.post(address, opened | {"first_name": "Bob"})
    assert response.status_code == 302, words(response)
    assert (list(links.values()), User.objects.get(pk=bob.pk).first_name) == (before, "Bob")


def test_a_rename_is_not_undone(admin, provider):
    opened = form_values(admin.get(address := f"/providers/{provider.pk}/rename/"))
    config.rename_provider(provider, "new")
    admin.post(address, opened)
    assert Provider.objects.get().name == "new"


def test_a_provider_stays_paused_through_a_test_and_a_save(admin, provider):
    typed = form_values(admin.get(address := f"/providers/{provider.pk}/")) | {"interval": "45"}
    config.set_paused(provider, True)
    tested = admin.post(address, typed | {"test": "1"}, headers=HTMX)
    assert "kept so: Paused" in words(tested)
    admin.post(address, typed | form_values(tested), headers=HTMX)
    provider.refresh_from_db()
    assert (provider.paused, provider.settings["interval"]) == (True, 45)


def test_a_pause_during_the_save_is_kept(admin, provider, monkeypatch):
    typed = form_values(admin.get(address := f"/providers/{provider.pk}/")) | {"interval": "45"}
    monkeypatch.setattr(provider_views, "_new_twins", lambda form: config.set_paused(provider, True) or [])
    admin.post(address, typed)
    provider.refresh_from_db()
    assert (provider.paused, provider.settings["interval"]) == (True, 45)


def test_a_typed_secret_does_not_follow_an_address_that_was_changed_since(admin, provider):
    typed = form_values(admin.get(address := f"/providers/{provider.pk}/")) | {"token": "for-the-old-address"}
    Provider.objects.update(settings=provider.settings | {"url": f"{provider.settings['url']}/other"})
    assert "/other” after you opened the form" in words(admin.post(address, typed, headers=HTMX))
    assert encryption.decrypt(Provider.objects.get().secrets) != {"token": "for-the-old-address"}


@pytest.mark.parametrize("damaged", ["", "role", "::: role:zz \x00"])
def test_without_readable_digests_nothing_is_replaced_unasked(damaged, admin):
    bob = User.objects.create(username="bob", role="viewer")
    response = admin.post(f"/accounts/people/{bob.pk}/", {"role": "admin", "opened_with": damaged})
    assert "Save again" in words(response)
