"""What a reservation does to jobs and people, and what an operator should know before asking for it."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import F, Q
from django.utils import timezone

from dashboard.alerts.models import format_time
from fleet import reservations
from fleet.models import Provider, Reservation
from fleet.permissions import Actor
from fleet.providers.errors import told
from fleet.providers.reports import HOLDING_STATES, JobState, Waiting
from jobs.models import Job, read_waiting

HOUR = timedelta(hours=1)


class Hit(NamedTuple):
    """A job as lists show it: a hub's server in place of its pod."""

    id: int
    label: str
    name: str
    provider: Provider
    owner: str
    project: str
    gpus: int | None
    deadline: datetime | None = None  # of one that runs
    time_limit: int | None = None  # of one that waits
    nowhere_else: bool = False  # it waits, and no other node of its partitions has its kind of GPU

    @property
    def until(self) -> str:
        return format_time(self.deadline) if self.deadline else ""


@dataclass
class Effect:
    nodes: int
    gpus: int | None
    gpu_hours: float | None  # taken from everyone else, from now on
    running: list[Hit] = field(default_factory=list)  # those that may still run on its nodes at its start
    waiting: list[Hit] = field(default_factory=list)  # those that could use its nodes, and would run into it

    @property
    def people(self) -> list[tuple[str, int]]:
        """The owners of the running jobs with their number, the most first."""
        return Counter(job.owner for job in self.running if job.owner).most_common()

    @property
    def stuck(self) -> list[Hit]:
        return [job for job in self.waiting if job.nowhere_else]


def effect_of(row: Reservation) -> Effect:
    """`row` may be unsaved. It names everyone, so whoever shows it applies privacy."""
    now, taken = timezone.now(), set(row.nodes)
    columns = ("name", "partitions", "gpus", "gpus_total")
    nodes = list(row.provider.nodes.filter(retired_at=None).values_list(*columns))
    sizes = [size for name, *_, size in nodes if name in taken]
    gpus = None if None in sizes or len(sizes) < len(taken) else sum(size or 0 for size in sizes)
    if not row.whole_nodes:
        gpus = sum(row.gpus.values()) or None
    start, end = next(row.as_report().occurrences(now), (row.starts_at, row.ends_at))
    start = max(start, now)
    hours = None if gpus is None or end is None else gpus * max(0.0, (end - start) / HOUR)
    kinds: dict[tuple[frozenset[str], frozenset[str]], set[str]] = {}
    for name, partitions, slots, _ in nodes:
        models = frozenset(slot["model"].lower() for slot in slots)
        kinds.setdefault((frozenset(partitions), models), set()).add(name)
    return Effect(len(taken), gpus, hours, _running(row, start), _waiting(row, kinds, start, end))


def _running(row: Reservation, start: datetime) -> list[Hit]:
    lasting = Q(deadline=None) | Q(deadline__gt=start)
    jobs = Job.objects.filter(lasting, provider=row.provider_id, listed=True, state__in=HOLDING_STATES)
    taken = set(row.nodes)
    columns = ("pk", "label", "name", "owner", "project", "gpus", "deadline", "nodes", "front")
    rows = jobs.order_by(F("deadline").desc(nulls_first=True), "pk").values_list(*columns, named=True)
    here = [job for job in rows if not taken.isdisjoint(job.nodes)]
    if row.pk and row.has_begun and not row.maintenance:
        # Those that it takes are what it is for. Before its start, even its own people's jobs are in its way.
        report, accounts = row.as_report(), row.provider.offline_adapter().accounts()
        here = [job for job in here if report.admits(job.owner, _chain(accounts, job.owner, job.project)) is False]
    servers = (
        Job.objects.select_related("provider").filter(ended_at=None).in_bulk([job.front for job in here if job.front])
    )
    found = []
    for job in here:
        shown, provider = (server, server.provider) if (server := servers.get(job.front)) else (job, row.provider)
        found.append(Hit(shown.pk, shown.label, shown.name, provider, shown.owner, job.project, job.gpus, job.deadline))
    return found


def _chain(accounts: dict[str, list[list[str]]], owner: str, project: str) -> list[str]:
    return next((chain for chain in accounts.get(owner, ()) if chain[0] == project), [project])


def _waiting(
    row: Reservation,
    kinds: dict[tuple[frozenset[str], frozenset[str]], set[str]],
    start: datetime,
    end: datetime | None,
) -> list[Hit]:
    now, taken = timezone.now(), set(row.nodes)
    usable: dict[tuple[object, ...], tuple[bool, bool]] = {}
    found = []
    jobs = Job.objects.filter(provider=row.provider_id, listed=True, state=JobState.QUEUED, front=None)
    columns = ("pk", "label", "name", "owner", "project", "gpus", "time_limit", "partition", "gpu_model")
    for job in jobs.order_by("pk").values_list(*columns, "estimated_start", "waiting", named=True):
        wait = read_waiting(job.waiting) if job.waiting else Waiting()
        earliest = max(now, wait.not_before or now)
        if wait.never or wait.held_by or wait.reservation or (end and earliest >= end):
            continue
        expected = max(earliest, job.estimated_start or now)
        if job.time_limit is not None and job.time_limit * 60 <= (start - expected).total_seconds():
            continue
        key = (job.partition, job.gpu_model, bool(job.gpus), wait.required_nodes, wait.excluded_nodes)
        if key not in usable:
            asked, model = set(filter(None, job.partition.split(","))), job.gpu_model.lower()
            fitting = [
                names
                for (partitions, models), names in kinds.items()
                if (not (asked and partitions) or asked & partitions)
                and (model in models if model else models or not job.gpus)
            ]
            names = set().union(*fitting).difference(wait.excluded_nodes)
            needs_one = not taken.isdisjoint(wait.required_nodes)
            elsewhere = bool(wait.required_nodes) and len(wait.required_nodes) >= (wait.min_nodes or 1)
            usable[key] = (needs_one or (not elsewhere and not taken.isdisjoint(names)), needs_one or names <= taken)
        affected, nowhere_else = usable[key]
        if affected:
            about = (job.pk, job.label, job.name, row.provider, job.owner, job.project, job.gpus)
            found.append(Hit(*about, time_limit=job.time_limit, nowhere_else=nowhere_else))
    return sorted(found, key=lambda job: not job.nowhere_else)


@dataclass
class Preview:
    row: Reservation  # as it would be
    verb: str
    effect: Effect
    blocked: str  # why gpudeck cannot do it
    command: str  # what to type on the cluster instead
    consequences: list[str]


def preview(actor: Actor, row: Reservation, verb: str) -> Preview:
    reservations.require_operator(actor)
    ability = reservations.ability_of(row, verb)
    blocked = told(ability.blocked, admin=actor.is_admin)
    command = reservations.command_for(row, verb) if blocked and (row.stands or row.pk is None) else ""
    effect, said = effect_of(row), [ability.consequence, *_consequences(row, verb)]
    if effect.running and not (row.maintenance or (row.has_begun and row.pk) or verb == reservations.CANCEL):
        said.insert(0, f"{row.provider} can refuse it, because jobs may still run on these nodes at its start.")
    return Preview(row, verb, effect, blocked, command, list(filter(None, said)))


def _consequences(row: Reservation, verb: str) -> list[str]:
    cordoned = row.pk is not None and row.cordons.exists()
    stay = "Nodes that gpudeck has cordoned for it stay so until you resume them." if cordoned else ""
    if verb == reservations.CANCEL:
        return ["Whoever was told of it is told that it is cancelled.", stay]
    notice = "The owners of the running jobs get a notice, as do those of waiting jobs with nowhere else to go."
    if row.listed:
        return [notice]
    notice = f"gpudeck stops no job. {notice}"
    kept = f"{row.provider} has no reservations, so this window is kept in gpudeck."
    if row.cordon_at is None:
        return [f"{kept} New jobs can start on these nodes before it and during it.", notice]
    when = f"on {format_time(row.cordon_at)}" if row.cordon_at > timezone.now() else "now"
    if verb == reservations.MOVE and row.cordons.filter(due_at=row.cordon_at).exists():
        return [kept, stay, notice]
    node = row.provider.nodes.filter(name=row.nodes[0]).first()
    drain = node and row.provider.offline_adapter().node_abilities(node.as_report()).get("drain")
    return [
        f"{kept} gpudeck cordons the nodes {when}, and tries each once.",
        f"Cordoning a node means this: {drain.consequence}" if drain and drain.consequence else "",
        stay or "They stay cordoned afterwards, until you resume them: gpudeck cannot tell when a node is ready.",
        notice,
    ]
