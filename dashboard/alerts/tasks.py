from celery import shared_task
from django.conf import settings
from django.db import transaction

from dashboard.accounts.models import TOKENS_LAPSE_AFTER, User
from dashboard.alerts import evaluation, notifications
from dashboard.alerts.notifications import Message, why_unreachable
from dashboard.links import link
from fleet.models import ChangeCounter

TOKEN_TOPIC = "tokens"


@shared_task
def evaluate() -> None:
    evaluation.evaluate()
    if notifications.needs_sender():
        notifications.enqueue_sender()


@shared_task
def deliver() -> None:
    notifications.send_due()


@shared_task
def remind_of_lapsing_tokens() -> None:
    """Sends one mail to each person whose API tokens are about to lapse."""
    for person in User.objects.filter(uses_sso=True, sso_refused=False, is_active=True).prefetch_related("tokens"):
        tokens = [f"{token} {token.name}".strip() for token in person.tokens.all() if token.lapses_at]
        if not (tokens and person.lapse_notice) or why_unreachable(person):
            continue
        subject = "Your API tokens have lapsed" if person.tokens_lapsed else "Sign in to keep your API tokens"
        why = f"Tokens last {TOKENS_LAPSE_AFTER.days} days after a sign-in through single sign-on. These are yours:"
        body = "\n".join([person.lapse_notice, "", why, *tokens, ""])
        # Not the account page itself: a session that is still open would renew nothing.
        sign_in = f"{link('sso')}?next={settings.PATH_PREFIX}{link('account')}"
        with transaction.atomic():
            unmailed = User.objects.filter(pk=person.pk).exclude(lapse_mailed_for=person.tokens_lapse_at)
            if unmailed.update(lapse_mailed_for=person.tokens_lapse_at):
                notifications.post(Message(TOKEN_TOPIC, subject, body, sign_in, "Sign in"), [person])
                ChangeCounter.bump("deliveries")
