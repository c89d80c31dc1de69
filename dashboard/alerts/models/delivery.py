from django.conf import settings
from django.db import models
from django.utils import timezone

from dashboard.alerts.models.alerts import Alert


class Destination(models.Model):
    """A mailing list, chat room or webhook."""

    name = models.CharField(max_length=64, unique=True)
    service = models.CharField(max_length=64)
    secret = models.TextField()  # its address, encrypted
    topics = models.JSONField(default=list)
    enabled = models.BooleanField(default=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Preference(models.Model):
    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    choices = models.JSONField(default=dict)  # by topic: whether they hear of it


class DeliveryState(models.TextChoices):
    WAITING = "waiting"
    DELIVERED = "delivered"
    FAILED = "failed"
    DROPPED = "dropped"  # no longer worth sending


class Delivery(models.Model):
    """One message to one person or destination, and the log of it."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="deliveries")
    destination = models.ForeignKey(Destination, models.SET_NULL, null=True, related_name="deliveries")
    recipient = models.CharField(max_length=150)  # a name, never an address
    topic = models.CharField(max_length=32)
    alert = models.ForeignKey(Alert, models.SET_NULL, null=True, related_name="deliveries")
    subject = models.CharField(max_length=255)
    body = models.TextField()
    path = models.TextField(blank=True)
    path_label = models.CharField(max_length=64, blank=True)

    state = models.CharField(max_length=16, choices=DeliveryState, default=DeliveryState.WAITING)
    tries = models.IntegerField(default=0)
    error = models.TextField(blank=True)
    created_at = models.DateTimeField(default=timezone.now, db_index=True)
    delivered_at = models.DateTimeField(null=True)
    due_at = models.DateTimeField(null=True)  # None once nothing more is to be done
    lease = models.CharField(max_length=32, blank=True)
    leased_until = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["due_at"], condition=models.Q(due_at__isnull=False), name="deliveries_to_do")]
