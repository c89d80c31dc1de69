"""Storing one poll's readings: on their machines, in history, as faults, and as nodes where no scheduler has them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import product
from operator import attrgetter
from typing import Any

import msgspec
from django.db.models import TextField
from django.db.models.functions import Cast
from django.dispatch import Signal
from django.utils import timezone

from fleet import node_intervals
from fleet.batches import SMALLEST
from fleet.db import rewrite, save_all
from fleet.gpus import MAX_CARDS, by_index, open_faults
from fleet.metrics import history
from fleet.metrics.frames import Frames, fleet_frame, machine_frame, mean
from fleet.metrics.health import FaultDetector
from fleet.models import ChangeCounter, Fault, Feed, Machine, Provider, Series
from fleet.polling.engine import Poll, Writer
from fleet.polling.stores import retire_nodes, store_nodes
from fleet.providers.reports import (
    GpuReading,
    GpuReport,
    GpuState,
    HostReading,
    Metrics,
    MetricsHistory,
    NodeReading,
    NodeReport,
    NodeState,
    host_name,
)
from fleet.providers.utils.text import clean
from fleet.sites import Candidate, MachineNames, choose, is_namesake, link_site

# Sent inside the transaction, with `site`, the `machines` that have new GPU readings, and `max_gap` in seconds.
gpus_read = Signal()

MAX_NOTICES = 5
SHORTEST_GAP = 90  # exporters and Prometheus refresh at their own pace, whatever ours is

# For each part of a machine: the provider that read it, when, and until when that reading is current.
_SOURCE_OF = {part: attrgetter(f"{part}_provider_id", f"{part}_at", f"{part}_until") for part in ("gpus", "host")}
_WRITTEN = [field.name for field in Machine._meta.fields if field.name not in ("id", "site", "key", "name", "gpus")]
_written = attrgetter(*(field.attname for field in Machine._meta.fields if field.name in _WRITTEN))
_cards = msgspec.json.Decoder(list[GpuReading])


@dataclass
class _MachineReadings:
    """What one poll says of one machine."""

    name: str
    gpus: NodeReading | None = None
    host: NodeReading | None = None

    @property
    def names(self) -> list[str]:
        return [reading.node for reading in (self.gpus, self.host) if reading]


def prepare_metrics(poll: Poll, metrics: Metrics) -> Writer:
    failures = {clean(failure.source): clean(failure.message, 500) for failure in metrics.failures}
    named = [text if source in text else f"{source}: {text}" for source, text in failures.items()]
    metrics.notices[:0] = named[:MAX_NOTICES]
    if more := len(named[MAX_NOTICES:]):
        metrics.notices.append(f"{more:,} more targets failed.")
    names = MachineNames.of_site(poll.provider.site, metrics.readings)
    found = _by_machine(names, metrics.readings, metrics.notices)
    # A source that keeps samples of its own, and has a `max_age` for them, may renew them less often than we ask.
    interval = poll.feed.interval
    max_gap = max(SHORTEST_GAP, 2.5 * interval, poll.provider.config().get("max_age", 0) + interval)

    def write() -> None:
        provider = poll.provider
        machines = _site_machines(provider, names, found)
        faults = open_faults(Machine.objects.filter(site=provider.site))
        update = _MachineUpdate(provider, poll.observed_at, timedelta(seconds=max_gap))
        for key, machine in machines.items():
            update.apply(machine, found.get(key) or _MachineReadings(key), faults.get(machine.pk, []), failures)
        rows = [(item.pk, _sparse(item.cards, list[_SparseGpuReading]), *_written(item)) for item in update.touched]
        rewrite(Machine, ["gpus", *_WRITTEN], rows)
        save_all(Fault, update.faults)
        ours = [machine for machine in machines.values() if machine.gpus_provider_id == provider.pk]
        read = [machine for machine in ours if machine.gpus_until and machine.gpus_until > poll.observed_at]
        cards = [card for machine in read for card in machine.cards]
        _record_history(provider, update.frames, {int(poll.observed_at.timestamp()): cards} if cards else {})
        reporting = {key: parts.gpus for key, parts in found.items()}
        if metrics.own_nodes:
            node_intervals.begin_poll(poll.feed, poll.observed_at, {machines[key].name for key in found})
        nodes_changed = metrics.own_nodes and store_own_nodes(
            provider, machines, reporting, set(failures), poll.observed_at
        )
        nodes_changed |= link_site(provider.site, poll.observed_at)
        gpus_read.send(Machine, site=provider.site, machines=update.new_gpu_readings, max_gap=max_gap)
        ChangeCounter.bump("metrics")
        if nodes_changed:
            ChangeCounter.bump("nodes")

    return write


def expire_readings(feed: Feed, **signal: Any) -> None:
    """When no target answers, each machine is as stale as when its own target alone fails."""
    if feed.name != "metrics":
        return
    now, machines = timezone.now(), Machine.objects.filter(site=feed.provider.site)
    expired = machines.filter(gpus_provider=feed.provider, gpus_until__gt=now).update(gpus_until=now)
    if expired + machines.filter(host_provider=feed.provider, host_until__gt=now).update(host_until=now):
        ChangeCounter.bump("metrics")


def prepare_history(poll: Poll, past: MetricsHistory) -> Writer:
    moments = defaultdict(list)
    for reading in past.readings:
        moments[int(reading.at.timestamp())].append(reading)
    names = MachineNames.of_site(poll.provider.site, past.readings)
    found = {at: _by_machine(names, readings, []) for at, readings in moments.items()}

    provider, ours = poll.provider, set[str]()
    every = {key: parts for each in found.values() for key, parts in each.items()}

    def store_machines(keys: Sequence[str]) -> None:
        machines = _site_machines(provider, names, {key: every[key] for key in keys})
        ours.update(key for key in keys if machines[key].gpus_provider_id in (None, provider.pk))
        frames: dict[Machine, Frames] = defaultdict(dict)
        for (at, each), key in product(found.items(), keys):
            if parts := each.get(key):
                cards = (parts.gpus and parts.gpus.gpus) or ()
                frames[machines[key]][at] = machine_frame(cards, parts.host.host if parts.host else None)
        _record_history(provider, frames, {})
        ChangeCounter.bump("metrics")

    poll.in_batches(list(every), store_machines, count=lambda keys: 0, first=SMALLEST)  # each has hours of readings

    def write() -> None:
        fleet: dict[int, list[GpuReading]] = defaultdict(list)
        counted = _already_in_fleet_history(provider, min(found), max(found))
        for at, each in found.items():
            for key, parts in each.items() if at - at % history.FIVE_MINUTES.step not in counted else ():
                if key in ours and parts.gpus and parts.gpus.gpus:
                    fleet[at] += parts.gpus.gpus
        _record_history(provider, {}, fleet)
        ChangeCounter.bump("metrics")

    return write if found else lambda: None


def _already_in_fleet_history(provider: Provider, start: int, end: int) -> set[int]:
    """The five-minute steps in which the fleet's history has these machines already, from a source since replaced."""
    reading = Machine.objects.filter(site=provider.site, gpus_provider__isnull=False).values("gpus_provider")
    replaced = Series.objects.filter(provider__site=provider.site).exclude(provider=provider)
    tier = history.FIVE_MINUTES
    found = history.read(list(replaced.exclude(provider__in=reading)), tier, start - tier.step, end + tier.step)
    return {at for frames in found.values() for at in frames}


def _by_machine(
    names: MachineNames, readings: Sequence[NodeReading], notices: list[str]
) -> dict[str, _MachineReadings]:
    found: dict[str, _MachineReadings] = {}
    for reading in readings:
        name = clean(reading.node)
        parts = found.setdefault(names.key(_key(name)), _MachineReadings(name))
        if reading.gpus and parts.gpus and parts.gpus.gpus and parts.gpus.source != reading.source:
            notices.append(f"{parts.gpus.source} and {reading.source} both report the GPUs of {parts.name}.")
        elif reading.gpus is not None and not (parts.gpus and parts.gpus.gpus):
            parts.gpus = reading
        if reading.host and not parts.host:
            parts.host = reading
    return found


def _key(name: str) -> str:
    return clean(host_name(name))  # in lower case it can be longer


def _site_machines(provider: Provider, names: MachineNames, found: dict[str, _MachineReadings]) -> dict[str, Machine]:
    """All the site's machines, with new ones created. Those in `found` have its keys, and the rest have other keys.

    Their `cards` are decoded straight from the JSON text, since loading `gpus` first takes several times as long.
    """
    site, stored = provider.site, {}
    for machine in Machine.objects.filter(site=site).defer("gpus").annotate(gpus_text=Cast("gpus", TextField())):
        machine.cards = _cards.decode(vars(machine).pop("gpus_text"))
        stored[machine.pk] = machine
    alike = names.grouped(Candidate(item.pk, item.key, item.gpus_at) for item in stored.values())
    machines, new = {}, {}
    for key, parts in found.items():
        pk, name = choose(alike[key], [parts.name, *parts.names]), parts.name
        # Only one provider's UUIDs are sure to be written alike.
        if pk and parts.gpus and stored[pk].gpus_provider_id == provider.pk and is_namesake(stored[pk], parts.gpus):
            name = clean(parts.gpus.node)
            pk = next((item.pk for item in alike[key] if item.key == _key(name)), None)
        if pk:
            machines[key] = stored.pop(pk)
        else:
            new[key] = Machine(site=site, key=_key(name), name=name)
    created = Machine.objects.bulk_create(new.values(), 500)
    Series.objects.bulk_create([Series(machine=machine) for machine in created], 500)
    return machines | new | {f" {pk}": machine for pk, machine in stored.items()}


def _record_history(provider: Provider, frames: dict[Machine, Frames], fleet: dict[int, list[GpuReading]]) -> None:
    by_id = {machine.pk: each for machine, each in frames.items()}
    stored = Series.objects.filter(machine__site=provider.site)
    new = {series: by_id[series.machine_id] for series in stored if series.machine_id in by_id}
    if fleet:
        new[Series.objects.get_or_create(provider=provider)[0]] = {at: fleet_frame(fleet[at]) for at in fleet}
    history.record(new)


class _MachineUpdate:
    """Applies one poll to machines in memory, and collects what must be written."""

    def __init__(self, provider: Provider, now: datetime, max_gap: timedelta) -> None:
        self.provider = provider
        self.now = now
        self.max_gap = max_gap
        self.touched: list[Machine] = []
        self.new_gpu_readings: list[Machine] = []
        self.faults: list[Fault] = []
        self.frames: dict[Machine, Frames] = {}

    def apply(self, machine: Machine, parts: _MachineReadings, faults: list[Fault], failures: dict[str, str]) -> None:
        gpus = self._accept(machine, "gpus", parts.gpus)
        host = self._accept(machine, "host", parts.host)
        if machine.gpus_provider_id == self.provider.pk and not parts.gpus:
            machine.gpus_error = failures.get(machine.gpus_source, "Its target no longer reports it.")
        cards = self._gpus(machine, gpus, faults) if gpus else []
        figures = self._host(machine, host) if host else None
        if newest := gpus or host:
            self.frames[machine] = {int(newest.at.timestamp()): machine_frame(cards, figures)}
        if gpus or host or self.provider.pk in (machine.gpus_provider_id, machine.host_provider_id):
            self.touched.append(machine)

    def _accept(self, machine: Machine, part: str, reading: NodeReading | None) -> NodeReading | None:
        """The reading, if it is new and this provider is, or may become, the source of that part."""
        owner, at, until = _SOURCE_OF[part](machine)
        if reading is None:
            if owner == self.provider.pk and until:
                setattr(machine, f"{part}_until", min(until, self.now))
            return None
        if owner != self.provider.pk and until and until > self.now:
            return None
        setattr(machine, f"{part}_until", reading.at + self.max_gap)
        # The same sample comes again from a Prometheus that scrapes less often than we ask.
        # One that is far older than the last shows that our clock was set back.
        seen = at and owner == self.provider.pk and -self.max_gap < reading.at - at < timedelta(seconds=0.5)
        return None if seen else reading

    def _gpus(self, machine: Machine, reading: NodeReading, faults: list[Fault]) -> list[GpuReading]:
        cards = [_storable(card) for card in (reading.gpus or ())[:MAX_CARDS]]
        detector = FaultDetector(machine, faults, reading.at, self.provider.pk)
        detector.run(cards)
        self.faults += detector.changed
        machine.cards = cards
        machine.gpus_provider_id, machine.gpus_source = self.provider.pk, clean(reading.source)
        machine.gpus_at, machine.gpus_error = reading.at, ""
        if use := [card.util_pct for card in cards if card.util_pct is not None]:
            machine.spark = history.advance_sparkline(machine.spark, reading.at, mean(use))
        self.new_gpu_readings.append(machine)
        return cards

    def _host(self, machine: Machine, reading: NodeReading) -> HostReading:
        assert reading.host
        host, before = reading.host, machine.host_reading
        host.disk_mount = host.disk_mount and clean(host.disk_mount)
        if host.cpu_pct is None and before and machine.host_at and reading.at - machine.host_at < self.max_gap:
            host.cpu_pct = _cpu_pct(before, host, (reading.at - machine.host_at).total_seconds())
        machine.host, machine.host_at = msgspec.to_builtins(_sparse(host, _SparseHostReading)), reading.at
        machine.host_provider_id, machine.host_source = self.provider.pk, clean(reading.source)
        return host


def _cpu_pct(before: HostReading, now: HostReading, seconds: float) -> float | None:
    if before.cpu_idle_seconds is None or now.cpu_idle_seconds is None or not now.cpu_count or seconds <= 0:
        return None
    idle = now.cpu_idle_seconds - before.cpu_idle_seconds
    return None if idle < 0 else max(0.0, 100 - 100 * idle / seconds / now.cpu_count)  # less than before: a reboot


def _storable(card: GpuReading) -> GpuReading:
    card.uuid, card.model = card.uuid and clean(card.uuid), card.model and clean(card.model, 80)
    card.workloads = tuple(map(clean, card.workloads))
    for part in card.mig:
        part.profile, part.workloads = part.profile and clean(part.profile), tuple(map(clean, part.workloads))
    return card


class _SparseGpuReading(GpuReading, omit_defaults=True):
    pass


class _SparseHostReading(HostReading, omit_defaults=True):
    pass


def _sparse(readings: object, shape: type) -> Any:
    """In a shape whose JSON leaves out what is unknown."""
    return msgspec.convert(readings, shape, from_attributes=True)


def store_own_nodes(
    provider: Provider,
    machines: Mapping[str, Machine],
    reporting: Mapping[str, NodeReading | None],
    failing: set[str],
    observed_at: datetime,
) -> bool:
    """Lists the provider's machines as nodes of its own, which count where no scheduler of the site knows them.

    A machine whose target fails stays, with nothing known of it. One with no target any more is retired.
    """
    known = set(provider.nodes.filter(retired_at=None).values_list("name", flat=True))
    reports = []
    for key, machine in machines.items():
        if reading := reporting.get(key):
            reports.append(_node_report(machine.name, reading.gpus or (), answering=True))
        elif machine.name in known and {machine.gpus_source, machine.host_source} & failing:
            reports.append(_node_report(machine.name, machine.cards, answering=False))
        elif key in reporting:
            reports.append(_node_report(machine.name, (), answering=True))
    changed = store_nodes(provider, reports, observed_at)
    return retire_nodes(provider, observed_at, keep={report.name for report in reports}) or changed


def _node_report(name: str, cards: Sequence[GpuReading], *, answering: bool) -> NodeReport:
    gpus = tuple(
        GpuReport(index, card.model or "", _gpu_state(card) if answering else GpuState.UNKNOWN)
        for index, card in by_index(cards).items()
    )
    states = {gpu.state for gpu in gpus}
    if not answering:
        return NodeReport(name=name, state=NodeState.UNKNOWN, reason="It is not answering", gpus=gpus, scheduled=False)
    if not states or GpuState.UNKNOWN in states:
        state = NodeState.UP
    else:
        state = (
            NodeState.MIXED if len(states) > 1 else NodeState.IDLE if GpuState.FREE in states else NodeState.ALLOCATED
        )
    return NodeReport(name=name, state=state, gpus=gpus, scheduled=False)


def _gpu_state(card: GpuReading) -> GpuState:
    """An exporter cannot tell a free GPU from one that is held and idle."""
    if card.in_use or card.workloads:
        return GpuState.ALLOCATED
    return GpuState.UNKNOWN if card.in_use is None else GpuState.FREE
