from functools import cached_property

import msgspec
from django.conf import settings
from django.db import models
from django.utils import timezone

from fleet.models import Provider
from fleet.providers.utils.hostlist import compress
from jobs.capacity.replay.results import Result


class State(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"  # its result may still hold no answer
    FAILED = "failed"
    CANCELLED = "cancelled"


OPEN = (State.QUEUED, State.RUNNING)


class Replay(models.Model):
    """One what-if question, and what came of it."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+")
    first_day = models.DateField()
    last_day = models.DateField()
    add_gpus = models.IntegerField(default=0)
    model = models.CharField(max_length=80, blank=True)  # this and the next find the pool that they join
    partition = models.CharField(max_length=255, blank=True)
    pool_label = models.TextField(blank=True)
    remove_nodes = models.JSONField(default=list)

    asked_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    asked_at = models.DateTimeField(default=timezone.now, db_index=True)
    state = models.CharField(max_length=16, choices=State, default=State.QUEUED, db_index=True)
    progress = models.FloatField(default=0)  # from 0 to 1
    deaths = models.IntegerField(default=0)  # of the workers that had it
    lease = models.CharField(max_length=32, blank=True)
    leased_until = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    error = models.TextField(blank=True)
    stored_result = models.TextField(blank=True)  # JSON

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["state"], condition=models.Q(state="running"), name="one_replay_at_a_time")
        ]

    def __str__(self) -> str:
        changes = [f"with {self.add_gpus:,} more {self.pool_label}"] if self.add_gpus else []
        if nodes := self.remove_nodes:
            listed = compress(nodes)
            changes.append(f"without {listed if len(listed) <= 60 or len(nodes) == 1 else f'{len(nodes):,} nodes'}")
        text = " and ".join(changes)
        return f"{text[:1].upper()}{text[1:]} at {self.provider.name}"

    @property
    def is_open(self) -> bool:
        return self.state in OPEN

    @cached_property
    def result(self) -> Result | None:
        return msgspec.json.decode(self.stored_result, type=Result) if self.stored_result else None
