"""From node, partition and reservation records to reports, with an honest count of free GPUs."""

from collections.abc import Sequence
from datetime import UTC, datetime

from fleet.providers.reports import GpuReport, GpuState, NodeListing, NodeReport, NodeState, PartitionReport
from fleet.providers.slurm import gres, wire
from fleet.providers.slurm.keeping import Booking, bookings, keep
from fleet.providers.slurm.replies import Records
from fleet.providers.slurm.reservations import reservation_reports
from fleet.providers.slurm.wire import count, moment, words

LEAST_MEMORY_MIB = 1024  # with less, no GPU job can start

_IN_SERVICE = {"IDLE": NodeState.IDLE, "MIXED": NodeState.MIXED, "ALLOCATED": NodeState.ALLOCATED}
_DOWN = {"DOWN", "ERROR", "NOT_RESPONDING", "NO_RESPOND", "INVALID_REG", "INVALID", "FUTURE"}
_OFF = {"POWERING_UP", "POWERING_DOWN", "POWERED_DOWN", "REBOOT_ISSUED"}  # Slurm expects no answer from it
_GOING_OFF = {"REBOOT_ISSUED": "The node is rebooting", "POWERING_DOWN": "The node is powering down"}
# Slurm does these once the node is idle. Until then it starts new jobs there, unless the node is draining too.
_WHEN_IDLE = {"REBOOT_REQUESTED": "The node is about to reboot", "POWER_DOWN": "The node is about to power down"}
_UNAVAILABLE = {
    NodeState.DOWN: "The node is down",
    NodeState.DRAINED: "The node is drained",
    NodeState.DRAINING: "The node is draining",
    NodeState.MAINTENANCE: "The node is under maintenance",
    NodeState.UNKNOWN: "The node's state is not known",
}


def node_listing(
    nodes: Records[wire.Node], partitions: list[wire.Partition], reservations: list[wire.Reservation]
) -> NodeListing:
    booked = reservation_reports(reservations, nodes=nodes.items)
    active = bookings(booked, reservations, nodes.items, datetime.now(UTC))
    closed = {partition.name for partition in partitions if partition.accepts_jobs is False}
    return NodeListing(
        nodes=nodes.convert(lambda node: node_report(node, active.get(node.name, ()), closed), lambda node: node.name),
        partitions=[PartitionReport(item.name, item.accepts_jobs, item.max_minutes) for item in partitions],
        reservations=booked,
        unreadable=nodes.unreadable,
        complete=nodes.complete,
        notices=nodes.notices,
    )


def node_report(node: wire.Node, booked: Sequence[Booking], closed: set[str]) -> NodeReport:
    base, *listed = words(node.state) + words(node.state_flags) or [""]
    flags = set(listed)
    memory = count(node.real_memory)
    report = NodeReport(
        name=node.name,
        state=_state(base, flags, booked),
        native_state="+".join([base, *listed]),
        reason=node.reason or "",
        reason_by=(node.reason and node.reason_set_by_user) or "",
        reason_at=moment(node.reason_changed_at) if node.reason else None,
        partitions=tuple(node.partitions or ()),
        cpus_total=count(node.effective_cpus) or count(node.cpus),
        cpus_allocated=count(node.alloc_cpus),
        mem_total_mib=memory and max(0, memory - (count(node.specialized_memory) or 0)),
        mem_allocated_mib=count(node.alloc_memory),
        switched_off=bool(flags & _OFF),
    )
    report.unavailable = _why_unavailable(report, base, flags, closed)
    if not report.unavailable and report.state is NodeState.RESERVED and not booked:
        report.unavailable = "The node is reserved"  # by one that PrivateData hides from us
    report.gpus = _slots(node, GpuState.UNAVAILABLE if report.unavailable else GpuState.FREE)
    if not report.unavailable and (booked or node.owner or node.mcs_label):
        spare = keep(node, report.gpus, booked)
        states = dict.fromkeys(spare.unsure, GpuState.UNKNOWN) | dict.fromkeys(spare.closed, GpuState.UNAVAILABLE)
        report.gpus = tuple(GpuReport(gpu.index, gpu.model, states.get(gpu.index, gpu.state)) for gpu in report.gpus)
        report.kept, report.unavailable = tuple(item for item in spare.kept if item.indices), spare.why
    return report


def _state(base: str, flags: set[str], booked: Sequence[Booking]) -> NodeState:
    # For a reboot Slurm itself sets the node down. If it is not back in time, that flag goes and DOWN stays.
    if "REBOOT_ISSUED" in flags and base == "DOWN":
        return NodeState.MAINTENANCE
    if base in _DOWN or (flags - {"NOT_RESPONDING", "NO_RESPOND"} if flags & _OFF else flags) & _DOWN:
        return NodeState.DOWN
    idle = base == "IDLE" and "COMPLETING" not in flags
    if flags & {"DRAIN", "FAIL"}:
        return NodeState.DRAINED if idle else NodeState.DRAINING
    if _going_off(base, flags) or flags & {"MAINTENANCE", "MAINT"} or any(item.report.maintenance for item in booked):
        return NodeState.MAINTENANCE
    # Slurm sets the flag for a reservation of a few cores too.
    if any(item.report.whole_nodes for item in booked) or ("RESERVED" in flags and not booked):
        return NodeState.RESERVED
    return _IN_SERVICE.get(base, NodeState.UNKNOWN)


def _going_off(base: str, flags: set[str]) -> str:
    signs = _GOING_OFF | _WHEN_IDLE if base == "IDLE" else _GOING_OFF
    return next((why for flag, why in signs.items() if flag in flags), "")


def _why_unavailable(node: NodeReport, base: str, flags: set[str], closed: set[str]) -> str:
    """To everyone."""
    if node.state in _UNAVAILABLE:
        return (node.state is NodeState.MAINTENANCE and _going_off(base, flags)) or _UNAVAILABLE[node.state]
    if base not in _IN_SERVICE:
        return _UNAVAILABLE[NodeState.UNKNOWN]
    if node.partitions and closed.issuperset(node.partitions):
        return "Its partitions take no jobs"
    if "BLOCKED" in flags:
        return "A job has the node's part of the network to itself"
    if base == "ALLOCATED" or _used_up(node.cpus_allocated, node.cpus_total):
        return "No CPU is left on the node"
    if _used_up(node.mem_allocated_mib, node.mem_total_mib, LEAST_MEMORY_MIB):
        return "No memory is left on the node"
    return ""


def _used_up(allocated: int | None, total: int | None, least: int = 1) -> bool:
    return bool(allocated and total and total - allocated < least)


def _slots(node: wire.Node, spare: GpuState) -> tuple[GpuReport, ...]:
    configured = gres.gpu_entries(node.gres)
    if sum(entry.amount for entry in configured) > gres.MAX_GPUS_PER_NODE:
        raise ValueError(f"it claims more than {gres.MAX_GPUS_PER_NODE} GPUs")
    used = gres.gpu_entries(node.gres_used)
    models = _slot_models([entry.model for entry in configured for _ in range(entry.amount)], used)
    unused = spare if used or "IDLE" in words(node.state) else GpuState.UNKNOWN
    states = [unused] * len(models)
    for entry in used:
        named = [index for index in entry.indices() if index < len(models)]
        # With no device files Slurm gives only a count, and the first slots of that model stand in.
        others = [i for i, model in enumerate(models) if entry.model in ("", model) and i not in named]
        for index in (named + [i for i in others if states[i] is unused])[: entry.amount]:
            states[index] = GpuState.ALLOCATED
    for entry in gres.resources(node.gres_used):
        if entry.name in ("shard", "mps") and entry.amount:
            _mark_shared(entry, models, states)
    return tuple(
        GpuReport(index, model, state) for index, (model, state) in enumerate(zip(models, states, strict=True))
    )


def _slot_models(in_order: list[str], used: list[gres.Resource]) -> list[str]:
    """Indices follow the device files, which need not follow the order of `gres`: believe the ones in use."""
    pool = list(in_order)
    known: dict[int, str] = {}
    for entry in used:
        for index in entry.indices():
            if index < len(in_order) and index not in known and entry.model in pool:
                known[index] = entry.model
                pool.remove(entry.model)
    rest = iter(pool)
    return [known[index] if index in known else next(rest) for index in range(len(in_order))]


def _mark_shared(entry: gres.Resource, models: list[str], states: list[GpuState]) -> None:
    """A card with a shard or MPS share in use cannot be had whole."""
    cards = [index for index, model in enumerate(models) if entry.model in ("", model)]
    shares = entry.note.split(",") if "/" in entry.note and "N/A" not in entry.note else []
    for position, index in enumerate(cards):
        if states[index] is GpuState.ALLOCATED:
            continue
        if len(shares) != len(cards):
            states[index] = GpuState.UNKNOWN
        elif not shares[position].startswith("0/"):
            states[index] = GpuState.SHARED
