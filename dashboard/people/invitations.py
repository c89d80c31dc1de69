"""Inviting people who have never signed in: to set a password, or to use single sign-on.

An invitation's mail is stored with it and sent like any other message, so it outlasts a restart and is tried again.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Case, Count, F, QuerySet, TextField, Value, When
from django.db.models.functions import Concat
from django.utils import timezone
from django.utils.crypto import constant_time_compare, salted_hmac

from dashboard.accounts.models import User
from dashboard.alerts import notifications
from dashboard.alerts.models import Delivery, DeliveryState, format_time
from dashboard.alerts.notifications import Message, why_unreachable
from dashboard.alerts.transports import NotDelivered
from dashboard.exports import Cells
from dashboard.links import link, site_address
from dashboard.pagination import whole_number
from dashboard.people.models import INVITATION_LASTS, INVITATION_TOPIC, Invitation
from fleet import audit
from fleet.actions.targets import Refusal
from fleet.db import CHUNK, chunks
from fleet.models import ChangeCounter

BETWEEN_MAILS = timedelta(seconds=0.2)  # so that an alert never waits behind a whole department's invitations

WAITING, SENT, FAILED, NOT_MAILED, EXPIRED = STATES = ("waiting", "sent", "failed", "not mailed", "expired")
UNDELIVERED = (FAILED, NOT_MAILED)

# A new password or address and a deactivation each change this, and so end an invitation.
ACCOUNT_STATE = Concat(
    "user__password", Value(" "), "user__email", Value(" "), "user__session_epoch", output_field=TextField()
)


def why_not_invitable(user: User) -> str:
    if not user.is_active:
        return f"{user} is deactivated."
    if user.uses_sso and not settings.OIDC:
        return f"{user} uses single sign-on, which is not set up."
    return "" if user.awaits_first_sign_in else f"{user} can sign in already."


def unanswered() -> QuerySet[Any]:
    """Invitations, each with its `state`. Those that have expired are among them."""
    state = Case(
        When(expires_at__lte=timezone.now(), then=Value(EXPIRED)),
        When(delivery=None, then=Value(NOT_MAILED)),
        When(delivery__state=DeliveryState.WAITING, then=Value(WAITING)),
        When(delivery__state=DeliveryState.DELIVERED, then=Value(SENT)),
        default=Value(FAILED),
    )
    open_ones = Invitation.objects.filter(issued_for=ACCOUNT_STATE, user__sso_subject=None, user__is_active=True)
    return open_ones.annotate(state=state).select_related("user", "delivery").order_by("user__username")


def state_of(invitation: Invitation) -> str:
    """Of one from `unanswered`."""
    return str(vars(invitation)["state"])


def in_state(*states: str) -> QuerySet[Any]:
    return unanswered().filter(state__in=states)


def counts_by_state() -> dict[str, int]:
    found = dict(unanswered().order_by().values_list("state").annotate(Count("pk")))
    return {state: found[state] for state in STATES if state in found}


def trouble_of(invitation: Invitation) -> str:
    if invitation.delivery:
        return invitation.delivery.error
    return why_unreachable(invitation.user) if state_of(invitation) == NOT_MAILED else ""


@transaction.atomic
def invite(users: Sequence[User]) -> int:
    """Replaces any earlier invitation. Returns how many get a mail: an admin passes on the links of the others."""
    users = _end(users)
    for user in users:
        if why := why_not_invitable(user):
            raise Refusal(why)
    now = timezone.now()
    mails = notifications.post_all(((_message(user), [user]) for user in users), apart=BETWEEN_MAILS)
    by_user = {delivery.user_id: delivery for delivery in mails}
    times = {"made_at": now, "expires_at": now + INVITATION_LASTS}
    made = [Invitation(user=it, issued_for=_state(it), delivery=by_user.get(it.pk), **times) for it in users]
    Invitation.objects.bulk_create(made, CHUNK)
    for user in users:
        audit.record("invite", "person", user, after={"mailed to": user.email if user.pk in by_user else "nobody"})
    ChangeCounter.bump("deliveries")
    transaction.on_commit(notifications.enqueue_sender)
    return len(mails)


@transaction.atomic
def withdraw(user: User) -> None:
    if not unanswered().filter(user=user).exists():
        raise Refusal(f"{user} has no open invitation.")
    _end([user])
    audit.record("uninvite", "person", user)


def _state(user: User) -> str:
    return f"{user.password} {user.email} {user.session_epoch}"


def _end(users: Sequence[User]) -> list[User]:
    """Ends their invitations, and returns them locked and as they then are."""
    found: list[User] = []
    for ids in chunks(sorted(user.pk for user in users)):
        people = User.objects.filter(pk__in=ids).order_by("pk")
        list(people.select_for_update(no_key=True).values("pk"))
        earlier = Invitation.objects.filter(user__in=ids)
        notifications.drop(Delivery.objects.filter(pk__in=earlier.values("delivery")), "The invitation was ended.")
        # A restore keeps the highest epoch, so it cannot bring the earlier link back.
        people.filter(pk__in=unanswered().values("user")).update(session_epoch=F("session_epoch") + 1)
        earlier.delete()
        found += people
    return found


def _message(user: User) -> Message:
    about = "gpudeck shows your GPU jobs, why they wait, how well they use their GPUs, and where GPUs are free."
    if user.uses_sso:
        assert settings.OIDC
        label, how = "Sign in", f"Sign in with {settings.OIDC.name}, as {user.username}. You need no new password."
    else:
        until = format_time(timezone.now() + INVITATION_LASTS)
        label = "Set your password"
        how = f"Your user name is {user.username}. The link below is yours alone, and works once, until {until}."
    body = f"An admin has made you an account. {about}\n\n{how}\n"
    return Message(INVITATION_TOPIC, "You are invited to gpudeck", body, path_label=label)


def _secret(invitation: Invitation) -> str:
    state = [invitation.user_id, invitation.made_at.timestamp(), invitation.issued_for]
    return f"{invitation.user_id}-{salted_hmac('invitation', repr(state), algorithm='sha256').hexdigest()[:40]}"


def _path(invitation: Invitation) -> str:
    return link("login") if invitation.user.uses_sso else link("accept_invitation", _secret(invitation))


def link_to_pass_on(invitation: Invitation) -> str:
    """For admins. It is empty unless the link works and no mail brings it."""
    return site_address() + _path(invitation) if state_of(invitation) in UNDELIVERED else ""


def to_pass_on() -> list[Cells]:
    """For a file, with a header."""
    rows: list[Cells] = [["gpudeck_account", "email", "link", "expires"]]
    for item in in_state(*UNDELIVERED):
        rows.append([item.user.username, item.user.email, link_to_pass_on(item), format_time(item.expires_at)])
    return rows


def worth_repeating() -> list[User]:
    """Those whose invitation has expired, or was not delivered and could be now."""
    found = in_state(EXPIRED, *(UNDELIVERED if settings.EMAIL_HOST else ()))
    people = (item.user for item in found if state_of(item) == EXPIRED or item.user.email)
    return [user for user in people if not why_not_invitable(user)]


def link_in_mail(delivery: Delivery) -> str:
    invitation = unanswered().filter(delivery=delivery, expires_at__gt=timezone.now()).first()
    if invitation is None:
        raise NotDelivered("The invitation no longer applied.", permanent=True)
    return _path(invitation)


def holder(secret: str) -> User | None:
    """Whose link this is, if it still works."""
    pk = whole_number(secret.partition("-")[0])
    invitation = unanswered().filter(user=pk or 0, user__uses_sso=False, expires_at__gt=timezone.now()).first()
    return invitation.user if invitation and constant_time_compare(secret, _secret(invitation)) else None


@transaction.atomic
def accept(secret: str, invited: User, password: str) -> User | None:
    """None if the link has stopped working meanwhile."""
    User.objects.select_for_update(no_key=True).filter(pk=invited.pk).first()
    if user := holder(secret):
        with audit.acting_as(audit.Author(user.username, "web", user.pk)):
            user.set_password(password)
            user.save()
        _end([user])
    return user
