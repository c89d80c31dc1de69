from django.conf import settings
from django.db import models
from django.utils import timezone

from fleet.models import Action
from jobs.models import Job


class RequestState(models.TextChoices):
    PENDING = "pending"
    APPROVED = "approved"  # its action says whether the time was added
    DECLINED = "declined"
    WITHDRAWN = "withdrawn"
    LAPSED = "lapsed"


class ExtensionRequest(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="extension_requests")
    attempt = models.CharField(max_length=255, blank=True)  # as an action names it
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    requester = models.CharField(max_length=150)
    minutes = models.IntegerField()
    reason = models.TextField()
    requested_at = models.DateTimeField(default=timezone.now)

    state = models.CharField(max_length=16, choices=RequestState, default=RequestState.PENDING, db_index=True)
    decided_by = models.CharField(max_length=150, blank=True)
    decided_at = models.DateTimeField(null=True)
    note = models.TextField(blank=True)
    action = models.ForeignKey(Action, models.SET_NULL, null=True, related_name="+")
    outcome_told = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["job"], condition=models.Q(state="pending"), name="one_pending_request_per_job"
            )
        ]
