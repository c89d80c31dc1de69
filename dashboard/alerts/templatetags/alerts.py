from typing import Any

from django import template
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from dashboard.accounts.models import User
from dashboard.alerts import extensions
from dashboard.alerts.checks.findings import Detail
from dashboard.alerts.models import Alert, RequestState
from dashboard.templatetags.display import when
from fleet.actions.request import offers
from fleet.permissions import Actor
from jobs.actions import allowance_left
from jobs.models import Job

register = template.Library()

_TONES = {
    "bad": ("critical", "failed", "declined", "enforce"),
    "warn": ("warning", "warned", "warned twice", "not confirmed", "unconfirmed"),
    "good": ("delivered", "approved", "stopped"),
    "busy": ("notice", "trial", "stopping", "would be stopped"),
    "wait": ("waiting", "pending", "idle", "held back"),
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words}


@register.filter
def status(word: str) -> SafeString:
    return format_html('<span class="badge {}">{}</span>', _TONE_OF.get(word, "plain"), word.capitalize())


@register.filter
def detail_for_viewer(alert: Alert) -> str:
    """The alert's detail, with its time marked for the browser to show in the viewer's zone."""
    if alert.detail_time is None:
        return alert.detail
    before, after = alert.detail_around_time
    return in_words(Detail(before, alert.detail_time, after))


@register.filter
def in_words(detail: Detail) -> str:
    if detail.time is None:
        return detail.text + detail.rest
    return format_html("{} {}{}", detail.text, when(timezone.localtime(detail.time), "date"), detail.rest)


@register.simple_tag
def notices_of(job: Job, user: User) -> dict[str, Any]:
    """What a live job's page says about extension requests. It is empty except for those who may act on it."""
    actor = user.as_actor()
    if job.ended or actor.why_forbidden(job):
        return {}
    latest = job.extension_requests.select_related("action").order_by("-pk").first()
    pending = latest is not None and latest.state == RequestState.PENDING
    return {
        "pending": extensions.decision_context(latest) if latest and pending else None,
        "decided": latest if latest and latest.state in (RequestState.APPROVED, RequestState.DECLINED) else None,
        "must_ask": not (pending or actor.is_operator) and _must_ask(actor, job),
    }


def _must_ask(actor: Actor, job: Job) -> bool:
    if extensions.why_no_request(actor, job):
        return False
    return any(offer.blocked for offer in offers(actor, job) if offer.verb.name == "extend") or not allowance_left(job)
