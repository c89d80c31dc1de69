"""The link in a warning by which someone who cannot sign in says that they still need their job.

It does that one thing, for the person who was warned, and only while that warning's case is open.
"""

from django.db.models import Q
from django.utils.crypto import constant_time_compare, salted_hmac

from dashboard.accounts.models import User
from dashboard.alerts.models import Delivery
from dashboard.links import link
from dashboard.pagination import whole_number
from dashboard.reclaim.models import Case


def _secret(case: Case, owner: User) -> str:
    state = [case.pk, case.idle_since.timestamp(), owner.pk, owner.email]
    return f"{case.pk}-{salted_hmac('reclaim', repr(state), algorithm='sha256').hexdigest()[:40]}"


def link_in_mail(delivery: Delivery) -> str:
    """Empty for a warning that a newer one has replaced."""
    case = Case.objects.filter(Q(first_warning=delivery) | Q(second_warning=delivery)).first()
    return link("keep_by_link", _secret(case, delivery.user)) if case and delivery.user else ""


def warned(secret: str) -> tuple[Case, User] | None:
    """The open case of that link, and whom it warned."""
    cases = Case.objects.filter(pk=whole_number(secret.partition("-")[0]) or 0, closed_at=None)
    case = cases.select_related("job__provider", "policy", "first_warning__user").first()
    owner = case and case.first_warning and case.first_warning.user
    if case and owner and owner.status == "active" and constant_time_compare(secret, _secret(case, owner)):
        return (case, owner) if owner.as_actor().owns(case.job) else None
    return None
