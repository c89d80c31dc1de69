"""The part of a job's page that says why it waits, when it will start, and what would start it sooner."""

from urllib.parse import urlencode

from django.urls import reverse
from django.utils import timezone

from dashboard.live import Context
from fleet.permissions import Actor
from jobs.models import Job
from jobs.queue.explanation import explain
from jobs.queue.outlook import QUEUE_TOPIC
from jobs.queue.priorities import PRIORITIES_TOPIC, priority_parts
from jobs.queue.suggestions import Suggestion, suggestions

WAITING_TOPICS = (QUEUE_TOPIC, PRIORITIES_TOPIC, "nodes", "quotas")
USERS_SHOWN = 8


def waiting_context(actor: Actor, job: Job) -> Context:
    if (why := explain(actor, job)) is None:
        return {}
    return {
        "job": job,
        "why": why,
        "blocker": why.blocker,
        "not_before": at if (at := why.blocker.not_before) and at > timezone.now() else None,
        "quota_users": why.quota_users[:USERS_SHOWN],
        "more_users": len(why.quota_users[USERS_SHOWN:]),
        "parts": priority_parts(job) if why.blocker.in_line else [],
        "suggestions": [(item, _address(job, item)) for item in suggestions(actor, job, why.blocker)],
    }


def _address(job: Job, item: Suggestion) -> str:
    if item.alternative:
        return f"{reverse('find')}?{item.alternative.need.query}"
    return f"{reverse('job_act', args=[item.verb])}?{urlencode({'id': job.pk, **item.body})}"
