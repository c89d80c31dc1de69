"""Asking every route of the table as one person, each from the same state."""

import json
import uuid
from copy import deepcopy
from http.cookies import SimpleCookie

from django.db import transaction
from django.test import Client

from dashboard.accounts.models import ApiToken
from tests.dashboard.routes.table import ROUTES


def got_through(response):
    if response.status_code == 503 and response.request["PATH_INFO"] == "/readyz":
        return response.text.startswith("database: ok")
    if response.status_code == 302 and response.url == "/admin/":
        return response.request["PATH_INFO"] == "/admin/login/"  # from anywhere else, a refusal
    if response.status_code == 302:
        return "login" not in response.url or "gpudeck_session" in response.cookies  # the latter: it signed out
    assert response.status_code in (200, 201, 202, 204, 401, 403, 404, 409), response.content
    return response.status_code in (200, 201, 202, 204, 409)


def answers(user, ids, targets, judge):
    """By line, what `judge` makes of the response. What the request did is rolled back after that."""
    bearer = {"Authorization": f"Bearer {ApiToken.issue(user)}"} if user else {}
    browser, api = Client(), Client(headers=bearer)
    if user:
        browser.force_login(user)
    cookies, found = browser.cookies, {}
    for line in ROUTES:
        method, path, *target = line.format(**ids).split()
        with transaction.atomic():
            client = api if path.startswith("/api/") else browser
            client.cookies = SimpleCookie() if client is api else deepcopy(cookies)  # the rollback restores the session
            if path.startswith("/api/") and method == "POST":
                body = {"reason": "test"} | ({"minutes": 5} if path.endswith(("extend", "shorten")) else {})
                body = json.loads(target[0]) if target else body
                response = client.post(path, body, content_type="application/json")
            else:
                data = {"key": uuid.uuid4(), "source": "web", "reason": "test", "attempt": ids["sweep_attempt"]}
                for name in target:
                    data["target"] = f"{ids[name]}:{getattr(targets[name], 'attempt', 'none')}"
                response = client.post(path, data) if method == "POST" else client.get(path)
            found[line] = judge(response)
            transaction.set_rollback(True)
    return found
