"""Every route, as every role and signed out. A route that is not in the table fails the first test."""

import re

import pytest
from django.contrib.admin.models import LogEntry
from django.test import Client
from django.urls import get_resolver, resolve

from fleet.models import Action
from tests.dashboard.routes.table import ROLES, ROUTES, all_routes
from tests.dashboard.routes.trying import answers, got_through


def test_the_table_knows_every_route():
    tried = {resolve(re.sub(r"{\w+}", "1", line.split()[1]).partition("?")[0]).route for line in ROUTES}
    assert set(all_routes(get_resolver().url_patterns)) - tried == set()


@pytest.mark.parametrize("role", ROLES)
def test_every_route(role, prepared, person):
    def judge(response):
        return got_through(response), response.status_code, (Action.objects.count(), LogEntry.objects.count())

    found, wrong = answers(role and person(role, "alice" if role == "researcher" else role), *prepared, judge), []
    for line, (through, status, stored) in found.items():
        allowed = ROLES.index(role) >= ROUTES[line]
        if through != allowed:
            wrong.append((line, status))
        assert allowed or stored == (1, 0), line
    assert wrong == []


def test_a_session_does_not_open_the_api_nor_a_token_the_pages(browse, api):
    assert browse("admin").get("/api/v1/jobs").status_code == 401
    assert api.client.get("/jobs/").status_code == 302


def test_a_post_needs_the_csrf_token(provider, person):
    client = Client(enforce_csrf_checks=True)
    client.force_login(person("admin"))
    assert client.post(f"/providers/{provider.pk}/pause/").status_code == 403
