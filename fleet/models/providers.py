from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.utils import timezone

from fleet import encryption
from fleet.providers.base import Adapter
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.registry import kinds
from fleet.providers.utils.deadline import Deadline
from fleet.racks import racks_by_node

TOKEN_WARNING = timedelta(days=3)
RESTING_DELAY = timedelta(days=3650)  # a feed with nothing to watch rests: its next poll is put this far off


def new_cluster() -> str:
    return uuid4().hex


class Provider(models.Model):
    name = models.CharField(max_length=64, unique=True)
    kind = models.CharField(max_length=64)
    site = models.CharField(max_length=64)  # from its settings, unless `fleet.clusters` has joined that to another
    default_site = models.CharField(max_length=64, blank=True, default="")  # set once it is renamed or moved
    former_names = models.JSONField(default=list)
    cluster = models.CharField(max_length=32, default=new_cluster)  # equal for providers of one cluster or account
    cluster_identity = models.JSONField(default=dict)  # a `ClusterIdentity`
    settings = models.JSONField(default=dict)  # as given, less the secrets
    secrets = models.TextField(blank=True)  # encrypted
    facts = models.JSONField(default=dict)  # what its adapter has learned
    token_expires_at = models.DateTimeField(null=True)
    archived_at = models.DateTimeField(null=True)
    deleting = models.BooleanField(default=False)  # it is archived, and part of its data may be gone

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def adapter_class(self) -> type[Adapter]:
        if self.kind not in kinds():
            raise ProviderError(Cause.SETTINGS, f"The package that adds the provider kind '{self.kind}' is missing.")
        return kinds()[self.kind]

    def config(self) -> dict[str, Any]:
        return self.adapter_class.with_defaults(self.settings)

    def offline_adapter(self) -> Adapter:
        """An adapter for questions that need no call. It has neither credentials nor time to make one.

        `fleet.polling.engine.online_adapter` gives one that can call the provider.
        """
        return self.adapter_class(self.config(), self.facts, Deadline(0))

    def rack_of(self, node: str, reported: str) -> str:
        """What an admin has stated comes before what the provider reports."""
        return racks_by_node(self.settings.get("racks", "")).get(node.lower(), reported)

    def lock(self) -> None:
        """Locks all that storing its jobs can write to. A hub's server can run as a job in any site."""
        hubs = [kind for kind, adapter in kinds().items() if adapter.fronts_jobs]
        self.lock_all(Q() if self.kind in hubs else Q(site=self.site) | Q(kind__in=hubs))

    @classmethod
    def lock_site(cls, site: str) -> None:
        """Locks the site for writing until the transaction ends. A site's providers write to the same machines."""
        cls.lock_all(Q(site=site))

    @classmethod
    def lock_all(cls, *only: Q) -> None:
        list(cls.objects.select_for_update(no_key=True).filter(*only).order_by("pk").values_list("pk"))

    @property
    def needs_credentials(self) -> bool:
        """As after a restore without the key."""
        return encryption.is_unreadable(self.secrets)

    @property
    def paused(self) -> bool:
        return bool(self.settings.get("paused"))

    @property
    def token_expiring(self) -> bool:
        return self.token_expires_at is not None and self.token_expires_at < timezone.now() + TOKEN_WARNING

    @property
    def token_expired(self) -> bool:
        return self.token_expires_at is not None and self.token_expires_at < timezone.now()

    @property
    def why_no_actions(self) -> str:
        if self.archived_at:
            return f"The provider {self.name} is archived."
        if self.paused:
            return f"The provider {self.name} is paused."
        if self.settings.get("read_only"):
            return f"The provider {self.name} is set to read only."
        return "" if self.kind in kinds() else f"The provider kind '{self.kind}' is not installed."


@dataclass
class Progress:
    """How far a large poll has come with storing its records."""

    stored: int = 0
    total: int = 0  # that have been read so far
    more: bool = False  # the next poll reads on, and adds to both

    def __str__(self) -> str:
        return f"{self.stored:,} of {self.total:,} records stored{', with more to read' * self.more}"

    @property
    def between_polls(self) -> bool:
        return self.more and self.stored == self.total


class Feed(models.Model):
    provider = models.ForeignKey(Provider, models.CASCADE, related_name="feeds")
    name = models.CharField(max_length=32)
    interval = models.PositiveIntegerField()  # seconds
    essential = models.BooleanField(default=True)
    due_at = models.DateTimeField(null=True)  # None while its provider is paused or archived
    dispatched_at = models.DateTimeField(null=True)
    lease = models.CharField(max_length=32, blank=True)
    leased_until = models.DateTimeField(null=True)
    succeeded_at = models.DateTimeField(null=True)  # when the last good poll began: the age of its data
    duration = models.FloatField(null=True)  # seconds that the last poll took, with storing
    failures = models.PositiveIntegerField(default=0)  # in a row
    error = models.TextField(blank=True)  # for admins: see `Freshness.shown_to`
    cause = models.CharField(max_length=16, blank=True, default="")  # of `error`
    offered = models.BooleanField(default=True)
    notices = models.JSONField(default=list)
    job_kinds = models.JSONField(default=list)  # those that its last good poll listed
    last_progress = models.JSONField(null=True)  # a `Progress`

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["provider", "name"], name="one_feed_per_name")]

    def __str__(self) -> str:
        return f"{self.provider.name}/{self.name}"

    @property
    def progress(self) -> Progress | None:
        """None unless a large poll is under way. One whose worker died shows until its lease ends."""
        if not (self.last_progress and self.due_at):
            return None
        progress = Progress(**self.last_progress)
        leased = self.leased_until is not None and self.leased_until > timezone.now()
        return progress if leased or progress.between_polls else None

    @property
    def resting(self) -> bool:
        return self.due_at is not None and self.due_at > timezone.now() + RESTING_DELAY / 2

    @property
    def stale(self) -> bool:
        if not self.offered or self.resting:
            return False
        if self.failures or self.succeeded_at is None or self.due_at is None:
            return True
        return timezone.now() - self.succeeded_at > self.allowance

    @property
    def allowance(self) -> timedelta:
        """The longest time between two good polls that is not a gap."""
        return timedelta(seconds=2 * (self.interval + (self.duration or 0)) + 15)

    def follows(self, at: datetime) -> bool:
        """Whether a poll at this time comes after a good one with no gap."""
        return self.succeeded_at is not None and at - self.succeeded_at <= self.allowance

    @property
    def status(self) -> str:
        if self.due_at is None:
            return "paused"
        if not self.offered:
            return "not offered"
        if self.resting:
            return "resting"
        if self.progress:
            return "importing"
        if self.failures:
            return "failing"
        if self.succeeded_at is None:
            return "waiting"
        return "stale" if self.stale else "current"


class Identity(models.Model):
    """A provider's name for one of our people."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="identities")
    username = models.CharField("user name at the provider", max_length=255)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="identities")

    class Meta:
        verbose_name = "linked provider name"
        constraints = [models.UniqueConstraint(fields=["provider", "username"], name="one_person_per_provider_name")]

    def __str__(self) -> str:
        return f"{self.username} on {self.provider.name}"
