import json
from contextlib import closing
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.loopback import LoopbackServer, send

REPLIES = json.loads(Path(__file__).with_name("wrapspawner.json").read_text())


def respond(handler):
    path = urlsplit(handler.path).path
    reply = REPLIES.get(path) or REPLIES.get(path.rstrip("/"))
    send(handler, 200 if reply else 404, reply or b"")


def test_a_wrapped_server_and_its_job_count_once_like_a_plain_one(add_provider, poll, api, monkeypatch):
    """ann's is wrapped, and bo's is not. Each has held one GPU for an hour."""
    monkeypatch.setattr("django.utils.timezone.now", lambda: datetime.fromisoformat(REPLIES["now"]))
    with closing(LoopbackServer(respond)) as site:
        add_provider({"url": site.url, "user": "gpudeck", "token": "abc"})
        add_provider({"url": site.url, "token": "abc", "profiles": "gpu=1", "site": "hpc"}, "hub", "jupyterhub")
        poll("nodes", "jobs")
    hours = {row["key"]: row["gpu_hours"] for row in api.items("usage?by=owner&from=2026-12-01&to=2026-12-02")}
    assert hours == {"ann": pytest.approx(1, abs=0.01), "bo": pytest.approx(1, abs=0.01)}
