from typing import Any

from django import template

from dashboard.reclaim.models import active_exemptions
from jobs.models import Job

register = template.Library()


@register.simple_tag
def reclaim_state_of(job: Job) -> dict[str, Any]:
    """The job's open case and its exemption, or those of the server that runs as it."""
    return {
        "case": (job.front or job).reclaim_cases.filter(closed_at=None, trial=False).first(),
        "exemption": active_exemptions().filter(job=job.front_id or job.pk).first(),
    }
