"""The versions of one job, node or person, so that their pages are not drawn again for a change to another."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import timedelta
from operator import attrgetter
from typing import Any, NamedTuple

from django.db.models import Count, F, Max, Q, QuerySet, Sum
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts.models import NOTICES_TOPIC
from dashboard.live import Subject
from dashboard.reclaim.models import CASES_TOPIC, open_cases
from fleet.cache import shared, version_of, watched
from fleet.db import chunks, fingerprint
from fleet.models import Action, ActionPart, Fault, Identity, Node
from fleet.providers.reports import JobState
from fleet.upcoming import upcoming_version
from jobs.failures.models import DECIDED, RULES_TOPIC, Failure
from jobs.failures.models import TOPIC as FAILURES_TOPIC
from jobs.failures.suspects.models import SUSPECTS_TOPIC, current_suspects
from jobs.models import Allocation, Attempt, Job, Training
from jobs.queue.outlook import QUEUE_TOPIC

JOB_TOPICS = (
    "jobs",
    "nodes",
    "actions",
    "metrics",
    "training",
    FAILURES_TOPIC,
    RULES_TOPIC,
    CASES_TOPIC,
    NOTICES_TOPIC,
)
RECENT = timedelta(days=1)  # for so long an ended job counts as part of a person's work
LAST_ACTIONS = 1000

# The fingerprint stands for all that the provider reported.
_JOB = ("pk", "fingerprint", "state", "front", "missing_since", "last_seen_at", "observed_at", "sweep")
_NODE = tuple(field.attname for field in Node._meta.fields if field.name not in ("details", "ref"))
_READINGS = ("gpus_at", "gpus_until", "gpus_error", "host_at", "host_until")
_CAUSE = tuple(f"failure__{name}" for name in (*DECIDED, "log", "ending", "exit_code"))
_SUSPICION = attrgetter("pk", "suspicion", "lost_gpu_hours", "repaired_at", "clean_jobs", "needed_jobs", "clean_until")
_RUN = ("ended_at", "cost", "gpu_use__read_until", "training__total_steps", "training__moved_at", "training__step")


class WatchedJob(NamedTuple):
    provider: int
    owner: str
    project: str
    kind: str
    family: list[int]  # itself, the jobs that it runs as, and the server that runs as it
    trains: bool
    waits: bool
    version: int


class Holder(NamedTuple):
    slot: int | None
    job_id: int
    names: set[str]  # what a label may call the job


class WatchedNode(NamedTuple):
    name: str
    provider: int
    holders: list[Holder]
    version: int


def job_subject(pk: int) -> Subject:
    def version() -> object:
        job = watched_job(pk)
        pending = job and [(open_cases().get(it), latest_actions().get(("job", it))) for it in job.family]
        return job and (job.version, pending, was_acted_on(("job", pk)), upcoming_version(), version_of([RULES_TOPIC]))

    return Subject(JOB_TOPICS, version)


def node_subject(pk: int) -> Subject:
    def version() -> object:
        node, actions = watched_node(pk), latest_actions()
        pending = node and [actions.get(("node", pk)), *(actions.get(("job", it.job_id)) for it in node.holders)]
        suspicion = (suspect := current_suspects().get(pk)) and _SUSPICION(suspect)
        return node and (node.version, pending, was_acted_on(("node", pk)), upcoming_version(), suspicion)

    return Subject(["nodes", "jobs", "actions", "metrics", SUSPECTS_TOPIC], version)


def person_subject(user: User) -> Subject:
    """Their jobs that are live or have just ended."""

    def version() -> object:
        work = [
            (_work_of(name), _steps_of(name), _causes_of(name), _notices().get(name))
            for name in sorted(possible_names(user))
        ]
        running = any(jobs and jobs.running for jobs, *_ in work)
        waiting = any(jobs and jobs.waiting for jobs, *_ in work)
        return work, running and (version_of(["metrics"]), upcoming_version()), waiting and version_of([QUEUE_TOPIC])

    return Subject((*JOB_TOPICS, QUEUE_TOPIC), version)


def possible_names(user: User) -> set[str]:
    """All that they may have on some provider. It tells what to draw for them alone, and grants nothing."""
    return {user.username, *_linked_names().get(user.pk, ())}


@shared()
def _linked_names() -> dict[int, list[Any]]:
    return _grouped(Identity.objects.values_list("user", "username"), whole=False)


@watched("jobs", "metrics", "training", FAILURES_TOPIC)
def watched_job(ids: Collection[int]) -> Iterator[tuple[int, WatchedJob]]:
    columns = (*_JOB, "provider", "owner", "project", "kind")
    jobs = list(Job.objects.filter(Q(pk__in=ids) | Q(front__in=ids)).values_list(*columns))
    attempts = Attempt.objects.filter(job__in=[job[0] for job in jobs]).order_by("pk")
    runs, faults = _grouped(attempts.values_list("job", "pk", *_CAUSE, *_RUN)), _faults().recent
    held = _grouped(Allocation.objects.filter(attempt__in=attempts).values_list("attempt__job", "node"), whole=False)
    backing = _grouped((job[3], *job) for job in sorted(jobs, key=lambda job: job[0]))
    for job in jobs:
        if (pk := job[0]) in ids:
            rows = [job, *backing[pk]]
            seen = [(row, runs[row[0]], [faults.get(name) for name in sorted(held[row[0]])]) for row in rows]
            family = [*(row[0] for row in rows), *filter(None, [job[3]])]
            trains = any(step is not None for *_, step in runs[pk])
            waits = job[2] == JobState.QUEUED
            yield pk, WatchedJob(job[-4], job[-3], job[-2], job[-1], family, trains, waits, fingerprint(seen))


@watched("nodes", "jobs", "metrics")
def watched_node(ids: Collection[int]) -> Iterator[tuple[int, WatchedNode]]:
    columns = (*_NODE, *(f"machine__{name}" for name in _READINGS))
    nodes = list(Node.objects.filter(pk__in=ids).values_list("pk", "name", "provider", *columns))
    held = Allocation.objects.filter(node__in=[node[1] for node in nodes], ended_at=None).order_by("pk")
    of_job = (f"attempt__job__{name}" for name in ("provider", "native_id", "label", "aliases", *_JOB))
    rows = _grouped(held.values_list("node", "gpu_index", *of_job, "pk", "attempt__gpu_use__read_until"))
    for pk, name, provider, *rest in nodes:
        holders = [
            Holder(slot, job, {native_id, label, *aliases})
            for slot, its_provider, native_id, label, aliases, job, *_ in rows[name]
            if its_provider == provider
        ]
        seen = (name, rest, rows[name], _faults().recent.get(name))
        yield pk, WatchedNode(name, provider, holders, fingerprint(seen))


class _Faults(NamedTuple):
    recent: dict[str, list[Any]]  # by node name, with those that are open
    machines: set[int]  # that have any, however old


@shared("metrics")
def _faults() -> _Faults:
    recent = Fault.objects.filter(Q(ended_at=None) | Q(seen_at__gt=timezone.now() - RECENT)).order_by("pk")
    by_name = dict(_grouped(recent.values_list("machine__nodes__name", "pk", "ended_at")))
    return _Faults(by_name, set(Fault.objects.values_list("machine", flat=True).distinct()))


def had_faults(node: Node) -> bool:
    """Few have, so this spares most pages some queries."""
    return node.machine_id in _faults().machines


@watched("actions")
def was_acted_on(targets: Collection[tuple[str, int]]) -> Iterator[tuple[tuple[str, int], object]]:
    """Or made by an action. Most were not, and their pages need not look for a history."""
    ids = [pk for _, pk in targets]
    on_them = Action.objects.filter(target_type__in={kind for kind, _ in targets}, target_id__in=ids)
    made = Action.objects.filter(new_job_id__in=ids).values_list("new_job_id", flat=True)
    found: dict[tuple[str, int], object] = dict.fromkeys(
        on_them.values_list("target_type", "target_id").distinct(), True
    )
    found |= {("job", pk): True for pk in made if pk}
    for column in ("job_id", "new_job_id"):  # with how the latest rerun of its sweep stands
        parts = ActionPart.objects.filter(**{f"{column}__in": ids}).order_by("action")
        states = parts.values_list(column, "action", "state", "action__state", "action__message").distinct()
        found |= {("job", pk): rest for pk, *rest in states}
    return ((target, found[target]) for target in targets if target in found)


class _Work(NamedTuple):
    running: bool
    waiting: bool
    version: int


@watched("jobs")
def _work_of(owners: Collection[str]) -> Iterator[tuple[str, _Work]]:
    """With the jobs that their servers run as."""
    own = Job.objects.filter(Q(ended_at=None) | Q(ended_at__gt=timezone.now() - RECENT), owner__in=owners)
    backing = Job.objects.filter(front__in=own.filter(kind="server", ended_at=None).values("pk"))
    for owner, rows in _grouped([*_summed(own, "owner"), *_summed(backing, "front__owner")]).items():
        yield owner, _Work(any(row[0] for row in rows), any(row[1] for row in rows), fingerprint(rows))


def _summed(jobs: QuerySet[Job], by: str) -> Iterable[tuple[Any, ...]]:
    counts = {f"with_{name}": Count(name) for name in ("pk", "ended_at", "front", "missing_since", "last_seen_at")}
    running, waiting = (Count("pk", filter=Q(state=state)) for state in (JobState.RUNNING, JobState.QUEUED))
    return jobs.values_list(by).annotate(
        running=running, waiting=waiting, **counts, reported=Sum(F("fingerprint") % 2**31), latest=Max("observed_at")
    )


@watched(FAILURES_TOPIC)
def _causes_of(owners: Collection[str]) -> Iterable[tuple[str, Any]]:
    recent = Failure.objects.filter(ended_at__gt=timezone.now() - RECENT, job__owner__in=owners)
    return _grouped(
        recent.values_list("job__owner", "kind", "rule").annotate(Count("pk")).order_by("kind", "rule")
    ).items()


@watched("training")
def _steps_of(owners: Collection[str]) -> Iterable[tuple[str, Any]]:
    live = Training.objects.filter(attempt__ended_at=None, attempt__job__owner__in=owners)
    return live.values_list("attempt__job__owner").annotate(Sum("step"))


@shared("actions", CASES_TOPIC, NOTICES_TOPIC)
def _notices() -> dict[str, list[Any]]:
    """By owner: the actions on their jobs, and what reclaim plans for them."""
    cases, actions = open_cases(), latest_actions()
    ids = sorted({*cases, *(pk for kind, pk in actions if kind == "job")})
    jobs = [job for some in chunks(ids) for job in Job.objects.filter(pk__in=some).values_list("pk", "owner")]
    return dict(_grouped((owner, cases.get(pk), actions.get(("job", pk))) for pk, owner in sorted(jobs)))


@shared("actions")
def latest_actions() -> dict[tuple[str, int], list[tuple[int, str, str]]]:
    """By target: the id, state and message of its actions that are not settled yet, or are among the last."""
    columns = ("target_type", "target_id", "pk", "state", "message")
    unsettled = Action.objects.filter(due_at__isnull=False).values_list(*columns)
    last = Action.objects.order_by("-pk").values_list(*columns)[:LAST_ACTIONS]
    return dict(_grouped(((kind, target), *rest) for kind, target, *rest in sorted({*unsettled, *last})))


def _grouped(rows: Iterable[tuple[Any, ...]], *, whole: bool = True) -> defaultdict[Any, list[Any]]:
    """By their first column: the rest of each row, or else only its second column."""
    found = defaultdict(list)
    for row in rows:
        found[row[0]].append(row[1:] if whole else row[1])
    return found
