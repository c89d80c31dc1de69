"""The link from a job, a sweep or a quota to its project's page."""

from django.urls import reverse

from fleet.projects import project_tree


def project_link(name: str, *, known: bool) -> str:
    """Empty unless the page exists and the reader is `known` to see it."""
    return reverse("project", args=[name]) if name and known and project_tree().get(name) else ""
