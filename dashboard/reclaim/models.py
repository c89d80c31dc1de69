"""Reclaim's policies, exemptions and cases.

The tables keep the names that they had in the alerts app, because backups, and the ids that a restore carries over,
go by table name.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.db import models
from django.utils import timezone

from dashboard.alerts.models import ALERTS_KEPT, NOTICES_TOPIC, Delivery
from fleet.cache import shared
from fleet.models import Action, ActionState, Provider
from fleet.permissions import Actor
from fleet.providers.reports import LIVE_STATES
from fleet.providers.utils.text import duration
from jobs.models import Attempt, Job

CASES_TOPIC = "reclaim cases"
WARNING_TOPIC = "reclaim"  # of its mails

MINUTE, HOUR = 60, 3600


class Mode(models.TextChoices):
    TRIAL = "trial", "Trial: only list what would be stopped"
    ENFORCE = "enforce", "Enforce: warn twice, then stop"
    OFF = "off", "Off: leave these jobs alone"


class Policy(models.Model):
    """For a provider, a project, or a project at one provider. All times are in seconds."""

    provider = models.ForeignKey(Provider, models.CASCADE, null=True, blank=True, related_name="+")
    project = models.CharField(max_length=255, blank=True)
    mode = models.CharField(max_length=16, choices=Mode, default=Mode.TRIAL)

    # For a job that has been idle since it began.
    warn_after = models.IntegerField(default=60 * MINUTE)
    warn_again_after = models.IntegerField(default=105 * MINUTE)
    stop_after = models.IntegerField(default=120 * MINUTE)
    # For one that has worked, or may have.
    later_warn_after = models.IntegerField(default=4 * HOUR)
    later_warn_again_after = models.IntegerField(default=285 * MINUTE)
    later_stop_after = models.IntegerField(default=5 * HOUR)

    snooze = models.IntegerField(default=8 * HOUR)
    stops_per_hour = models.IntegerField(default=5)
    exempt_owners = models.JSONField(default=list, blank=True)
    exempt_projects = models.JSONField(default=list, blank=True)
    exempt_partitions = models.JSONField(default=list, blank=True)
    exempt_qos = models.JSONField(default=list, blank=True)
    exempt_limit = models.IntegerField(null=True, blank=True)  # jobs whose time limit is at most this

    changed_by = models.CharField(max_length=150, blank=True)
    changed_at = models.DateTimeField(auto_now=True)

    class Meta:
        db_table = "alerts_policy"
        constraints = [
            models.UniqueConstraint(fields=["provider", "project"], name="one_policy_per_scope"),
            models.UniqueConstraint(
                fields=["project"], condition=models.Q(provider=None), name="one_policy_per_project"
            ),
        ]

    def __str__(self) -> str:
        if not self.project:
            return str(self.provider)
        return f"project {self.project}" + (f" on {self.provider}" if self.provider else "")

    @property
    def exemptions(self) -> list[str]:
        short = [f"time limits up to {duration(self.exempt_limit)}"] if self.exempt_limit else []
        return [*self.exempt_owners, *self.exempt_projects, *self.exempt_partitions, *self.exempt_qos, *short]

    def windows(self, *, from_start: bool) -> tuple[int, int, int]:
        if from_start:
            return self.warn_after, self.warn_again_after, self.stop_after
        return self.later_warn_after, self.later_warn_again_after, self.later_stop_after


def policy_for(policies: Sequence[Policy], jobs: Sequence[Job]) -> Policy | None:
    """The narrowest policy that covers them. `jobs` is one job, or a server and then what it runs as."""
    by_scope = {(policy.provider_id, policy.project.casefold()): policy for policy in policies}
    scopes: list[tuple[int | None, str]] = [(job.provider_id, job.project.casefold()) for job in jobs if job.project]
    scopes += [(None, job.project.casefold()) for job in jobs if job.project]
    scopes += [(job.provider_id, "") for job in jobs]
    return next((by_scope[scope] for scope in scopes if scope in by_scope), None)


def why_exempt(policy: Policy, jobs: Sequence[Job]) -> str:
    for job in jobs:
        lists = (
            ("owner", job.owner, policy.exempt_owners),
            ("project", job.project, policy.exempt_projects),
            ("partition", job.partition, policy.exempt_partitions),
            ("QOS", job.details.get("QOS"), policy.exempt_qos),
        )
        for what, value, exempt in lists:
            if value and value.casefold() in map(str.casefold, exempt):
                return f"Its {what} is exempt."
        if policy.exempt_limit and job.time_limit and job.time_limit * 60 <= policy.exempt_limit:
            return "Jobs with so short a time limit are exempt."
    return ""


class IndexOrder(models.Model):
    """An admin's confirmation that this scheduler and its site's readings number GPUs alike."""

    provider = models.OneToOneField(Provider, models.CASCADE, primary_key=True, related_name="+")
    confirmed_by = models.CharField(max_length=150)
    confirmed_at = models.DateTimeField(default=timezone.now)

    class Meta:
        db_table = "alerts_indexorder"


class Exemption(models.Model):
    """Keeps reclaim away from one job, for a while (a snooze) or for as long as the job lasts."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="exemption")
    until = models.DateTimeField(null=True)  # None: for as long as the job lasts
    granted_by = models.CharField(max_length=150)
    times = models.IntegerField(default=0)

    class Meta:
        db_table = "alerts_reprieve"


def active_exemptions() -> models.QuerySet[Exemption]:
    return Exemption.objects.filter(
        models.Q(until=None) | models.Q(until__gt=timezone.now()), job__state__in=LIVE_STATES
    )


class Case(models.Model):
    """One unbroken stretch in which all the GPUs of one attempt were idle, and what reclaim did about it."""

    policy = models.ForeignKey(Policy, models.SET_NULL, null=True, related_name="cases")
    trial = models.BooleanField()
    job = models.ForeignKey(Job, models.CASCADE, related_name="reclaim_cases")  # the one to stop
    job_attempt = models.CharField(max_length=255, blank=True)  # as an action names it
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="+")  # the one with the readings
    gpus = models.IntegerField()
    idle_since = models.DateTimeField()
    opened_at = models.DateTimeField(default=timezone.now)
    held_back = models.TextField(blank=True)  # why it cannot go on

    first_warning = models.ForeignKey(Delivery, models.SET_NULL, null=True, related_name="+")
    second_warning = models.ForeignKey(Delivery, models.SET_NULL, null=True, related_name="+")
    stop_at = models.DateTimeField(null=True)  # never sooner than the owner's warnings said
    stopped_at = models.DateTimeField(null=True, db_index=True)  # when the stop was asked for, or would have been
    action = models.ForeignKey(Action, models.SET_NULL, null=True, related_name="+")
    saved_gpu_hours = models.FloatField(null=True)
    closed_at = models.DateTimeField(null=True)
    outcome = models.TextField(blank=True)

    class Meta:
        db_table = "alerts_case"
        constraints = [
            models.UniqueConstraint(fields=["job"], condition=models.Q(closed_at=None), name="one_open_case_per_job")
        ]

    @property
    def stage(self) -> str:
        if self.action:
            if self.action.is_open:
                return "stopping"
            return "stopped" if self.action.state == ActionState.CONFIRMED else "not confirmed"
        if self.trial and self.stopped_at:
            return "would be stopped"
        if self.closed_at:
            return "left alone"
        if self.held_back:
            return "held back"
        warned = sum(1 for item in (self.first_warning, self.second_warning) if item and item.delivered_at)
        return ("idle", "warned", "warned twice")[warned]


class OpenCase(NamedTuple):
    idle_since: datetime
    stop_at: datetime | None
    held_back: str
    action: int | None


@shared(CASES_TOPIC, NOTICES_TOPIC)  # an exemption closes its case
def open_cases() -> dict[int, OpenCase]:
    """By job, of the policies that are enforced."""
    cases = Case.objects.filter(closed_at=None, trial=False).values_list("job", *OpenCase._fields)
    return {job: OpenCase(*rest) for job, *rest in cases}


def visible_cases(actor: Actor) -> models.QuerySet[Case]:
    """Operators see all. Others see those in which they were warned."""
    return Case.objects.filter(models.Q() if actor.is_operator else models.Q(first_warning__user=actor.user_id))


def expired_rows(now: datetime, cutoff: datetime) -> list[models.QuerySet[Any]]:
    """A case that led to a stop is kept as long as actions are, until `cutoff`. The others go with the alerts."""
    return [
        Case.objects.filter(closed_at__lt=cutoff),
        Case.objects.filter(closed_at__lt=max(cutoff, now - ALERTS_KEPT), stopped_at=None),
    ]
