"""A sweep's page."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404

from dashboard.accounts.permissions import SignedInRequest
from dashboard.live import Context, Fragment, Subject, latest_version, live_view, reader_of, state_for
from dashboard.pagination import whole_number
from dashboard.project_links import project_link
from dashboard.tables import job_rows, rerun_tasks, rows_for
from dashboard.templatetags.sweeps import WORDS
from dashboard.views.sweep_rerun import rerun_context
from fleet.cache import shared, watched
from fleet.db import snapshot
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from fleet.providers.utils.indexes import index_list
from jobs.failures.models import TOPIC as FAILURES_TOPIC
from jobs.models import LIVE, Job, Sweep, SweepKind
from jobs.permissions import visible_sweeps
from jobs.queue.outlook import QUEUE_TOPIC
from jobs.sweeps.failures import failed_indexes, failed_tasks, failure_groups, failures_by_node
from jobs.sweeps.progress import Finish, GpuHours, Task, finish_of, gpu_hours_of, spread_of, tasks_of

PART_SIZE = 1000  # tasks in the grid at once
GROUPS_SHOWN, NODES_SHOWN, LISTS_SHOWN = 20, 8, 10
LONGEST_LIST = 4000  # characters. Slurm refuses an `--array` of more than 4,096


class Part(NamedTuple):
    number: int
    title: str
    counts: Counter[str]


@watched("jobs")
def _watched_sweep(ids: Collection[int]) -> Iterator[tuple[int, Any]]:
    for row in Sweep.objects.filter(pk__in=ids).values_list("pk", "provider", "changed_at", "outdated", named=True):
        yield row.pk, row


def sweep_page(request: SignedInRequest, pk: int) -> HttpResponse:
    with latest_version(request):
        asked = _watched_sweep(pk) if pk < 2**63 else None
    if asked is None:
        raise Http404

    def sweep_for(actor: Actor) -> Sweep:
        return get_object_or_404(visible_sweeps(actor).select_related("provider"), pk=pk)

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        with snapshot():
            sweep = sweep_for(actor)
            tasks = tasks_of(sweep)
        finish, spread = "" if sweep.ended else finish_of(sweep, tasks), spread_of(tasks)
        return {
            "sweep": sweep,
            "project_link": project_link(sweep.project, known=True),
            "hours": _gpu_hours(sweep, sweep.changed_at),
            "finish": finish if isinstance(finish, Finish) else None,
            "why_no_finish": finish,
            "spread": spread,
            "tallest": spread and max(it.succeeded + it.failed for it in spread.bins),
            **_grid(sweep, tasks, whole_number(request.GET.get("part", "")) or 1),
        }

    def failures(actor: Actor, sources: list[Freshness]) -> Context:
        sweep = sweep_for(actor)
        return {"sweep": sweep, "rerun": rerun_tasks([sweep]).get(pk), **_failures(sweep, sweep.changed_at)}

    @cache
    def personal() -> Context:
        actor = reader_of(request)
        sweep = sweep_for(actor)
        live = sweep.jobs.filter(LIVE).select_related("provider")[:1] if actor.can_act and not sweep.ended else []
        return {
            "sweep": sweep,
            "row": next(iter(rows_for(actor, list(live))), None),
            "stop": "stop_array" if sweep.kind == SweepKind.ARRAY else "stop",
            **rerun_context(actor, sweep),
        }

    def notice(actor: Actor, sources: list[Freshness]) -> Context:
        sweep = sweep_for(actor)
        about = sweep.first_job if sweep.kind == SweepKind.INDEXED else sweep.waiting_job
        jobs = Job.objects.filter(pk=about, sweep=sweep).select_related("provider") if about else []
        return {"sweep": sweep, "row": next(iter(job_rows(list(jobs))), None)}

    def frame() -> Context:
        return {"sweep": get_object_or_404(Sweep, pk=pk)}

    common, subject = request.user.sees_everyone, Subject(["jobs"], lambda: _watched_sweep(pk))
    inserts = {
        "failures": Fragment([FAILURES_TOPIC, "actions"], failures, common, subject=subject, can_wait=True),
        "buttons": Fragment(["actions"], lambda *_: personal(), subject=subject),
        "rerun_history": Fragment(["actions"], lambda *_: personal(), subject=subject),
        "notice": Fragment([QUEUE_TOPIC], notice, common, subject=subject),
    }
    main, site = Fragment([], content, common, subject=subject), state_for(request).site_of(asked.provider)
    return live_view(request, "sweeps/sweep", main, frame, site=site, inserts=inserts)


def _grid(sweep: Sweep, tasks: Sequence[Task], wanted: int) -> Context:
    parts: list[Part] = []
    for start in range(0, len(tasks), PART_SIZE):
        some = tasks[start : start + PART_SIZE]
        first, last = some[0].number, some[-1].number
        first, last = (start + 1, start + len(some)) if first is None or last is None else (first, last)
        parts.append(Part(len(parts) + 1, f"{first}\N{EN DASH}{last}", Counter(task.state for task in some)))
    part = max(1, min(wanted, len(parts)))
    return {
        "parts": parts,
        "part": part,
        "cells": [(task, WORDS[task.state]) for task in tasks[(part - 1) * PART_SIZE : part * PART_SIZE]],
        "left_out": max(0, sweep.total - len(tasks)),
    }


# Each part of the grid has an address of its own, and so its own drawings. These two are worked out once for all.


@shared()
def _gpu_hours(sweep: Sweep, changed_at: datetime) -> GpuHours:
    return gpu_hours_of(sweep)


@shared(FAILURES_TOPIC)
def _failures(sweep: Sweep, changed_at: datetime) -> Context:
    failed = failed_tasks(sweep)
    groups, nodes = failure_groups(failed), failures_by_node(sweep, failed)
    stored = sweep.provider.nodes.filter(name__in=[it.node for it in nodes[:NODES_SHOWN]])
    node_ids = dict(stored.values_list("name", "pk"))
    lists = re.findall(rf"([^,].{{0,{LONGEST_LIST - 1}}})(?:,|$)", index_list(failed_indexes(sweep, failed)))
    return {
        "groups": groups[:GROUPS_SHOWN],
        "other_failures": sum(group.count for group in groups[GROUPS_SHOWN:]),
        "nodes": [(it, node_ids.get(it.node)) for it in nodes[:NODES_SHOWN]],
        "other_nodes": len(nodes[NODES_SHOWN:]),
        "lists": [f"--array={it}" if sweep.kind == SweepKind.ARRAY else it for it in lists[:LISTS_SHOWN]],
        "other_lists": len(lists[LISTS_SHOWN:]),
    }
