"""Which of a node's spare GPUs Slurm keeps for some people: by a reservation, for one user, or under an MCS label."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from fleet.providers.reports import GpuReport, GpuState, ReservationReport, RestrictedSlots
from fleet.providers.slurm import gres, wire
from fleet.providers.slurm.wire import count


class Range(NamedTuple):
    least: int
    most: int


class Booking(NamedTuple):
    """A reservation that is under way, as it bears on one of its nodes."""

    report: ReservationReport
    cpus: Range
    gpus_elsewhere: Counter[str]  # on its other nodes, by model; "" counts all


class Spare(NamedTuple):
    """What has become of a node's spare GPUs."""

    kept: tuple[RestrictedSlots, ...] = ()
    closed: frozenset[int] = frozenset()  # to everyone else
    unsure: frozenset[int] = frozenset()
    why: str = ""  # where all are closed


def bookings(
    reports: Iterable[ReservationReport], records: Iterable[wire.Reservation], nodes: Sequence[wire.Node], now: datetime
) -> dict[str, list[Booking]]:
    """By node."""
    core_counts = {record.name: count(record.core_count) for record in records}
    by_name = {node.name: node for node in nodes}
    found = defaultdict(list)
    for report in reports:
        if report.starts_at <= now and (report.ends_at is None or now < report.ends_at):
            its_nodes = [by_name[name] for name in report.nodes if name in by_name]
            sizes = {node.name: _gpus_by_model(node) for node in its_nodes} if report.gpus else {}
            total = sum(sizes.values(), Counter[str]())
            for node in its_nodes:
                cpus = _reserved_cpus(report, core_counts[report.name], node)
                found[node.name].append(Booking(report, cpus, total - sizes.get(node.name, Counter())))
    return found


def _gpus_by_model(node: wire.Node) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for entry in gres.gpu_entries(node.gres):
        sizes.update(dict.fromkeys({entry.model, ""}, entry.amount))
    return sizes


def _reserved_cpus(report: ReservationReport, core_count: int | None, node: wire.Node) -> Range:
    threads = count(node.threads) or 1
    if report.cores:
        return Range(*[report.cores.get(node.name, 0) * threads] * 2)
    # Up to 22.05 slurmrestd gives only the sum, of which each node has at least one core.
    most = (core_count - len(report.nodes) + 1) * threads if core_count else count(node.cpus) or 0
    return Range(most if core_count and len(report.nodes) == 1 else threads, most)


def keep(node: wire.Node, gpus: Sequence[GpuReport], here: Sequence[Booking]) -> Spare:
    spare = tuple(gpu.index for gpu in gpus if gpu.state is GpuState.FREE)
    owner, labelled = node.owner or "", bool(node.mcs_label)

    def kept(indices: Iterable[int], reservation: str = "") -> RestrictedSlots:
        return RestrictedSlots(tuple(indices), reservation, owner, labelled)

    if whole := [item.report for item in here if item.report.whole_nodes]:
        # Of two on one node, Slurm starts only the jobs of one that may overlap.
        usable = [report for report in whole if report.overlaps or len(whole) == 1]
        return Spare(tuple(kept(spare, report.name) for report in usable), frozenset(spare), why="The node is reserved")

    total = count(node.effective_cpus) or count(node.cpus) or 0
    all_cpus = 0 < total <= sum(item.cpus.least for item in here)
    # Which of the allocated CPUs are reserved ones is not said.
    maybe_all_cpus = bool(here) and total <= sum(item.cpus.most for item in here) + (count(node.alloc_cpus) or 0)
    taken: set[int] = set()
    unsure: set[int] = set(spare if maybe_all_cpus else ())
    found = []
    for item in here:
        surely, maybe = _reserved_gpus(item, gpus, taken)
        taken.update(surely)
        unsure.update(maybe)
        if surely:
            found.append(kept(surely, item.report.name))
    rest = [index for index in spare if index not in taken]
    sure_rest = [index for index in rest if index not in unsure]
    if all_cpus:
        if not any(item.report.gpus for item in here):
            found = [kept(rest, item.report.name) for item in here]
        return Spare(tuple(found), frozenset(spare), why="The node's CPUs are reserved")
    if owner or labelled:
        why = "One person has the node to themselves" if owner else "One group has the node to itself"
        return Spare((*found, kept(sure_rest)), frozenset(spare), why=why)
    return Spare(tuple(found), frozenset(taken), frozenset(unsure - taken))


def _reserved_gpus(booking: Booking, gpus: Sequence[GpuReport], taken: set[int]) -> tuple[list[int], list[int]]:
    """The spare slots that it surely holds, and those that it may.

    Slurm says only how many it has on all its nodes together, and not whether its jobs are using them. So the last
    spare slots of a model stand in.
    """
    surely: list[int] = []
    maybe: list[int] = []
    for model, amount in sorted(booking.report.gpus.items(), reverse=True):  # any model comes last
        alike = [gpu for gpu in reversed(gpus) if model in ("", gpu.model)]
        spare = [gpu.index for gpu in alike if gpu.state is GpuState.FREE and gpu.index not in {*taken, *surely}]
        in_use = sum(gpu.state is not GpuState.FREE for gpu in alike)
        least = max(0, amount - booking.gpus_elsewhere[model] - in_use)
        surely += spare[:least]
        maybe += spare[least:amount]
    return sorted(surely), maybe
