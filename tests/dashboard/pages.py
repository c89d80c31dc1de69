"""What the tests of several pages share."""

from fleet.models import Node
from jobs.models import Job

HTMX = {"HX-Request": "true"}


def live_paths():
    details = [f"/jobs/{Job.objects.first().pk}/", f"/nodes/{Node.objects.first().pk}/"]
    return ["/", "/jobs/", "/nodes/", "/actions/", "/providers/", *details]


def refresh(client, path, version, **headers):
    return client.get(path, headers={**HTMX, "X-Live-Version": version, **headers})


def drawn(response):
    """The fragments that were drawn for it."""
    own = (template.name for template in response.templates if not template.name.startswith("parts/"))
    names = (name.rpartition("/")[2].removesuffix(".html") for name in own)
    return {name for name in names if name.endswith("_live") or name in ("needs", "own_jobs", "quotas", "charts")}


class OpenPage:
    """What a browser shows of a live page, from refresh to refresh."""

    def __init__(self, client, path):
        self.client, self.path, self.version, self.html = client, path, "", ""
        self.refresh()

    def refresh(self):
        self.response = refresh(self.client, self.path, self.version)
        self.version = self.response.get("X-Live-Version", self.version)
        if self.response.status_code != 204:
            self.html = self.response.text
        return self.response
