"""What gpudeck has done about a reservation. These rows go when the reservation's does."""

from django.db import models

from fleet.models import Action, ActionState, Reservation


class Announcement(models.Model):
    """A reservation as its notices last described it."""

    reservation = models.OneToOneField(Reservation, models.CASCADE, primary_key=True, related_name="announcement")
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField(null=True)
    people = models.JSONField(default=list)  # the ids of all who were told, and so must hear of a change
    unreached = models.JSONField(default=list)  # owners that it hit, and to whom no mail can go
    closed = models.BooleanField(default=False)  # it is over, and there is no more to say


class Cordon(models.Model):
    """The one try to take a node out of service ahead of a window."""

    reservation = models.ForeignKey(Reservation, models.CASCADE, related_name="cordons", db_index=False)
    due_at = models.DateTimeField()  # the window's `cordon_at`. Moving that into the future starts anew
    node = models.CharField(max_length=255)
    action = models.ForeignKey(Action, models.SET_NULL, null=True, related_name="+")
    refusal = models.TextField(blank=True)  # why there is no action
    needless = models.BooleanField(default=False)  # the node had been taken out of service already
    reported = models.BooleanField(default=False)  # its outcome is known, and operators have heard of a failure

    class Meta:
        constraints = [models.UniqueConstraint(fields=["reservation", "due_at", "node"], name="one_cordon_per_node")]
        indexes = [models.Index(fields=["reservation"], condition=models.Q(reported=False), name="cordons_to_report")]

    @property
    def problem(self) -> str:
        if self.action:
            return self.action.message if self.action.state in (ActionState.FAILED, ActionState.UNKNOWN) else ""
        return "" if self.needless else self.refusal
