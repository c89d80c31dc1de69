"""Inserting the rows that the stores would have made, in a fraction of their time: there is nothing to merge."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from django.db import connection, models
from django.utils import timezone

from fleet.models import Provider
from fleet.providers.reports import JobReport
from jobs.models import Allocation, Attempt, GpuUse, Job

_AS_REPORTED = (
    "native_id kind name owner project partition state native_state reason gpus gpu_model tasks nodes "
    "submitted_at started_at ended_at time_limit exit_code restarts ref"
)
_OF_ATTEMPT = "started_at ready_at ended_at reason gpus restarts gpu_model project"
_OF_USE = "gpus read_until idle_gpus idle_streak_seconds spark"

Columns = dict[str, Sequence[Any]]  # by field


def insert_ended(provider: Provider, reports: Sequence[JobReport]) -> tuple[list[int], list[int]]:
    """Each report is a whole job that is not stored yet. Returns the keys of the jobs and of their attempts."""
    queued = [report.submitted_at for report in reports]
    jobs = insert(
        Job,
        **_columns(reports, _AS_REPORTED),
        provider=[provider.pk] * len(reports),
        label=[report.label or report.native_id for report in reports],
        queued_at=queued,
        observed_at=[timezone.now()] * len(reports),
    )
    outcomes = [report.state for report in reports]
    attempts = insert(Attempt, **_columns(reports, _OF_ATTEMPT), job=jobs, queued_at=queued, outcome=outcomes)
    holds = [(pk, report, item) for pk, report in zip(attempts, reports, strict=True) for item in report.holdings]
    insert(
        Allocation,
        **_columns([report for _, report, _ in holds], "started_at ended_at"),
        **_columns([item for *_, item in holds], "node gpus"),
        attempt=[pk for pk, *_ in holds],
        gpu_model=[item.model for *_, item in holds],
    )
    return jobs, attempts


def insert_uses(by_attempt: Mapping[int, GpuUse]) -> None:
    insert(GpuUse, **_columns(list(by_attempt.values()), _OF_USE), attempt=list(by_attempt))


def _columns(items: Sequence[object], names: str) -> Columns:
    return {name: [getattr(item, name) for item in items] for name in names.split()}


def insert(model: type[models.Model], **given: Sequence[Any]) -> list[int]:
    """Other fields get their defaults. Returns the new keys: the highest, since SQLite has one writer at a time."""
    if not (count := len(next(iter(given.values())))):
        return []
    columns: Columns = {}
    for field in model._meta.fields:
        if field.name in given:
            columns[f'"{field.column}"'] = _storable(field, given[field.name])
        elif not (field.primary_key or field.null):
            columns[f'"{field.column}"'] = [field.get_db_prep_save(field.get_default(), connection)] * count
    statement = f"INSERT INTO {model._meta.db_table} ({', '.join(columns)}) VALUES ({', '.join(['%s'] * len(columns))})"
    with connection.cursor() as cursor:
        cursor.executemany(statement, list(zip(*columns.values(), strict=True)))
    return sorted(model._default_manager.order_by("-pk").values_list("pk", flat=True)[:count])


def _storable(field: "models.Field[Any, Any]", values: Sequence[Any]) -> Sequence[Any]:
    if isinstance(field, models.JSONField):
        return [msgspec.json.encode(value).decode() for value in values]
    if isinstance(field, models.DateTimeField):
        return list(map(_stored_time, values))
    return values


@lru_cache(maxsize=4096)  # a job's few times recur in all its rows
def _stored_time(moment: Any) -> str | None:
    return connection.ops.adapt_datetimefield_value(moment)
