"""What the tests of several pages share."""

from fleet.models import Node
from jobs.models import Job

HTMX = {"HX-Request": "true"}


def live_paths():
    details = [f"/jobs/{Job.objects.first().pk}/", f"/nodes/{Node.objects.first().pk}/"]
    return ["/", "/jobs/", "/nodes/", "/actions/", "/providers/", *details]


def refresh(client, path, version, **headers):
    return client.get(path, headers={**HTMX, "X-Live-Version": version, **headers})
