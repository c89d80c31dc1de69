from collections import Counter, defaultdict
from collections.abc import Collection
from datetime import datetime
from functools import cached_property
from typing import Any

import msgspec
from django.db import models
from django.db.models.functions import Coalesce, Greatest
from django.utils import timezone

from fleet.db import JSONTextField
from fleet.models.providers import Feed, Provider
from fleet.providers.reports import (
    GpuReading,
    GpuReport,
    GpuState,
    HostReading,
    NodeReport,
    NodeState,
    ReservationReport,
)

_IN_USE = (GpuState.ALLOCATED, GpuState.SHARED)


class Machine(models.Model):
    """A machine of a site as its metrics show it, whichever providers report it.

    Its GPUs and its host can have different sources. Each stays with one provider while that one's readings last.
    """

    site = models.CharField(max_length=64)
    key = models.CharField(max_length=255)  # its name without case or port. `fleet.sites` matches others to it
    name = models.CharField(max_length=255)

    gpus = JSONTextField(default=list)
    gpus_provider = models.ForeignKey(Provider, models.SET_NULL, null=True, related_name="+")
    gpus_source = models.CharField(max_length=255, blank=True)
    gpus_at = models.DateTimeField(null=True)
    gpus_until = models.DateTimeField(null=True)  # when they go stale
    gpus_error = models.TextField(blank=True)

    host = JSONTextField(null=True)
    host_provider = models.ForeignKey(Provider, models.SET_NULL, null=True, related_name="+")
    host_source = models.CharField(max_length=255, blank=True)
    host_at = models.DateTimeField(null=True)
    host_until = models.DateTimeField(null=True)

    health_memory = JSONTextField(default=dict)  # by card: the last value of each health signal
    spark = JSONTextField(default=dict)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["site", "key"], name="one_machine_per_name")]

    def __str__(self) -> str:
        return self.name

    @cached_property
    def cards(self) -> list[GpuReading]:
        return msgspec.convert(self.gpus, list[GpuReading], str_keys=True)

    @property
    def host_reading(self) -> HostReading | None:
        return msgspec.convert(self.host, HostReading | None)

    @property
    def gpus_current(self) -> bool:
        return _is_future(self.gpus_until)

    @property
    def util_now(self) -> float | None:
        read = [card.util_pct for card in self.cards if card.util_pct is not None]
        return sum(read) / len(read) if read and self.gpus_current else None

    @property
    def host_current(self) -> bool:
        return _is_future(self.host_until)


def _is_future(until: datetime | None) -> bool:
    return until is not None and until > timezone.now()


class Severity(models.TextChoices):
    FAULT = "fault"  # the GPU is not to be used
    WARNING = "warning"
    NOTICE = "notice"  # recorded, and over at once


class Fault(models.Model):
    machine = models.ForeignKey(Machine, models.CASCADE, related_name="faults")
    card = models.CharField(max_length=255)  # its UUID, or its slot where that is absent or repeated
    gpu_index = models.IntegerField()
    kind = models.CharField(max_length=32)
    code = models.BigIntegerField(null=True)  # the XID, or the count that raised it
    severity = models.CharField(max_length=16, choices=Severity)
    seen_at = models.DateTimeField(db_index=True)
    ended_at = models.DateTimeField(null=True)
    cleared_by = models.CharField(max_length=150, blank=True)

    class Meta:
        indexes = [models.Index(fields=["machine"], condition=models.Q(ended_at=None), name="open_faults")]


class CardChange(models.Model):
    """A card that left a machine, one that came, or both in one slot. They are named as in `Fault.card`."""

    machine = models.ForeignKey(Machine, models.CASCADE, related_name="card_changes")
    gpu_index = models.IntegerField()
    removed = models.CharField(max_length=255, blank=True)
    added = models.CharField(max_length=255, blank=True)
    seen_at = models.DateTimeField(db_index=True)


class Series(models.Model):
    """The history of one machine, or of all the machines of one provider together."""

    machine = models.OneToOneField(Machine, models.CASCADE, null=True, related_name="series")
    provider = models.OneToOneField(Provider, models.CASCADE, null=True, related_name="series")
    pending = models.BinaryField(default=b"")  # the newest frames, until they fill a chunk


class Chunk(models.Model):
    """A stretch of a series at one resolution, packed by `fleet.metrics.frames`."""

    series = models.ForeignKey(Series, models.CASCADE, related_name="chunks", db_index=False)
    step = models.SmallIntegerField()  # seconds; 0 for raw readings
    start = models.BigIntegerField()  # epoch
    data = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["series", "step", "start"], name="one_chunk_per_stretch")]


class NodeQuerySet(models.QuerySet["Node"]):
    def current(self) -> "NodeQuerySet":
        """Each machine that is in a fleet now, once."""
        return self.filter(retired_at=None, duplicate=False)


class Node(models.Model):
    """A node as one provider lists it. Several providers' nodes can be one machine."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="nodes")
    name = models.CharField(max_length=255)
    sort_name = models.CharField(max_length=255)  # puts gpu2 before gpu10
    state = models.CharField(max_length=16)
    native_state = models.CharField(max_length=255, blank=True)
    reason = models.TextField(blank=True)
    reason_by = models.CharField(max_length=255, blank=True)
    reason_at = models.DateTimeField(null=True)
    # While it is out of service by a drain that was asked for here. The provider knows only gpudeck's own account,
    # and some providers keep no reason.
    drained_by = models.CharField(max_length=150, blank=True, default="")
    drain_reason = models.TextField(blank=True, default="")
    unavailable = models.CharField(max_length=255, blank=True)
    partitions = models.JSONField(default=list)
    reported_rack = models.CharField(max_length=255, blank=True, default="")
    cpus_total = models.IntegerField(null=True)
    cpus_allocated = models.IntegerField(null=True)
    mem_total_mib = models.BigIntegerField(null=True)
    mem_allocated_mib = models.BigIntegerField(null=True)
    gpus = models.JSONField(default=list)  # {"index", "model", "state"} for each slot
    gpus_total = models.IntegerField(null=True)
    gpus_allocated = models.IntegerField(null=True)
    gpus_free = models.IntegerField(null=True)
    faulty = models.JSONField(default=list)  # indices of the slots whose GPU has an open fault
    kept = models.JSONField(default=list)  # each a `RestrictedSlots`. It holds people's names, so it is never shown
    labelled = models.JSONField(default=list)  # [card, slot]: where labels put jobs. No slot unless `indexed`
    switched_off = models.BooleanField(default=False)
    scheduled = models.BooleanField(default=True)  # False: known only from its readings
    indexed = models.BooleanField(default=True)  # False: its slots' states are only counts
    details = models.JSONField(default=dict)
    ref = models.JSONField(default=dict)
    feed = models.CharField(max_length=32, blank=True)  # the one that lists it
    machine = models.ForeignKey(Machine, models.SET_NULL, null=True, related_name="nodes")
    duplicate = models.BooleanField(default=False)  # another provider's node is its machine's primary one
    retired_at = models.DateTimeField(null=True)
    fingerprint = models.BigIntegerField(default=0)
    observed_at = models.DateTimeField()

    objects = NodeQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["provider", "name"], name="one_node_per_name")]

    def __str__(self) -> str:
        return self.name

    def free_for_viewer(self, indices: Collection[int]) -> None:
        """Shows one person's reserved slots as free. The node must not be saved or shared afterwards."""
        if indices:
            self.gpus = [{**gpu, "state": GpuState.FREE} if gpu["index"] in indices else gpu for gpu in self.gpus]
            self.count_gpus()

    @property
    def placed(self) -> list[dict[str, Any]]:
        """`gpus`, with slots swapped wherever the exporter's labels show a job on another card than its slot's."""
        if not self.labelled:
            return list(self.gpus)
        slots = {gpu["index"]: gpu for gpu in self.gpus}
        moves = {card: slot for card, slot in self.labelled if card in slots and slot in slots}
        if not self.indexed:
            cards = {card for card, _ in self.labelled if card in slots}
            taken = {index for index, gpu in slots.items() if gpu["state"] in _IN_USE}
            moves = dict(zip(sorted(cards - taken), sorted(taken - cards), strict=False))
        vacated, displaced = set(moves.values()) - set(moves), set(moves) - set(moves.values())
        moves |= dict(zip(sorted(vacated), sorted(displaced), strict=True))
        return [{**slots[moves.get(index, index)], "index": index} for index in slots]

    @property
    def knows_taken_gpus(self) -> bool:
        """Whether it is known which of its GPUs are taken, and not only how many."""
        if self.indexed or not self.labelled:
            return self.indexed
        return {gpu["index"] for gpu in self.placed if gpu["state"] in _IN_USE} == {card for card, _ in self.labelled}

    @property
    def slots(self) -> list[dict[str, Any]]:
        """`placed`, except that a faulty GPU is not free."""
        gpus = self.placed
        if not self.faulty:
            return gpus
        spare = [gpu["index"] for gpu in gpus if gpu["state"] in (GpuState.FREE, GpuState.UNKNOWN)]
        # Where it is not known which GPUs are taken, any spare one may be the faulty one.
        lost = set(self.faulty).intersection(spare) if self.knows_taken_gpus else spare[: len(self.faulty)]
        return [{**gpu, "state": GpuState.UNAVAILABLE} if gpu["index"] in lost else gpu for gpu in gpus]

    def states_by_model(self) -> dict[str, Counter[str]]:
        found = defaultdict(list)
        for gpu in self.slots:
            found[gpu["model"]].append(gpu["state"])
        return {model: Counter(states) for model, states in found.items()}

    def count_gpus(self) -> None:
        states = [gpu["state"] for gpu in self.slots]
        unsure = any(gpu["state"] == GpuState.UNKNOWN for gpu in self.gpus)
        self.gpus_total = len(states)
        self.gpus_allocated = None if unsure else states.count(GpuState.ALLOCATED)
        self.gpus_free = None if GpuState.UNKNOWN in states and not self.unavailable else states.count(GpuState.FREE)

    @property
    def surely_free(self) -> int:
        """What the fleet's totals count, even where `gpus_free` is not known because others may be free too."""
        return sum(gpu["state"] == GpuState.FREE for gpu in self.slots)

    @property
    def gpu_models(self) -> list[str]:
        return list(dict.fromkeys(gpu["model"] for gpu in self.gpus))

    @property
    def rack(self) -> str:
        return self.provider.rack_of(self.name, self.reported_rack)

    @property
    def shown_state(self) -> str:
        return "retired" if self.retired_at else self.state

    @property
    def shown_reason(self) -> str:
        return self.drain_reason or self.reason

    @property
    def shown_reason_by(self) -> str:
        return self.drained_by or self.reason_by

    @property
    def has_stranded_gpus(self) -> bool:
        return any(gpu["state"] == GpuState.UNAVAILABLE for gpu in self.gpus)

    def as_report(self) -> NodeReport:
        return NodeReport(
            name=self.name,
            state=NodeState(self.state),
            native_state=self.native_state,
            reason=self.reason,
            reason_at=self.reason_at,
            ref=self.ref,
            partitions=tuple(self.partitions),
            gpus=msgspec.convert(self.gpus, tuple[GpuReport, ...]),
        )


class NodeEvent(models.Model):
    """A line of a node's page. Its states are finer than the conditions of `NodeInterval`."""

    node = models.ForeignKey(Node, models.CASCADE, related_name="events")
    at = models.DateTimeField(db_index=True)
    state = models.CharField(max_length=16)
    reason = models.TextField(blank=True)


class Condition(models.TextChoices):
    IN_SERVICE = "in service"
    RESERVED = "reserved"
    DRAINED = "drained"  # taken out on purpose: draining and maintenance too
    DOWN = "down"
    UNKNOWN = "not known"


class NodeIntervalQuerySet(models.QuerySet["NodeInterval"]):
    def with_known_until(self) -> "models.QuerySet[Any]":
        """Adds `known_until`: the end, or an open interval's last sighting. The time since then is not known."""
        feed = Feed.objects.filter(provider=models.OuterRef("provider"), name=models.OuterRef("feed"))
        polled = Coalesce(models.Subquery(feed.values("succeeded_at")), "started_at")
        return self.annotate(known_until=Coalesce("ended_at", Greatest(polled, "started_at")))


class NodeInterval(models.Model):
    """One node with so many GPUs of one model in one condition. A node's rows for its models start and end together."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="node_intervals", db_index=False)
    node = models.CharField(max_length=255)  # its name, since the interval outlives the `Node`
    feed = models.CharField(max_length=32)  # the one that watches it
    partitions = models.JSONField(default=list)
    model = models.CharField(max_length=80, blank=True)  # as the provider spells it
    models_since = models.DateTimeField()  # when the node got the models that it has in this interval
    slots = models.IntegerField(null=True)  # cards or slices, as the provider counts them
    gpus = models.FloatField(null=True)  # in whole cards
    condition = models.CharField(max_length=16, choices=Condition)
    reason = models.TextField(blank=True)
    planned = models.BooleanField(default=False)  # the provider itself calls it maintenance, a reboot or a power-down
    observed = models.BooleanField(default=True)  # False: a gap, in which gpudeck did not see the node
    duplicate = models.BooleanField(default=False)  # another provider's intervals count for its machine
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True, db_index=True)

    objects = NodeIntervalQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["provider", "node", "models_since", "model"], name="models_of_nodes"),
            models.Index(fields=["provider", "node"], condition=models.Q(ended_at=None), name="open_node_intervals"),
            models.Index(fields=["provider", "node", "started_at"], name="node_intervals_in_order"),
            models.Index(fields=["provider", "started_at"], name="node_intervals_by_start"),
        ]


class Partition(models.Model):
    provider = models.ForeignKey(Provider, models.CASCADE, related_name="partitions")
    name = models.CharField(max_length=255)
    accepts_jobs = models.BooleanField(null=True)
    max_minutes = models.IntegerField(null=True)


class StandingReservations(models.Manager["Reservation"]):
    def get_queryset(self) -> models.QuerySet["Reservation"]:
        not_over = models.Q(ends_at=None) | models.Q(ends_at__gt=timezone.now()) | ~models.Q(repeats="")
        return super().get_queryset().filter(not_over, confirmed=True, ended_at=None)


class Reservation(models.Model):
    """`objects` has those that are coming or under way. `records` also has those that are over or only asked for."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="reservations")
    name = models.CharField(max_length=255)
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField(null=True)
    nodes = models.JSONField(default=list)
    maintenance = models.BooleanField()
    users = models.JSONField(default=list)
    accounts = models.JSONField(default=list)
    groups = models.JSONField(default=list)
    whole_nodes = models.BooleanField(default=True)
    cores = models.JSONField(default=dict)
    gpus = models.JSONField(default=dict)
    floating = models.BooleanField(default=False)
    repeats = models.CharField(max_length=255, blank=True)
    flexible = models.BooleanField(default=False)
    overlaps = models.BooleanField(default=False)
    magnetic = models.BooleanField(default=False)
    listed = models.BooleanField(default=True)  # False: only gpudeck knows of it, so the scheduler does not heed it
    confirmed = models.BooleanField(default=True)  # False: it was asked for, and the provider has not shown it
    ended_at = models.DateTimeField(null=True)  # when it really stopped standing, which can be before its start
    observed_at = models.DateTimeField(null=True)  # the last read that changed it, or that an action made

    # Of one that was planned here.
    reason = models.TextField(blank=True, default="")
    planned_by = models.CharField(max_length=150, blank=True, default="")
    planned_at = models.DateTimeField(null=True)
    cordon_minutes = models.IntegerField(null=True)  # how long before its start gpudeck takes its nodes out of service
    cordon_at = models.DateTimeField(null=True)

    objects = StandingReservations()
    records = models.Manager["Reservation"]()

    def __str__(self) -> str:
        return self.name

    @property
    def stands(self) -> bool:
        over = self.ends_at is not None and self.ends_at <= timezone.now() and not self.repeats
        return self.confirmed and self.ended_at is None and not over

    @property
    def has_begun(self) -> bool:
        return not self.floating and self.starts_at <= (self.ended_at or timezone.now())

    def as_report(self) -> ReservationReport:
        return msgspec.convert(self, ReservationReport, from_attributes=True)
