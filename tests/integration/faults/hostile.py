"""Values that a provider should never send, and the check that everything stored can still be shown."""

import json
import math
from datetime import UTC, datetime, timedelta, timezone

from django.urls import reverse

from fleet.models import Node, ProjectSource
from jobs.models import Job

MARKUP = '"><script>alert(1)</script>'
TEXTS = {
    "nul": "a\0b",
    "surrogate": "a\ud800b",
    "undecodable": b"a\xff\xfeb".decode(errors="surrogateescape"),
    "megabyte": "x" * 2**20,
    "markup and right to left": f"{MARKUP}\u202egpj.exe",
}
WHOLE_NUMBERS = {"negative": -(2**40), "33 bits": 2**32, "64 bits": 2**64 - 1, "giant": 10**400}
FRACTIONS = {"nan": math.nan, "infinity": math.inf, "minus infinity": -math.inf, "huge": 1e308, "large": 1e9}
DATES = {
    "first": datetime.min.replace(tzinfo=timezone(timedelta(hours=14))),
    "last": datetime.max.replace(tzinfo=timezone(timedelta(hours=-12))),
    "zero": datetime(1970, 1, 1, tzinfo=UTC),
    "naive": datetime(2024, 1, 1),  # noqa: DTZ001
}
LISTS = ("jobs", "nodes", "gpus", "faults", "quotas", "providers", "free", "actions", "queue", "reservations")
LISTS += ("projects",)
PAGES = ("/", "/jobs/?state=all", "/servers/", "/nodes/", "/quotas/", "/providers/", "/find/", "/actions/")
PAGES += ("/queue/", "/calendar/", "/reservations/", "/projects/")


def assert_everything_shows(api, browser, each=3):
    """`each`: of how many jobs, nodes and projects the own page is opened."""
    for route in LISTS:
        reply = api.client.get(f"/api/v1/{route}?limit=1000")
        assert reply.status_code == 200, route
        json.loads(reply.content, parse_constant=lambda word: 1 / 0)
    own = [
        f"/{path}/{row.pk}/" for path, model in (("jobs", Job), ("nodes", Node)) for row in model.objects.all()[:each]
    ]
    listed = ProjectSource.objects.filter(listed=True).order_by("pk")[:each]
    own += [reverse("project", args=[source.name]) for source in listed]
    for path in (*PAGES, *own):
        page = browser.get(path)
        assert page.status_code == 200, path
        assert len(page.content) < 2**19, path
        assert [bad for bad in ("<script>alert", "\u202e", "\0") if bad in page.content.decode()] == [], path
