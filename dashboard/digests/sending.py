"""Writing each week's digests, once. A person is marked in the transaction that stores their mail."""

import logging
import time
from datetime import date

from django.db import Error, transaction
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts import notifications
from dashboard.alerts.notifications import Message, why_unreachable
from dashboard.digests.contents import WEEK, digest_for, last_week
from dashboard.digests.models import Progress, Subscription
from dashboard.digests.subscriptions import TOPIC, is_subscribed
from dashboard.digests.wording import body_of, subject_of
from dashboard.links import link
from fleet.models import ChangeCounter
from fleet.projects import project_tree
from jobs.usage.people import everyone
from jobs.usage.reports import NotReady

logger = logging.getLogger(__name__)

SENT_AT_HOUR = 7  # on Mondays, by when accounting has caught up with Sunday night
RUN_SECONDS = 10  # after which it frees its worker


def due_week() -> date:
    now = timezone.localtime()
    return last_week() - WEEK if now.weekday() == 0 and now.hour < SENT_AT_HOUR else last_week()


def write_digests() -> bool:
    """Whether there is more to write at once. A week that was missed altogether is not made up for."""
    week = due_week()
    # A new installation starts with the next one: it has not seen this week, nor has anyone chosen yet.
    if Progress.objects.get_or_create(defaults={"last_week": week})[0].last_week >= week:
        return False
    until, complete = time.monotonic() + RUN_SECONDS, True
    for user in _not_yet_looked_at(week):
        try:
            _write(user, week)
        except NotReady:
            return False
        except Error:
            raise
        except Exception:  # one person's must not hold up the others'
            logger.exception("The digest of %s could not be written", user)
            complete = False
            continue
        if time.monotonic() > until:
            return True
    if complete:
        Progress.objects.update(last_week=week)
    return False


def skip_due_digests() -> None:
    """After a restore: they may have gone out since the backup was made."""
    week = due_week()
    Progress.objects.filter(last_week__lt=week).update(last_week=week)


def _not_yet_looked_at(week: date) -> list[User]:
    """Those who asked for it, and those who may lead something."""
    ids, people = set(Subscription.objects.filter(wanted=True).values_list("user", flat=True)), everyone()
    for project in project_tree().projects:
        ids |= project.named_leads | project.group_leads
        names = ((source.provider_id, name) for source in project.sources for name in source.coordinators)
        ids.update(filter(None, (people.account_of(*name) for name in names)))
    ids -= set(Subscription.objects.filter(last_week__gte=week).values_list("user", flat=True))
    return list(User.objects.filter(pk__among=ids, sso_refused=False).order_by("pk"))


def _write(user: User, week: date) -> None:
    digest = digest_for(user.as_actor(), week) if is_subscribed(user) and not why_unreachable(user) else None
    with transaction.atomic():
        Subscription.objects.get_or_create(user=user)
        first = Subscription.objects.filter(user=user).exclude(last_week__gte=week).update(last_week=week)
        if first and digest and digest.parts and is_subscribed(user):
            path, key = link("digest", week=week), f"gpudeck-digest-{user.pk}-{week}"
            message = Message(TOPIC, subject_of(digest), body_of(digest), path, "With links", key=key)
            notifications.post(message, [user])
            ChangeCounter.bump("deliveries")
