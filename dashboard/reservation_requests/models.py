from django.conf import settings
from django.db import models
from django.utils import timezone

from dashboard.alerts.models import RequestState
from fleet import catalog
from fleet.models import Action, Provider, Reservation
from fleet.permissions import Actor

TOPIC = "reservations"


class ReservationRequest(models.Model):
    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+")
    partition = models.CharField(max_length=255, blank=True)
    model = models.CharField(max_length=255, blank=True)  # in lower case
    gpus = models.IntegerField()
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField()
    users = models.JSONField(default=list)  # the requester's names there, unless it is for a project
    project = models.CharField(max_length=255, blank=True)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    requester = models.CharField(max_length=150)
    reason = models.TextField()
    requested_at = models.DateTimeField(default=timezone.now)

    state = models.CharField(max_length=16, choices=RequestState, default=RequestState.PENDING, db_index=True)
    decided_by = models.CharField(max_length=150, blank=True)
    decided_at = models.DateTimeField(null=True)
    note = models.TextField(blank=True)  # why it was declined, or lapsed
    failure = models.TextField(blank=True)  # of the last approval. It can name other people
    action = models.ForeignKey(Action, models.SET_NULL, null=True, related_name="+")
    reservation = models.ForeignKey(Reservation, models.SET_NULL, null=True, related_name="+")
    told_starts_at = models.DateTimeField(null=True)  # the reservation's times, as whoever asked last heard of them
    told_ends_at = models.DateTimeField(null=True)
    over = models.BooleanField(default=False)  # its reservation is, so there is no more to tell

    def __str__(self) -> str:
        return f"{self.gpus:,} \N{MULTIPLICATION SIGN} {catalog.current().label(self.model) or 'GPU'}"

    @property
    def reservation_name(self) -> str:
        """It names nobody, since a scheduler shows it to all. The day keeps it apart from another installation's."""
        return f"request-{self.requested_at:%y%m%d}-{self.pk}"

    @property
    def gpu_hours(self) -> float:
        return self.gpus * (self.ends_at - self.starts_at).total_seconds() / 3600


def visible_requests(actor: Actor) -> models.QuerySet[ReservationRequest]:
    """A reason is written for operators."""
    rows = ReservationRequest.objects.filter(provider__archived_at=None)
    return rows if actor.is_operator else rows.filter(user=actor.user_id)
