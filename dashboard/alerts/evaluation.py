"""The periodic look at the database. A step runs when what it reads has changed, and otherwise twice a minute."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils import timezone

from dashboard.alerts import extensions, ledger, watches
from dashboard.alerts.checks import events, limits, live_jobs, machines
from dashboard.alerts.checks.findings import Check
from dashboard.alerts.models import SETTINGS_TOPIC, Alert, Evaluator, Watched
from dashboard.alerts.reclaim import review
from dashboard.alerts.scene import Scene
from dashboard.alerts.turn import Turn, TurnLost
from fleet.db import fingerprint
from fleet.models import ChangeCounter

logger = logging.getLogger(__name__)

AT_LEAST_EVERY = 30  # seconds
REST_FACTOR = 100  # a step rests for this many times the CPU time that it took, so it needs 1% of a core at most
LONGEST_REST = 60
AWAY = timedelta(minutes=3)  # a pause after which nobody knows whether a condition lasted

CHECKS: dict[str, tuple[Check, tuple[str, ...]]] = {  # each with the change counters of what it reads
    "provider_stale": (machines.stale_providers, ()),
    "node_down": (machines.down_nodes, ("nodes",)),
    "gpu_fault": (machines.gpu_faults, ("metrics",)),
    "overheating": (machines.hot_gpus, ()),  # these three watch slow things, and read many rows
    "idle": (live_jobs.idle_jobs, ()),
    "deadline": (live_jobs.near_deadlines, ()),
    "job_failed": (events.failed_jobs, ("jobs",)),
    "job_finished": (events.finished_jobs, ("jobs",)),
    "server_ready": (events.ready_servers, ("jobs",)),
    "server_failed": (events.failed_servers, ("jobs",)),
    "quota": (limits.full_quotas, ("quotas",)),
    "budget": (limits.spent_budgets, ()),
}


@dataclass(frozen=True)
class Step:
    name: str
    topics: tuple[str, ...]
    run: Callable[[Turn, Scene], None]


def _alerts_of(kind: str, check: Check) -> Callable[[Turn, Scene], None]:
    return lambda turn, scene: ledger.settle(turn, scene, scene.settings[kind], check)


STEPS = [
    Step("reclaim", ("metrics", "jobs", "actions", "deliveries"), review.review),
    Step("requests", ("jobs", "actions"), extensions.follow_up),
    Step("watches", ("nodes",), watches.look),
    *(Step(kind, topics, _alerts_of(kind, check)) for kind, (check, topics) in CHECKS.items()),
]


def evaluate(*, everything: bool = False) -> None:
    counters = dict(ChangeCounter.objects.values_list())
    evaluator = Evaluator.objects.get_or_create(pk=1)[0]
    scene = Scene()
    now, seen = scene.now.timestamp(), evaluator.stamps
    common = (sorted(scene.sources), sorted(scene.feeds), int(now // AT_LEAST_EVERY))
    stamps = {
        step.name: fingerprint((common, [counters.get(topic) for topic in (*step.topics, SETTINGS_TOPIC)]))
        for step in STEPS
    }

    def is_due(step: Step) -> bool:
        stamp, rests_until = seen.get(step.name, (None, 0))
        return everything or (stamp != stamps[step.name] and not now < rests_until <= now + LONGEST_REST)

    due = list(filter(is_due, STEPS))
    if not due or (turn := Turn.take()) is None:
        return
    try:
        _catch_up(turn, scene, evaluator)
        for step in due:
            began = time.thread_time()
            _run(step, turn, scene)
            seen[step.name] = (stamps[step.name], now + min(LONGEST_REST, REST_FACTOR * (time.thread_time() - began)))
    except TurnLost:
        logger.warning("Evaluating alerts took too long, and another worker has taken over.")
    finally:
        turn.end(stamps=seen, ran_at=scene.now)


def last_run_if_overdue() -> datetime | None:
    return Evaluator.objects.filter(ran_at__lt=timezone.now() - AWAY).values_list("ran_at", flat=True).first()


def _catch_up(turn: Turn, scene: Scene, evaluator: Evaluator) -> None:
    watched = Watched.objects.in_bulk()
    for item in watched.values():
        events.note_minute(scene, item)
    new, archived = scene.sources.keys() - watched.keys(), watched.keys() - scene.sources.keys()
    away = evaluator.ran_at is not None and scene.now - evaluator.ran_at > AWAY
    if not (new or archived or away):
        return
    with turn.writing():
        # Providers give whole seconds, so what happens later in this one must not seem to come before it.
        since = scene.now.replace(microsecond=0)
        for item in Watched.objects.bulk_create(Watched(provider_id=pk, since=since) for pk in new):
            events.note_minute(scene, item)
        Watched.objects.filter(pk__in=archived).delete()
        if away:
            Alert.objects.filter(resolved_at=None, raised_at=None).delete()
            Alert.objects.filter(resolved_at=None).update(clear_since=None, milder_since=None)


def _run(step: Step, turn: Turn, scene: Scene) -> None:
    try:
        step.run(turn, scene)
    except TurnLost:
        raise
    except Exception:  # one step's fault must not silence the others
        logger.exception("Evaluating %s failed", step.name)
