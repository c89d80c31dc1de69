"""Replies that look complete, and are not."""

import pytest

from tests.standins.dhbw import problem
from tests.support.stored import everything


def test_projects_that_the_platform_cannot_read(cloud, connect, poll):
    cloud.role = "user"
    connect()
    before = everything()
    assert before[0]["j-queued"] == "queued"  # Bob's, which Ada sees as a manager
    cloud.projects_unreadable = True
    poll("jobs", "quotas", "hours")
    assert everything() == before


@pytest.mark.parametrize(
    ("feed", "path", "reply"),
    [
        ("servers", "/v1/gpu/servers", (200, {"items": [], "total": 0})),
        ("jobs", "/v1/gpu/jobs", (200, {"items": None, "total": 0})),
        ("nodes", "/v1/gpu/fleet", (200, {"nodes": []})),
        ("machines", "/v1/fleet", (200, {"peers": None})),
        ("storage", "/v1/workspaces/storage", (200, {"dirs": None, "dirs_at": "2026-01-01T00:00:00Z"})),
        ("hours", "/v1/workspaces/gpu-hours", problem(404, "not_found", "Not found.")),
        ("hours", "/v1/workspaces/usage/me", problem(403, "forbidden", "No.")),
    ],
)
def test_one_list_that_is_missing(cloud, uni, poll, feed, path, reply):
    before = everything()
    cloud.fault = lambda request: request.path == path and reply
    poll(feed)
    assert everything() == before


def test_a_project_that_refuses_its_jobs(cloud, uni, poll):
    before = everything()
    hidden = problem(404, "not_found", "Not found.")
    cloud.fault = lambda request: (request.param("project") == "vision" or "j-queued" in request.path) and hidden
    poll("jobs")
    assert everything() == before
