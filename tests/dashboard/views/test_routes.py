"""Every route, as every role and signed out. A route that is not in the table fails the first test."""

import json
import pkgutil
import re
import uuid
from importlib import import_module

import pytest
from django.contrib.admin.models import LogEntry
from django.db import transaction
from django.test import Client
from django.urls import URLResolver, get_resolver, resolve
from django.utils import timezone

from dashboard.accounts.models import ApiToken
from fleet.models import Action, Fault, Node
from jobs.models import Job
from tests.dashboard.views import routes
from tests.dashboard.views.routes import ADMIN, ANYONE, NOBODY, OPERATOR, OWNER, SIGNED_IN
from tests.support.readings import card

ROLES = [None, "viewer", "researcher", "operator", "admin"]
AREAS = [import_module(f"{routes.__name__}.{module.name}") for module in pkgutil.iter_modules(routes.__path__)]

JOB_VERBS = ("stop", "stop_array", "extend", "rerun", "set_limit", "delete")

# The researcher owns {job}, and nobody owns {other_job}. A third word is an API body, or a dialog's target.
ROUTES = {
    "GET /healthz": ANYONE,
    "GET /accounts/login/": ANYONE,
    "GET /accounts/setup/wrong/": NOBODY,
    "POST /accounts/logout/": SIGNED_IN,
    "GET /accounts/": SIGNED_IN,
    "POST /accounts/": SIGNED_IN,
    "GET /accounts/password/": SIGNED_IN,
    "POST /accounts/tokens/{token}/revoke/": ADMIN,  # it is the admin's own token
    **{
        f"GET {path}": SIGNED_IN
        for path in ("/", "/jobs/", "/servers/", "/nodes/", "/quotas/", "/actions/", "/providers/")
    },
    **{f"GET {path}": SIGNED_IN for path in ("/find/", "/search/?q=a", "/api/v1/free")},
    "GET /jobs/{job}/": SIGNED_IN,
    "GET /jobs/{job}/log/": OWNER,
    "GET /jobs/{other_job}/log/": OPERATOR,
    "GET /api/v1/jobs/{job}/log": OWNER,
    "GET /api/v1/jobs/{other_job}/log": OPERATOR,
    "GET /api/v1/jobs/{job}/metrics": SIGNED_IN,
    'POST /api/v1/jobs/{job}/metrics {{"step":2}}': OWNER,
    'POST /api/v1/jobs/{other_job}/metrics {{"step":2}}': OPERATOR,
    'POST /api/v1/jobs/metrics?native_id=1 {{"step":2}}': OWNER,
    'POST /api/v1/jobs/metrics?native_id=2 {{"step":2}}': OPERATOR,
    "POST /quotas/act/set_quota/ quota": OPERATOR,
    "POST /servers/act/start_server/ provider": OPERATOR,
    "POST /api/v1/providers/{provider}/start_server": OPERATOR,
    **{f"POST /api/v1/quotas/{{quota}}/{verb}": OPERATOR for verb in ("set_quota", "set_cycle")},
    "GET /nodes/{node}/": SIGNED_IN,
    "GET /actions/outcome/?id={action}": SIGNED_IN,
    "GET /jobs/act/stop/?id={job}": OWNER,
    "POST /jobs/act/stop/ job": OWNER,
    "POST /jobs/act/stop/ other_job": OPERATOR,
    "POST /nodes/act/drain/ node": OPERATOR,
    **{f"{method} /providers/{path}/": ADMIN for method in ("GET", "POST") for path in ("add", "{provider}")},
    "POST /providers/{provider}/pause/": ADMIN,
    "POST /faults/{fault}/clear/": OPERATOR,
    "POST /api/v1/faults/{fault}/clear": OPERATOR,
    "GET /api/v1/": NOBODY,
    "GET /api/v1/docs": SIGNED_IN,
    "GET /api/v1/openapi.json": SIGNED_IN,
    **{
        f"GET /api/v1/{path}": SIGNED_IN
        for path in ("providers", "jobs", "nodes", "gpus", "faults", "quotas", "actions", "audit")
    },
    **{f"GET /api/v1/{name}s/{{{name}}}": SIGNED_IN for name in ("job", "node", "action")},
    **{f"POST /api/v1/jobs/{{job}}/{verb}": OWNER for verb in JOB_VERBS},
    **{f"POST /api/v1/jobs/{{other_job}}/{verb}": OPERATOR for verb in JOB_VERBS},
    **{f"POST /api/v1/nodes/{{node}}/{verb}": OPERATOR for verb in ("drain", "resume")},
    **{f"GET /admin/{path}": OPERATOR for path in ("", "login/", "password_change/", "password_change/done/")},
    **{f"GET /admin/{path}": OPERATOR for path in ("jsi18n/", "jobs/")},
    "POST /admin/logout/": OPERATOR,
    "GET /admin/autocomplete/": NOBODY,
    "GET /admin/r/1/1/": NOBODY,
    "GET /admin/anything-else/": NOBODY,
    "GET /admin/accounts/user/{user}/password/": ADMIN,
}
for area in AREAS:
    ROUTES |= area.ROUTES
for model, see, add, change in [
    ("jobs/job/{job}", OPERATOR, NOBODY, NOBODY),
    ("fleet/node/{node}", OPERATOR, NOBODY, NOBODY),
    ("fleet/action/{action}", OPERATOR, NOBODY, NOBODY),
    ("accounts/user/{user}", ADMIN, ADMIN, ADMIN),
    ("accounts/apitoken/{token}", ADMIN, NOBODY, ADMIN),
]:
    listing = model.rpartition("/")[0]
    ROUTES |= {f"GET /admin/{listing}/": see, f"GET /admin/{listing}/add/": add, f"GET /admin/{model}/": OPERATOR}
    ROUTES |= {f"GET /admin/{model}/{page}/": see for page in ("change", "history")}
    ROUTES |= {f"POST /admin/{model}/change/": change, f"GET /admin/{model}/delete/": change}


def all_routes(patterns, prefix=""):
    for entry in patterns:
        route = prefix + str(entry.pattern).removeprefix("^")
        yield from all_routes(entry.url_patterns, route) if isinstance(entry, URLResolver) else [route]


def test_the_table_knows_every_route():
    tried = {resolve(re.sub(r"{\w+}", "1", line.split()[1]).partition("?")[0]).route for line in ROUTES}
    assert set(all_routes(get_resolver().url_patterns)) - tried == set()


def got_through(response):
    if response.status_code == 503 and response.request["PATH_INFO"] == "/readyz":
        return response.text.startswith("database: ok")
    if response.status_code == 302 and response.url == "/admin/":
        return response.request["PATH_INFO"] == "/admin/login/"  # from anywhere else, a refusal
    if response.status_code == 302:
        return "login" not in response.url or "gpudeck_session" in response.cookies  # the latter: it signed out
    assert response.status_code in (200, 201, 202, 204, 401, 403, 404, 409), response.content
    return response.status_code in (200, 201, 202, 204, 409)


@pytest.fixture
def prepared(provider, slurm, poll, person, api, work, measure):
    """The ids that the table names, and the rows of those that a dialog can act on."""
    slurm.jobs.append(slurm.jobs[0] | {"job_id": 2, "user_name": "someone"})
    poll("jobs")
    ApiToken.issue(person("admin"))
    targets = {"job": Job.objects.get(native_id="1"), "other_job": Job.objects.get(native_id="2")}
    targets["node"] = Node.objects.first()
    targets |= {"provider": provider, "quota": provider.quotas.create(key="own", observed_at=timezone.now())}
    ids = {name: target.pk for name, target in targets.items()}
    ids |= {"user": person("viewer", "bystander").pk}
    ids |= {"token": person("admin").tokens.get().pk, "action": work(api.ask(1, "extend", {"minutes": 1})).pk}
    measure({"gpu01": [card(0, xid=48)]})
    ids["fault"] = Fault.objects.get().pk
    assert api.post(f"jobs/{ids['job']}/metrics", {"step": 1}).status_code == 200
    for area in AREAS:
        area.prepare(ids, person)
    return ids, targets


@pytest.mark.parametrize("role", ROLES)
def test_every_route(role, prepared, person):
    ids, targets = prepared
    user = role and person(role, "alice" if role == "researcher" else role)
    bearer = {"Authorization": f"Bearer {ApiToken.issue(user)}"} if user else {}
    wrong = []
    for line, least in ROUTES.items():
        method, path, *target = line.format(**ids).split()
        with transaction.atomic():
            client = Client(headers=bearer if path.startswith("/api/") else {})
            if user and not path.startswith("/api/"):
                client.force_login(user)
            if path.startswith("/api/") and method == "POST":
                body = {"reason": "test"} | ({"minutes": 5} if path.endswith("extend") else {})
                body = json.loads(target[0]) if target else body
                response = client.post(path, body, content_type="application/json")
            else:
                data = {"key": uuid.uuid4(), "source": "web", "reason": "test"}
                for name in target:
                    data["target"] = f"{ids[name]}:{getattr(targets[name], 'attempt', 'none')}"
                response = client.post(path, data) if method == "POST" else client.get(path)
            allowed = ROLES.index(role) >= least
            if got_through(response) != allowed:
                wrong.append((line, response.status_code))
            assert allowed or (Action.objects.count(), LogEntry.objects.count()) == (1, 0)
            transaction.set_rollback(True)
    assert wrong == []


def test_a_session_does_not_open_the_api_nor_a_token_the_pages(browse, api):
    assert browse("admin").get("/api/v1/jobs").status_code == 401
    assert api.client.get("/jobs/").status_code == 302


def test_a_post_needs_the_csrf_token(provider, person):
    client = Client(enforce_csrf_checks=True)
    client.force_login(person("admin"))
    assert client.post(f"/providers/{provider.pk}/pause/").status_code == 403
