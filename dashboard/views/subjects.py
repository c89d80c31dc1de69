"""The versions of one job and of one node, so that their pages are not drawn again for a change to another.

In plain SQL: every open page asks after every poll, and building a queryset takes several times as long as its query.
"""

from typing import Any

from django.db import connection

from dashboard.alerts.models import NOTICES_TOPIC
from dashboard.live import Subject
from dashboard.reclaim.models import CASES_TOPIC, open_cases
from fleet.cache import shared
from fleet.models import Action

JOB_TOPICS = ("jobs", "actions", "metrics", "training", CASES_TOPIC, NOTICES_TOPIC)
LAST_ACTIONS = 1000

# The fingerprint stands for all that the provider reported.
_JOB = "j.id, j.fingerprint, j.state, j.front_id, j.missing_since, j.last_seen_at, j.observed_at"

_JOB_AND_BACKING = f"""
    SELECT {_JOB}, a.id, a.ended_at, a.cost, u.read_until, t.step, t.total_steps, t.moved_at, (
        SELECT COUNT(*) FROM jobs_allocation h
        JOIN fleet_node n ON n.name = h.node AND n.provider_id = j.provider_id
        JOIN fleet_fault f ON f.machine_id = n.machine_id WHERE h.attempt_id = a.id
    )
    FROM jobs_job j
    LEFT JOIN jobs_attempt a ON a.job_id = j.id
    LEFT JOIN jobs_gpuuse u ON u.attempt_id = a.id
    LEFT JOIN jobs_training t ON t.attempt_id = a.id
    WHERE j.id = %s OR j.front_id = %s ORDER BY j.id, a.id
"""
_NODE = """
    SELECT n.*, m.gpus_at, m.gpus_until, m.gpus_error, m.host_at, m.host_until,
        (SELECT COUNT(*) FROM fleet_fault f WHERE f.machine_id = m.id AND f.ended_at IS NULL)
    FROM fleet_node n LEFT JOIN fleet_machine m ON m.id = n.machine_id WHERE n.id = %s
"""
_HOLDERS = f"""
    SELECT h.id, {_JOB}, u.read_until
    FROM jobs_allocation h
    JOIN jobs_attempt a ON a.id = h.attempt_id
    JOIN jobs_job j ON j.id = a.job_id
    LEFT JOIN jobs_gpuuse u ON u.attempt_id = a.id
    WHERE h.node = %s AND h.ended_at IS NULL ORDER BY h.id
"""


def job_subject(pk: int) -> Subject:
    def version() -> object:
        rows = _rows(_JOB_AND_BACKING, pk, pk)
        ids = sorted({row[0] for row in rows} | {row[3] for row in rows if row[3]})  # with the server that runs as it
        return rows, [(open_cases().get(job), latest_actions().get(("job", job))) for job in ids]

    return Subject(JOB_TOPICS, version)


def node_subject(pk: int, name: str) -> Subject:
    def version() -> object:
        holders = _rows(_HOLDERS, name)
        targets = [("node", pk), *(("job", row[1]) for row in holders)]
        return _rows(_NODE, pk), holders, [latest_actions().get(target) for target in targets]

    return Subject(["nodes", "jobs", "actions", "metrics"], version)


@shared("actions")
def latest_actions() -> dict[tuple[str, int], list[tuple[int, str, str]]]:
    """By target: the id, state and message of its actions that are not settled yet, or are among the last."""
    found: dict[tuple[str, int], list[tuple[int, str, str]]] = {}
    columns = ("target_type", "target_id", "pk", "state", "message")
    unsettled = Action.objects.filter(due_at__isnull=False).values_list(*columns)
    last = Action.objects.order_by("-pk").values_list(*columns)[:LAST_ACTIONS]
    for kind, target, pk, state, message in sorted({*unsettled, *last}):
        found.setdefault((kind, target), []).append((pk, state, message))
    return found


def _rows(sql: str, *parameters: object) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters)  # type: ignore[arg-type]
        return list(cursor.fetchall())
