"""Invitations, and each provider's pattern of e-mail addresses."""

from datetime import timedelta

from django.conf import settings
from django.db import models

from dashboard.alerts.models import Delivery
from fleet import audit
from fleet.models import Provider

INVITATION_LASTS = timedelta(days=14)
INVITATION_TOPIC = "invitation"


class Invitation(models.Model):
    """A person's latest. Its link is made from it when needed, and is not stored."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="invitation")
    issued_for = models.TextField()  # see `invitations.ACCOUNT_STATE`
    made_at = models.DateTimeField()
    expires_at = models.DateTimeField()
    delivery = models.ForeignKey(Delivery, models.SET_NULL, null=True, related_name="+")  # None if nothing was mailed


class AddressPattern(models.Model):
    provider = models.OneToOneField(Provider, models.CASCADE, primary_key=True, related_name="+")
    pattern = models.CharField(max_length=200, blank=True)  # such as {name}@uni.example
    left_out = models.JSONField(default=list)  # names of services, in which * is any text
    automatic = models.BooleanField("links later owners by itself", default=False)
    # While it is automatic: the owners that it has come to. So it never undoes an admin's unlinking or deletion.
    considered = models.JSONField(default=list)

    def __str__(self) -> str:
        return f"The address pattern of {self.provider}"

    def described(self) -> audit.Values:
        return audit.values_of(self, ("pattern", "left_out", "automatic"))
