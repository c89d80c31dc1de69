"""What an audit entry says, who may read it, and how long it lasts."""

from datetime import datetime, timedelta

import pytest
from django.contrib.auth.hashers import MD5PasswordHasher
from django.utils import timezone

from dashboard.accounts.models import ApiToken, SetupLink, User
from dashboard.alerts.models import Alert
from dashboard.cli import accounts as people
from dashboard.cli import displays
from dashboard.ops.settings_history import record_settings
from dashboard.reclaim.models import Policy
from dashboard.tasks import prune
from dashboard.wall.models import Display
from fleet import audit
from fleet.models import AuditEntry, Fault
from jobs.models import Job
from jobs.usage.models import Budget
from tests.support.deck import PASSWORD
from tests.support.ports import free_port
from tests.support.readings import card
from tests.support.web import form_values, words

NOWHERE = f"127.0.0.1:{free_port()}"
PRICE = {"model": "h100", "per_hour": "2.4", "currency": "EUR"}


def last():
    entry = AuditEntry.objects.latest("pk")
    return entry.verb, entry.target_label, entry.changes


def test_an_entry_says_who_when_through_what_and_from_what_to_what(provider, browse, api_of):
    admin, api = browse("admin", "ada"), api_of("admin", "ada")
    address = f"/providers/{provider.pk}/"
    admin.post(address, form_values(admin.get(address)) | {"interval": "45", "token": "a-new-token"})
    entry = api.items("audit")[0]
    assert abs(timezone.now() - datetime.fromisoformat(entry.pop("at"))) < timedelta(hours=1)
    assert {change["field"]: (change["before"], change["after"]) for change in entry.pop("changes")} == {
        "token": ("(hidden)", "(replaced)"),
        "interval": (provider.settings.get("interval"), 45),
    }
    assert entry == {
        "id": AuditEntry.objects.latest("pk").pk,
        "actor": "ada",
        "source": "web",
        "verb": "change",
        "verb_label": "Change",
        "reason": "",
        "action": None,
        "target_type": "provider",
        "target_id": provider.pk,
        "target_label": "hpc",
        "provider": "hpc",
    }
    assert "ada through a page Change hpc Provider Token: (hidden) → (replaced)" in words(admin.get("/actions/"))


def test_saving_what_is_there_already_leaves_no_entry(provider, browse):
    admin, policy = browse("admin"), Policy.objects.create(provider=provider)
    count = AuditEntry.objects.count()
    for address in (f"/providers/{provider.pk}/", "/alerts/rules/", f"/alerts/reclaim/{policy.pk}/"):
        assert admin.post(address, form_values(admin.get(address))).status_code == 302
    admin.post(f"/providers/{provider.pk}/resume/")
    assert AuditEntry.objects.count() == count


def test_signing_in_is_no_change_even_when_it_strengthens_the_hash(client, db):
    weak = MD5PasswordHasher().encode(PASSWORD, "short")
    User.objects.create(username="ada", password=weak)
    assert client.post("/accounts/login/", {"username": "ada", "password": PASSWORD}).status_code == 302
    assert User.objects.get().password != weak
    assert [entry.verb for entry in AuditEntry.objects.all()] == ["add"]


def test_the_first_admin_adds_themselves(client, db):
    client.post(
        f"/accounts/setup/{SetupLink.issue()}/", {"username": "ada", "password1": PASSWORD, "password2": PASSWORD}
    )
    entry = AuditEntry.objects.get()
    assert (entry.actor, entry.source, entry.verb) == ("ada", "web", "add") and ["role", None, "admin"] in entry.changes


@pytest.mark.both_databases
def test_actions_and_changes_are_one_list_that_can_be_searched(provider, browse, api_of, work):
    admin, api = browse("admin", "ada"), api_of("admin", "ada")
    since = timezone.now().isoformat().replace("+", "%2B")
    admin.post("/prices/add/", form_values(admin.post("/prices/add/", PRICE | {"model": "Größe<b>"})))
    action = work(api.ask(1, "extend", {"minutes": 5, "reason": "deadline"}))
    admin.post(f"/providers/{provider.pk}/pause/")

    def verbs(query):
        page = admin.get(f"/actions/?{query}").context["page"]
        found = [entry["verb"] for entry in api.items(f"audit?{query}")]
        assert [entry.verb for entry in page.rows] == found
        return found

    assert verbs("actor=ada") == ["pause", "extend", "add"]
    assert verbs("q=deadline") == verbs("state=confirmed") == verbs("source=api") == verbs("verb=extend") == ["extend"]
    assert verbs("target_type=price") == verbs("q=größe") == verbs("q=2.4") == ["add"]
    assert verbs("provider=hpc&actor=ada") == ["pause", "extend"]
    assert verbs("q=before") == verbs("q=%25") == []
    assert (
        len(api.items(f"audit?since={since}"))
        == 3
        == AuditEntry.objects.count() - len(api.items(f"audit?until={since}"))
    )
    assert api.items("audit?verb=extend")[0]["action"] == api.get(f"actions/{action.pk}")
    assert [item["id"] for item in api.items("actions")] == [action.pk]
    assert "<b>" not in admin.get("/actions/?target_type=price").text


def test_an_open_page_gets_a_new_entry(provider, browse):
    admin = browse("admin")
    version = admin.get("/actions/", headers={"HX-Request": "true"})["X-Live-Version"]
    admin.post("/prices/add/", form_values(admin.post("/prices/add/", PRICE)))
    assert "the price of h100" in admin.get("/actions/", headers={"HX-Request": "true", "X-Live-Version": version}).text


@pytest.mark.parametrize(
    ("role", "name", "private", "seen"),
    [
        ("viewer", "vic", False, {"fault", "job 1", "job 2"}),
        ("viewer", "vic", True, {"fault"}),
        ("researcher", "alice", False, {"fault", "job 1", "job 2", "request", "budget"}),
        ("researcher", "alice", True, {"fault", "job 1", "request", "budget"}),
        ("operator", "otto", True, {"fault", "job 1", "job 2", "request", "alert", "policy"}),
        (
            "admin",
            "ada",
            True,
            {"fault", "job 1", "job 2", "request", "alert", "policy", "budget", "provider", "display"},
        ),
    ],
)
def test_roles_and_privacy(role, name, private, seen, provider, slurm, poll, measure, browse, api_of, person, settings):
    slurm.jobs.append(slurm.jobs[0] | {"job_id": 2, "user_name": "zelda"})
    poll("jobs")
    measure({"gpu01": [card(0, xid=48)]})
    admin, api, now = browse("admin", "boss"), api_of("admin", "boss"), timezone.now()
    alert = Alert.objects.create(kind="idle", severity="warning", title="zelda idles", seen_at=now, raised_at=now)
    admin.post("/alerts/reclaim/add/", form_values(admin.get("/alerts/reclaim/add/")) | {"provider": provider.pk})
    admin.post("/budgets/add/", {"user": person("researcher", "alice").pk, "gpu_hours": 5, "period": "day"})
    Display.add("Lobby")
    api.post(f"faults/{Fault.objects.get().pk}/clear")
    api.post(f"alerts/{alert.pk}/silence", {"minutes": 5})
    api_of("researcher", "alice").ask(1, "request_extension", {"minutes": 5, "reason": "paper"})
    for job in Job.objects.all():
        api.post(f"jobs/{job.pk}/keep", {})
        api.post(f"jobs/{job.pk}/stop", {})
    settings.PRIVATE_JOBS = private
    entries = api_of(role, name).items("audit")
    about = [(entry["target_type"], entry["target_label"]) for entry in entries]
    others = [f"job {label[0]}" if kind == "job" else kind for kind, label in about if kind not in ("person", "token")]
    assert set(others) == seen and others.count("job 1") in (0, 2)
    accounts = {label.split()[-1] for kind, label in about if kind in ("person", "token")}
    assert accounts == ({"ada", "alice", "boss"} if role == "admin" else {name})
    assert [row.pk for row in browse(role, name).get("/actions/").context["page"].rows] == [e["id"] for e in entries]


def test_an_entry_outlives_its_target_and_its_person_until_the_retention_ends(browse, person, settings):
    ada, boss = browse("admin", "ada"), browse("admin", "boss")
    ada.post(
        "/displays/add/",
        {
            "name": "Hall",
            "all_providers": "on",
            "panels": "free",
            "rotate_seconds": 0,
            "theme": "dark",
            "names": "hide",
        },
    )
    ada.post(f"/displays/{Display.objects.get().pk}/delete/")
    assert ada.post(f"/admin/accounts/user/{person('admin', 'ada').pk}/delete/", {"post": "yes"}).status_code == 302
    page = words(boss.get("/actions/?actor=ada"))
    assert all(f"ada through {rest}" in page for rest in ("a page Add Hall", "a page Remove Hall", "admin Remove ada"))
    AuditEntry.objects.exclude(verb="remove").update(at=timezone.now() - timedelta(days=settings.RETENTION_DAYS + 1))
    prune()
    assert [str(entry) for entry in AuditEntry.objects.order_by("pk")] == ["remove Hall", "remove ada"]


def test_commands_are_attributed_to_the_login_that_ran_them(provider, person, monkeypatch):
    for module in (people, displays):
        monkeypatch.setattr(module, "start_django", lambda: None)
    monkeypatch.setattr(people, "_read_password", lambda from_stdin: PASSWORD)
    monkeypatch.setenv("SUDO_USER", "carol")
    token = ApiToken.issue(person("viewer", "vic"))
    people.link("vic", "hpc", "b")
    start = AuditEntry.objects.latest("pk").pk
    people.add_user("bob", people.RoleName.VIEWER)
    people.set_password("bob")
    people.link("bob", "hpc", "b")
    people.add_token("bob")
    people.revoke_token(token)
    people.deactivate("bob")
    people.activate("bob")
    displays.add_display("Hall")
    displays.set_names("Hall", displays.NamesChoice.HIDE)
    displays.new_link("Hall")
    displays.revoke_display("Hall")
    entries = AuditEntry.objects.filter(pk__gt=start).order_by("pk")
    assert {(entry.actor, entry.source, entry.user) for entry in entries} == {("carol", "cli", None)}
    assert [f"{entry.verb} {entry.target_type}" for entry in entries] == [
        *("add person", "change person", "unlink person", "link person", "add token", "revoke token"),
        *("revoke token", "change person", "change person"),
        *("add display", "new_link display", "change display", "new_link display", "revoke display"),
    ]


def test_a_change_of_settings_is_recorded_at_the_next_start(db, settings):
    record_settings()
    record_settings()
    assert ["privacy", "not recorded", "off"] in AuditEntry.objects.get().changes
    settings.PRIVATE_JOBS, settings.EMAIL_HOST = True, "mail.example.org"
    record_settings()
    assert last()[2] == [["privacy", "off", "on"], ["mail server", "not recorded", "mail.example.org"]]
    settings.EMAIL_HOST = ""
    record_settings()
    record_settings()
    assert (last()[2], AuditEntry.objects.count()) == ([["mail server", "mail.example.org", None]], 3)


@pytest.mark.both_databases
def test_long_and_odd_values_are_kept_in_bounds(add_provider):
    targets = [f"http://{NOWHERE}/{number}" for number in range(2000)]
    add_provider({"targets": targets}, "gpus", "exporter")
    assert next(after for name, _, after in last()[2] if name == "targets")[-1] == "(1,970 more)"
    add_provider({"targets": [*targets[:-1], f"http://{NOWHERE}/new"]}, "gpus", "exporter")
    assert last()[2] == [
        ["targets", ["(1,999 unchanged)", targets[-1]], ["(1,999 unchanged)", f"http://{NOWHERE}/new"]]
    ]
    audit.record("change", "price", "a\0b" * 200, {"note": "x"}, {"note": "\0\ud800y" * 1000})
    assert len(last()[1]) == 255 and len(last()[2][0][2]) <= audit.MAX_TEXT


def test_the_words_of_a_providers_command_are_not_kept(add_provider):
    add_provider({"command_prefix": ["sshpass", "-p", "hunter2", "ssh", "login"]})
    assert ["command_prefix", None, "(hidden)"] in last()[2] and "hunter2" not in repr(last())


def test_whoever_is_given_a_budget_does_not_learn_whose_it_was(browse, api_of, person, settings):
    settings.PRIVATE_JOBS = True
    admin, zelda, bob = browse("admin"), person("researcher", "zelda"), person("researcher", "bob")
    admin.post("/budgets/add/", {"user": zelda.pk, "gpu_hours": 5, "period": "day"})
    for hours in (7, 9):
        given = {"user": bob.pk, "gpu_hours": hours, "period": "day"}
        admin.post(f"/budgets/{Budget.objects.get().pk}/", given)
    entries = api_of("researcher", "bob").items("audit?target_type=budget")
    assert "zelda" not in str(entries) and [change["after"] for change in entries[0]["changes"]] == [9]
    assert "zelda" in str(api_of("admin").items("audit?target_type=budget&verb=change"))
