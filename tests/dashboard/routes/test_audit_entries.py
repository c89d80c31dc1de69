"""Every route that changes something leaves an audit entry. A route that is in neither table fails the first test."""

import re
from contextlib import contextmanager
from copy import deepcopy

import pytest
from django.db import connection, transaction
from django.test import Client
from django.urls import get_resolver, resolve
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User
from dashboard.alerts.extensions import attempt_of
from dashboard.people import invitations
from dashboard.people.models import Invitation
from dashboard.people.onboarding import files, plans
from dashboard.projects import changes
from dashboard.reclaim.models import Exemption, IndexOrder
from dashboard.views.audit import KINDS
from dashboard.wall.models import Display
from fleet.models import AuditEntry, Provider
from fleet.providers.base import Ability
from fleet.providers.registry import kinds
from jobs.capacity.replay.models import Replay
from jobs.models import Job
from tests.dashboard.routes.table import (
    JOB_VERBS,
    ROUTES,
    all_routes,
)
from tests.support.deck import PASSWORD
from tests.support.fake_slurm import node
from tests.support.ports import free_port
from tests.support.scripted import batch, quota
from tests.support.web import form_values

NOWHERE = f"127.0.0.1:{free_port()}"
SECRET = "never-in-the-log-7"
NEW_PASSWORD = {"old_password": PASSWORD, "new_password1": SECRET, "new_password2": SECRET}
TWICE = {"password1": SECRET, "password2": SECRET}
DISPLAY = {"name": "Hall", "panels": ["free"], "names": "hide"}
PRICE = {"model": "a100", "per_hour": 3, "currency": "EUR"}
RULE = {"phrase": "another phrase", "kind": "network", "whose": "site", "evidence": "it is so"}
PROVIDER = {"name": "other", "url": f"http://{NOWHERE}", "user": "x", "token": SECRET}
WINDOW = {"name": "new", "nodes": "gpu01", "ends_at": "{tomorrow}"}
ASKED = {"gpus": 2, "starts_at": "{tomorrow}", "ends_at": "{next_week}", "reason": "paper"}
ROSTER = "provider,username\nhpc,someone"
BOTH_WAYS = (("", "/"), ("/api/v1", ""))


class Typed(dict):
    """Sent with the rest of the form that is at the same address."""


# What an admin posts to each, and the entry that must come of it.
CHANGES = [
    ("/jobs/act/stop/?id={job}", Typed(), "stop job"),
    ("/sweeps/{sweep}/rerun/", Typed(), "rerun_failed sweep"),
    ("/api/v1/sweeps/{sweep}/rerun_failed", {}, "rerun_failed sweep"),
    ("/api/v1/sweeps/{sweep}/rerun_tasks", {"jobs": ["task"]}, "rerun_tasks sweep"),
    ("/nodes/act/drain/?id={node}", Typed(reason="fan"), "drain node"),
    ("/quotas/act/set_quota/?id={able_quota}", Typed(), "set_quota quota"),
    ("/servers/act/start_server/?id={able_provider}", Typed(), "start_server provider"),
    *(
        (f"/api/v1/jobs/{{able_job}}/{verb}", {}, f"{verb} job")
        for verb in JOB_VERBS
        if verb not in ("extend", "shorten")
    ),
    ("/api/v1/jobs/{able_job}/shorten", {"minutes": 5}, "shorten job"),
    ("/api/v1/jobs/{job}/extend", {"minutes": 5}, "extend job"),
    ("/api/v1/nodes/{node}/drain", {"reason": "fan"}, "drain node"),
    ("/api/v1/nodes/{drained_node}/resume", {}, "resume node"),
    *((f"/api/v1/quotas/{{able_quota}}/{verb}", {}, f"{verb} quota") for verb in ("set_quota", "set_cycle")),
    ("/api/v1/providers/{able_provider}/start_server", {}, "start_server provider"),
    ("/reservations/plan/", Typed(WINDOW, step="confirm"), "reserve reservation"),
    ("/api/v1/reservations", WINDOW | {"maintenance": True}, "reserve reservation"),
    ("/reservations/{reservation}/move/", Typed(ends_at="{tomorrow}", step="confirm"), "move_reservation reservation"),
    ("/api/v1/reservations/{reservation}/move", {"ends_at": "{tomorrow}"}, "move_reservation reservation"),
    ("/reservations/{reservation}/cancel/", Typed(), "cancel_reservation reservation"),
    ("/api/v1/reservations/{reservation}/cancel", {}, "cancel_reservation reservation"),
    ("/requests/gpus/ask/", Typed(ASKED), "ask gpu_request"),
    ("/api/v1/reservation_requests", ASKED, "ask gpu_request"),
    ("/requests/gpus/{gpu_request}/review/", Typed(step="approve"), "approve gpu_request"),
    *((f"/requests/gpus/{{gpu_request}}/{verb}/", {}, f"{verb} gpu_request") for verb in ("decline", "withdraw")),
    ("/faults/{fault}/clear/", {}, "clear fault"),
    ("/api/v1/faults/{fault}/clear", {}, "clear fault"),
    ("/gpu-models/map/", {"spelling": "big", "name": "A100"}, "add gpu_model"),
    ("/gpu-models/map/?spelling=small", Typed(name="L4"), "change gpu_model"),
    ("/gpu-models/map/?spelling=small", {"remove": "1"}, "remove gpu_model"),
    ("/api/v1/gpu_models", {"spelling": "big", "name": "A100"}, "add gpu_model"),
    ("/api/v1/gpu_models/remove", {"spelling": "small"}, "remove gpu_model"),
    ("/providers/add/?kind=slurm", PROVIDER, "add provider"),
    ("/providers/{provider}/", Typed(token=SECRET), "change provider"),
    *((f"/providers/{{provider}}/{verb}/", {}, f"{verb} provider") for verb in ("pause", "archive")),
    *((f"/providers/{{archived}}/{verb}/", {}, f"{verb} provider") for verb in ("resume", "restore")),
    *((f"{root}/providers/{{provider}}/rename{end}", {"name": "new"}, "rename provider") for root, end in BOTH_WAYS),
    *((f"{root}/providers/{{provider}}/delete{end}", {"name": "hpc"}, "remove provider") for root, end in BOTH_WAYS),
    ("/providers/{provider}/join/{lookalike}/", {}, "join provider"),
    ("/accounts/", Typed(name="ci"), "add token"),
    ("/accounts/tokens/{token}/revoke/", {}, "revoke token"),
    ("/accounts/password/", NEW_PASSWORD, "change person"),
    ("/accounts/people/add/", Typed(username="bob", new_password=SECRET), "add person"),
    ("/accounts/people/{user}/", Typed(role="operator"), "change person"),
    ("/accounts/people/{user}/active/", {}, "change person"),
    ("/accounts/people/{user}/names/", {"provider": "{provider}", "name": "c", "unseen": "c"}, "link person"),
    ("/api/v1/accounts/link", {"account": "bystander", "provider": "hpc", "name": "someone"}, "link person"),
    ("/accounts/people/import/", {"source": "file", "file-text": ROSTER, "fingerprint": "{preview}"}, "add person"),
    ("/api/v1/accounts/import", {"csv": ROSTER, "fingerprint": "{preview}"}, "add person"),
    *((f"/accounts/people/{{invited}}/{verb}/", {}, f"{verb} person") for verb in ("invite", "uninvite")),
    *((f"/api/v1/accounts/{verb}", {"account": "invited"}, f"{verb} person") for verb in ("invite", "uninvite")),
    ("/accounts/people/invitations/repeat/", {}, "invite person"),
    ("/accounts/names/{link}/unlink/", {}, "unlink person"),
    ("/admin/password_change/", NEW_PASSWORD, "change person"),
    ("/admin/accounts/user/add/", Typed(username="bob", usable_password="true", **TWICE), "add person"),
    ("/admin/accounts/user/{user}/change/", Typed(role="operator"), "change person"),
    ("/admin/accounts/user/{user}/change/", Typed({"identities-0-username": "c"}), "change person"),
    ("/admin/accounts/user/{user}/password/", Typed(usable_password="true", **TWICE), "change person"),
    ("/admin/accounts/apitoken/{token}/change/", Typed(name="ci"), "change token"),
    (
        "/admin/accounts/apitoken/",
        {"action": "revoke", "_selected_action": "{token}", "confirmed": "yes"},
        "revoke token",
    ),
    *((path, RULE, "add cause_rule") for path in ("/causes/add/", "/api/v1/cause_rules")),
    ("/causes/{cause_rule}/", RULE, "change cause_rule"),
    ("/causes/{cause_rule}/remove/", {}, "remove cause_rule"),
    ("/api/v1/cause_rules/{cause_rule}/remove", {}, "remove cause_rule"),
    ("/tariffs/", {"site": "hpc", "pue": 1.2}, "add tariff"),
    ("/api/v1/tariffs", {"site": "hpc", "pue": 1.2}, "add tariff"),
    ("/tariffs/{tariff}/withdraw/", {}, "remove tariff"),
    ("/api/v1/tariffs/{tariff}/withdraw", {"correct_past": True}, "remove tariff"),
    ("/prices/add/", PRICE, "add price"),
    ("/api/v1/prices", PRICE, "add price"),
    ("/prices/{price}/withdraw/", {"confirmed": "yes"}, "remove price"),
    ("/api/v1/prices/{price}/withdraw", {"correct_past": True}, "remove price"),
    ("/budgets/add/", Typed(project="speech", confirmed="speech", gpu_hours=5), "add budget"),
    ("/api/v1/budgets", {"project": "speech", "gpu_hours": 5}, "add budget"),
    ("/budgets/{budget}/", Typed(gpu_hours=5), "change budget"),
    ("/api/v1/budgets/{budget}", {"gpu_hours": 5}, "change budget"),
    ("/budgets/{budget}/remove/", {}, "remove budget"),
    ("/api/v1/budgets/{budget}/remove", {}, "remove budget"),
    *((f"{root}/announcement{end}", {"text": "new"}, "change announcement") for root, end in BOTH_WAYS),
    *((f"{root}/announcement/remove{end}", {}, "remove announcement") for root, end in BOTH_WAYS),
    ("/announcement/links/", {"link-label": "new", "link-url": "mailto:help@example.org"}, "add help_link"),
    ("/api/v1/help_links", {"label": "new", "url": "mailto:help@example.org"}, "add help_link"),
    ("/announcement/links/{help_link}/remove/", {}, "remove help_link"),
    ("/api/v1/help_links/{help_link}/remove", {}, "remove help_link"),
    ("/project-settings/add/", Typed(name="new"), "add project"),
    ("/project-settings/?project=faculty", Typed(cost_centre="7"), "change project"),
    ("/project-settings/join/?project={project}", {"name": "faculty", "confirmed": "{joining}"}, "join project"),
    ("/project-settings/separate/?project=old-name", {"confirmed": "{separating}"}, "separate project"),
    ("/project-settings/remove/?project=faculty", {"confirmed": "{removing}"}, "remove project"),
    ("/api/v1/projects", {"name": "new"}, "add project"),
    ("/api/v1/projects/faculty", {"cost_centre": "7"}, "change project"),
    ("/api/v1/project_settings/join", {"name": "faculty", "into": "{project}"}, "join project"),
    ("/api/v1/project_settings/separate", {"name": "old-name"}, "separate project"),
    ("/api/v1/project_settings/remove", {"name": "faculty"}, "remove project"),
    ("/capacity/replays/", Typed(add_gpus=8), "ask replay"),
    ("/api/v1/capacity/replays", {"add_gpus": 8}, "ask replay"),
    *((f"{root}/capacity/replays/{{open_replay}}/cancel{end}", {}, "cancel replay") for root, end in BOTH_WAYS),
    ("/displays/add/", Typed(DISPLAY), "add display"),
    ("/displays/{display}/", Typed(DISPLAY), "change display"),
    ("/displays/{display}/link/", {"replaces": "{link_digest}"}, "new_link display"),
    ("/displays/{display}/revoke/", {}, "revoke display"),
    ("/displays/{display}/delete/", {}, "remove display"),
    ("/statements/2024-03/close/", {}, "close statement"),
    ("/api/v1/statements/2024-03/close", {}, "close statement"),
    ("/alerts/{job_alert}/acknowledge/", {}, "acknowledge alert"),
    ("/alerts/{job_alert}/silence/?minutes=60", {}, "silence alert"),
    ("/api/v1/alerts/{job_alert}/acknowledge", {}, "acknowledge alert"),
    ("/api/v1/alerts/{job_alert}/silence", {"minutes": 60}, "silence alert"),
    ("/jobs/{other_job}/ask/", Typed(amount=5, reason="paper"), "ask request"),
    ("/api/v1/jobs/{other_job}/request_extension", {"minutes": 5, "reason": "paper"}, "ask request"),
    ("/alerts/notifications/", {"gpus": 4, "model": "a100"}, "add notification"),
    ("/api/v1/watches", {"gpus": 4, "model": "a100"}, "add notification"),
    ("/alerts/watches/{watch}/remove/", {}, "remove notification"),
    ("/api/v1/watches/{watch}/remove", {}, "remove notification"),
    ("/alerts/notifications/choices/", {}, "change notification"),
    ("/digest/choice/", {"wanted": "0"}, "change notification"),
    ("/api/v1/digest", {"subscribed": False}, "change notification"),
    ("/digest/stop/{subscriber}/{signature}/", {}, "change notification"),
    ("/alerts/notifications/test/", {}, "test notification"),
    ("/alerts/rules/", Typed({"idle-enabled": ""}), "change rule"),
    ("/alerts/destinations/add/", Typed(name="hook", address=f"json://{NOWHERE}/{SECRET}"), "add destination"),
    ("/alerts/destinations/{destination}/", Typed(address=f"json://{NOWHERE}/{SECRET}"), "change destination"),
    ("/alerts/destinations/{destination}/test/", {}, "test destination"),
    ("/alerts/destinations/{destination}/remove/", {}, "remove destination"),
    ("/alerts/reclaim/add/", Typed(project="speech"), "add policy"),
    ("/alerts/reclaim/{policy}/", Typed(mode="enforce"), "change policy"),
    ("/alerts/reclaim/{policy}/remove/", {}, "remove policy"),
    ("/alerts/reclaim/order/{provider}/confirm/", {}, "confirm policy"),
    ("/alerts/reclaim/order/{able_provider}/withdraw/", {}, "withdraw policy"),
    *((f"/jobs/{{job}}/{verb}/", {}, f"{verb} job") for verb in ("keep", "exempt")),
    ("/api/v1/jobs/{job}/keep", {}, "keep job"),
    ("/jobs/{other_job}/release/", {}, "release job"),
    ("/api/v1/jobs/{other_job}/release", {}, "release job"),
]
for verb in ("approve", "decline", "withdraw"):
    CHANGES += [(f"/alerts/requests/{{request}}/{verb}/", {}, f"{verb} request")]
    CHANGES += [(f"/api/v1/extension_requests/{{request}}/{verb}", {}, f"{verb} request")]
    CHANGES += [(f"/api/v1/reservation_requests/{{gpu_request}}/{verb}", {}, f"{verb} gpu_request")]
for listing, name, kind in [
    ("accounts/user", "{user}", "person"),
    ("accounts/apitoken", "{token}", "token"),
]:
    selection = {"action": "delete_selected", "_selected_action": name, "post": "yes"}
    CHANGES += [(f"/admin/{listing}/", selection, f"remove {kind}")]
    CHANGES += [(f"/admin/{listing}/{name}/delete/", {"post": "yes"}, f"remove {kind}")]

# These take a POST, and change nothing that belongs in the log. A route that refuses POST needs no line.
NO_ENTRY = [
    r"(|find/|search/|jobs/|servers/|quotas/|nodes/|providers/|displays/|usage/.*|actions/.*|accounts/people/)",
    r"people/.*|api/v1/accounts/import/preview",
    r"accounts/invitation/.*|alerts/keep/.*",  # by people who are not signed in: see tests/dashboard/people
    r"gpu-models/|queue/|calendar/|causes/|reliability/.*",
    r"api/v1/reservations/(<int:reservation_id>/)?preview",
    r"api/v1/reservation_requests/<int:request_id>/preview",
    r"(jobs|nodes|sweeps)/<int:pk>/(log/|cause/|record/)?",
    r"alerts/(|requests/|destinations/|reclaim/)",
    r"alerts/(looked|seen)/|api/v1/attention/seen",  # what a person has seen is nobody else's business
    r"healthz|readyz|metrics|api/v1/(|docs|openapi.json)",
    r"(accounts|admin)/(login|logout)/",
    r"accounts/(setup/.*|sso/.*)",  # by people who are not signed in: see test_audit.py and test_sso.py
    r"api/v1/jobs/(<int:job_id>/)?metrics",  # a training run reports its progress
    r"admin/(|jsi18n/|autocomplete/|password_change/done/|r/.*|\(\?P.*)",
    r"admin/(jobs/job|fleet/node|fleet/action)/.*|admin/accounts/apitoken/add/",  # test_permissions.py: nobody may
    r"admin/\w+/\w+/<path:object_id>/(history/)?",
]
WRITE = re.compile(r'(?:INSERT INTO|UPDATE|DELETE FROM) "(\w+)"')
BOOKKEEPING = {"django_session", "fleet_changecounter"}


def route_of(path):
    return resolve(re.sub(r"{\w+}", "1", path).partition("?")[0]).route


@pytest.fixture
def ids(slurm, prepared, script, poll, person, monkeypatch, settings):
    """With something for each change to work on."""
    ids = prepared[0]
    settings.EMAIL_HOST = "127.0.0.1"
    admin = person("admin")
    admin.email = "admin@example.org"
    admin.set_password(PASSWORD)
    admin.save()
    able = dict.fromkeys((*JOB_VERBS, "set_quota", "set_cycle", "start_server"), Ability())
    script.jobs, script.quotas, script.abilities = [batch("able", time_limit=10**6)], [quota("able")], able
    monkeypatch.setattr(kinds()["scripted"], "quota_abilities", lambda adapter, quota: able)
    monkeypatch.setattr(kinds()["scripted"], "provider_abilities", lambda adapter: able)
    slurm.nodes.append(node("gpu09", "IDLE+DRAIN", reason="fan"))
    poll("jobs", "nodes", "quotas")
    cloud, hpc = Provider.objects.get(name="cloud"), Provider.objects.get(name="hpc")
    IndexOrder.objects.create(provider=cloud)
    Exemption.objects.create(job_id=ids["other_job"])
    archived = Provider.objects.create(name="old", kind="gone", settings={"paused": True}, archived_at=timezone.now())
    lookalike = Provider.objects.create(name="alike", kind="slurm")
    Provider.objects.filter(kind="slurm").update(cluster_identity={"traits": {"cluster": "linux"}})
    job = Job.objects.get(pk=ids["job"])
    job.extension_requests.update(attempt=attempt_of(job))
    invitations.invite([invited := User.objects.create_user("invited")])
    Invitation.objects.update(expires_at=timezone.now())
    today = timezone.localdate()
    return ids | {
        "invited": invited.pk,
        "preview": plans.plan(files.read(ROSTER, [hpc], None), plans.Options()).fingerprint,
        "joining": changes.join("faculty", ids["project"], lambda effect: False).stamp,
        "separating": changes.separate("old-name", lambda effect: False).stamp,
        "removing": changes.remove("faculty", lambda effect: False).stamp,
        "able_provider": cloud.pk,
        "able_job": cloud.jobs.get().pk,
        "able_quota": cloud.quotas.get().pk,
        "drained_node": hpc.nodes.get(name="gpu09").pk,
        "open_replay": Replay.objects.create(provider=hpc, first_day=today, last_day=today, add_gpus=1).pk,
        "archived": archived.pk,
        "lookalike": lookalike.pk,
        "link_digest": Display.objects.get().digest[:8],
    }


@pytest.fixture
def send(ids, person):
    """Sends a request as the admin."""
    admin = person("admin")
    api = Client(headers={"Authorization": f"Bearer {ApiToken.issue(admin)}"})
    browser = Client()
    browser.force_login(admin)
    cookies = browser.cookies

    def request(method, path, data=None):
        path, client = path.format(**ids), api if path.startswith("/api/") else browser
        browser.cookies = deepcopy(cookies)  # each request is rolled back, which restores the session
        body = {name: value.format(**ids) if isinstance(value, str) else value for name, value in (data or {}).items()}
        body |= {"jobs": [ids[name] for name in body["jobs"]]} if "jobs" in body else {}
        if isinstance(data, Typed):
            body = form_values(client.get(path)) | body
        options = {"content_type": "application/json"} if client is api else {}
        return lambda: client.post(path, body, **options) if method == "POST" else client.get(path)

    return request


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


@contextmanager
def tables_written():
    found = set()

    def note(execute, sql, *more):
        found.update(set(WRITE.findall(sql)) - BOOKKEEPING)
        return execute(sql, *more)

    with connection.execute_wrapper(note):
        yield found


def rows_of(tables):
    with connection.cursor() as cursor:
        return {name: list(cursor.execute(f'SELECT * FROM "{name}" ORDER BY 1')) for name in tables}


def test_each_other_route_changes_nothing(send):
    changing = {route_of(path) for path, *_ in CHANGES}
    paths = {route_of(line.split()[1]): line.split()[1] for line in ROUTES}
    unlisted, writing = [], []
    for route in all_routes(get_resolver().url_patterns):
        with rolled_back():
            if route not in changing and not any(re.fullmatch(pattern, route) for pattern in NO_ENTRY):
                unlisted += [route] * (send("POST", paths[route])().status_code != 405)
            get = send("GET", paths[route])
            with tables_written() as written:
                get()
            writing += [(route, table) for table in written - {"wall_display"}]  # a wall notes when it was seen
    assert (unlisted, writing) == ([], [])


def test_each_change_leaves_its_entry_or_is_not_made(send, person, monkeypatch):
    last, wrong = AuditEntry.objects.latest("pk").pk, []
    for path, data, expected in CHANGES:
        source = "api" if path.startswith("/api/") else "admin" if path.startswith("/admin/") else "web"
        with rolled_back():
            post = send("POST", path, data)
            with tables_written() as written:
                status = post().status_code
            entries = list(AuditEntry.objects.filter(pk__gt=last).values())
        found = [(f"{e['verb']} {e['target_type']}", e["actor"], e["user_id"], e["source"]) for e in entries]
        if found.count((expected, "admin", person("admin").pk, source)) != 1:
            wrong.append((path, status, found))
            continue
        assert {entry["target_type"] for entry in entries} <= KINDS.keys(), path
        assert not re.search(rf"{SECRET}|gpw_|gpd_[\w-]{{7}}|gAAAAA|md5\$|pbkdf2|[0-9a-f]{{32}}", repr(entries)), path
        with rolled_back(), monkeypatch.context() as patch:
            post, before = send("POST", path, data), rows_of(written)
            patch.setattr(AuditEntry, "save", lambda *args, **options: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                post()
            if rows_of(written) != before:
                wrong.append((path, "was changed without its entry"))
    assert wrong == []


def test_reloading_the_page_that_answers_a_change_changes_nothing_more(send):
    entries = {}
    for path, data, _ in (change for change in CHANGES if not change[0].startswith("/api/")):
        with rolled_back():
            post = send("POST", path, data)
            if post().status_code == 200:  # the others redirect, or have no page
                before = AuditEntry.objects.count()
                post()
                entries[path] = AuditEntry.objects.count() - before
    assert "/accounts/" in entries and not any(entries.values()), entries
