"""Finding each kind's conditions in the database. A check only reads: `evaluation` turns its findings into alerts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property

from django.db.models import Count, Q, QuerySet

from dashboard.alerts.context import EvaluationContext
from dashboard.alerts.extensions import ANY_OPERATOR, suggest
from dashboard.alerts.models import EVENTS_KEPT, Alert, RuleSettings, Severity, Watched
from dashboard.alerts.notifications import job_noun, job_title
from dashboard.links import link
from fleet.clusters import once
from fleet.db import chunks
from fleet.metrics.health import describe_fault
from fleet.models import Fault, Machine, Node, Quota
from fleet.models import Severity as FaultSeverity
from fleet.providers.reports import LIVE_STATES, JobKind, JobState, NodeState
from fleet.providers.utils.text import counted, duration, exact_minutes
from jobs.models import OLDEST_FIRST, Attempt, GpuUse, Job
from jobs.training import outlook
from jobs.usage.budgets import budget_statuses

OUTAGE_NODES = 3  # at least so many, and half of a provider's nodes, are one outage
COOLING_MARGIN = 5  # °C below the threshold before a hot GPU counts as cool
HEAT = "thermal"
LEFT_AFTER = timedelta(days=1)  # a hot machine that has had no node and no reading for so long is gone

RECENT_MINUTES = 15
RECENT = timedelta(minutes=RECENT_MINUTES)
OLDEST_EVENT = EVENTS_KEPT - timedelta(days=1)  # once its alert is pruned, an event would be raised again
FAILURES = ("job_failed", "server_failed")
JOB_FIELDS = (
    *("provider", "label", "name", "kind", "owner", "group", "front", "runs_as", "state", "reason"),
    *("submitted_at", "queued_at", "started_at", "ended_at", "last_seen_at"),
)

LIMIT_MARGIN = 0.95  # of a threshold: an alert that has reached it stays until use falls below this
ACTIVE_WITHIN = timedelta(days=7)


@dataclass(frozen=True)
class Detail:
    """An alert's explanation. A time in it stays a value, so that each reader can get it in their own zone."""

    text: str = ""
    time: datetime | None = None  # it follows `text`, after a space
    rest: str = ""


@dataclass(frozen=True, kw_only=True)
class Finding:
    key: str
    severity: Severity
    title: str
    anonymous_title: str
    detail: Detail = Detail()
    anonymous_detail: str = ""  # holds no provider's text, since that can name people
    path: str = ""
    provider_id: int | None = None
    job_id: int | None = None
    people: Sequence[int] = ()


@dataclass(frozen=True)
class Unknown:
    """Nothing current is known of this condition, so its alert stays as it is."""

    key: str


Findings = Iterator[Finding | Unknown]
Unresolved = Mapping[str, Alert]  # the kind's unresolved alerts, by key
Check = Callable[[EvaluationContext, RuleSettings, Unresolved], Findings]


def about_job(
    context: EvaluationContext, job: Job, key: str, severity: Severity, what: str, detail: Detail, path: str = ""
) -> Finding:
    """`what` follows the job's name, and holds no provider text."""
    provider = context.provider(job.provider_id)
    owner = context.audience.owner(provider, job.owner)
    return Finding(
        key=key,
        severity=severity,
        title=f"{job_title(job)} {what}",
        anonymous_title=f"A {job_noun(job)} on {provider.name} {what}",
        detail=replace(detail, rest=f"{detail.rest} Owner: {job.owner or 'not known'}, on {provider.name}."),
        path=path or link("job", job.pk),
        provider_id=job.provider_id,
        job_id=job.pk,
        people=[owner.pk] if owner else [],
    )


# Providers, nodes and GPUs.


def stale_providers(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    for pk, source in context.sources.items():
        if source.provider.paused:
            yield Unknown(str(pk))
        elif source.stale:
            title = f"Provider {source.provider.name} is stale"
            yield Finding(
                key=str(pk),
                severity=Severity.CRITICAL,
                title=title,
                anonymous_title=title,
                detail=Detail(source.shown_to(admin=False).why_stale),  # everyone can read this alert
                path=link("providers"),
                provider_id=pk,
            )


def down_nodes(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    nodes = Node.objects.current().filter(provider__in=context.current)
    troubled = defaultdict(list)
    # One that is rebooted because it was down is not yet known to be well.
    rebooted = Q(switched_off=True, state=NodeState.MAINTENANCE)
    for node in nodes.filter(Q(state__in=(NodeState.DOWN, NodeState.UNKNOWN)) | rebooted).only(
        "provider", "name", "state", "reason"
    ):
        troubled[node.provider_id].append(node)
    totals = dict(nodes.filter(provider__in=troubled).values_list("provider").annotate(Count("pk")))
    for provider_id, suspects in troubled.items():
        name, outage = context.provider(provider_id).name, f"provider {provider_id}"
        down = [node for node in suspects if node.state == NodeState.DOWN]
        many = max(OUTAGE_NODES, totals.get(provider_id, 0) / 2)
        yield from (Unknown(str(node.pk)) for node in suspects if len(down) >= many or node.state != NodeState.DOWN)
        if len(down) >= many:
            title = f"{len(down):,} of the {totals.get(provider_id, 0):,} nodes of {name} are down"
            path = link("nodes", provider=name, state="down")
            yield _down(outage, title, "", path, provider_id)
            continue
        if len(suspects) >= many:
            yield Unknown(outage)
        for node in down:
            title = f"Node {node.name} of {name} is down"
            yield _down(str(node.pk), title, node.reason, link("node", node.pk), provider_id)


def _down(key: str, title: str, reason: str, path: str, provider_id: int) -> Finding:
    return Finding(
        key=key,
        severity=Severity.CRITICAL,
        title=title,
        anonymous_title=title,
        detail=Detail(reason),
        path=path,
        provider_id=provider_id,
    )


def _nodes_by_machine() -> dict[int, int]:
    """A machine with no node has left the fleet."""
    rows = Node.objects.current().values_list("machine", "pk")
    return {machine_id: pk for machine_id, pk in rows if machine_id}


def gpu_faults(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    by_card = defaultdict(list)
    faults = Fault.objects.filter(ended_at=None).exclude(kind=HEAT).select_related("machine")
    for fault in faults.defer("machine__gpus", "machine__health_memory", "machine__spark").order_by("pk"):
        by_card[f"{fault.machine_id} {fault.card}"[:255]].append(fault)
    nodes = _nodes_by_machine() if by_card else {}
    for key, found in by_card.items():
        worst = min(found, key=lambda fault: fault.severity != FaultSeverity.FAULT)
        if worst.machine_id not in context.read_at:
            if worst.machine_id in nodes or _readings_expected(context, worst.machine):
                yield Unknown(key)
        elif worst.machine_id in nodes:
            description = describe_fault(worst.kind, worst.code)
            title = f"GPU {worst.gpu_index} of {worst.machine.name}: {description.title}"
            yield Finding(
                key=key,
                severity=Severity.CRITICAL if worst.severity == FaultSeverity.FAULT else Severity.WARNING,
                title=title,
                anonymous_title=title,
                detail=Detail(description.step),
                anonymous_detail=description.step,
                path=link("node", nodes[worst.machine_id]) + "#health",
                provider_id=worst.machine.gpus_provider_id,
            )


def _readings_expected(context: EvaluationContext, machine: Machine) -> bool:
    """A source that alone knows a machine retires its node once its readings stop, which is no sign of health."""
    return machine.gpus_provider_id in context.sources


def hot_gpus(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    if unread := [key for key in unresolved if int(key) not in context.read_at]:
        lately = Machine.objects.filter(gpus_at__gt=context.now - LEFT_AFTER).only("gpus_provider")
        expected = {*_nodes_by_machine(), *(machine.pk for machine in lately if _readings_expected(context, machine))}
        yield from (Unknown(key) for key in unread if int(key) in expected)
    if not context.read_at:
        return
    slowed = defaultdict(set)
    for machine_id, index in Fault.objects.filter(ended_at=None, kind=HEAT).values_list("machine", "gpu_index"):
        slowed[machine_id].add(index)
    nodes = _nodes_by_machine()
    machines = Machine.objects.filter(gpus_until__gt=context.now).values_list("pk", "name", "gpus_provider", "gpus")
    for pk, name, provider_id, cards in machines.iterator(200):
        if pk not in context.read_at or pk not in nodes:
            continue
        alert = unresolved.get(str(pk))
        limit = rule.values["celsius"] - (COOLING_MARGIN if alert and alert.raised_at else 0)
        heat = {card.get("index", place): card.get("temp_c") for place, card in enumerate(cards)}
        if hot := sorted({index for index, celsius in heat.items() if (celsius or 0) >= limit} | slowed[pk]):
            each = [f"GPU {index} is slowed by heat." if index in slowed[pk] else "" for index in hot]
            each += [f"GPU {index} is at {heat[index]:.0f} °C." for index in hot if heat.get(index) is not None]
            detail = " ".join([*filter(None, each), "Check the node's cooling."])
            yield Finding(
                key=str(pk),
                severity=Severity.WARNING,
                title=f"{name} is overheating",
                anonymous_title=f"{name} is overheating",
                detail=Detail(detail),
                anonymous_detail=detail,
                path=link("node", nodes[pk]),
                provider_id=provider_id,
            )
        elif not heat or None in heat.values():
            yield Unknown(str(pk))


# Running jobs that hold idle GPUs, or whose time is nearly up.


def running_uses() -> QuerySet[GpuUse]:
    uses = GpuUse.objects.filter(attempt__ended_at=None, attempt__covered=False, attempt__job__state=JobState.RUNNING)
    return uses.select_related("attempt__job__front").defer("spark")


def primary_job(context: EvaluationContext, job: Job) -> Job:
    """The live server that runs as this job, or else the job itself."""
    front = job.front
    return front if front and not front.ended and front.provider_id in context.sources else job


def has_current_report(context: EvaluationContext, job: Job) -> bool:
    jobs = job, primary_job(context, job)
    return all(item.provider_id in context.current and not (item.missing_since or item.last_seen_at) for item in jobs)


def idle_jobs(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    window = rule.span("idle_for").total_seconds()
    _ = context.read_at  # before the summaries are loaded
    uses = {use.attempt_id: use for use in running_uses().filter(idle_streak_seconds__gte=window)}
    for ids in chunks([int(key) for key in unresolved if int(key) not in uses]):
        uses |= {use.attempt_id: use for use in running_uses().filter(attempt__in=ids)}
    for attempt_id, use in uses.items():
        key, job = str(attempt_id), use.attempt.job
        read = [summary for summary in use.summaries if context.is_current(summary, job.provider_id)]
        idle = [summary for summary in read if summary.idle_since and summary.idle_for >= window]
        held = max(use.attempt.gpus or 0, len(read))
        if job.provider_id not in context.sources:
            continue
        if not has_current_report(context, job):
            yield Unknown(key)
        elif idle:
            names = ", ".join(summary.name for summary in idle[:4]) + (" and more" if len(idle) > 4 else "")
            since = max(filter(None, (summary.idle_from for summary in idle)))
            what = f"holds {counted(len(idle), 'idle GPU')}" + (f" of {held}" if len(idle) < held else "")
            detail = Detail("Idle since", since, f" ({names})." if len(idle) < held else ".")
            yield about_job(context, primary_job(context, job), key, Severity.WARNING, what, detail)
        elif len(read) < max(held, 1) or any(summary.idle_since for summary in read):
            yield Unknown(key)  # a gap in the readings restarts the count, and is no sign of work


def near_deadlines(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    left = rule.span("left")
    for ids in chunks(list(unresolved)):  # a scheduler that time-slices jobs suspends them again and again
        paused = Attempt.objects.filter(pk__in=ids, ended_at=None, job__state=JobState.SUSPENDED)
        yield from (Unknown(str(pk)) for pk in paused.values_list("pk", flat=True))
    soon = Q(job__deadline__lte=context.now + left, job__state=JobState.RUNNING, job__provider__in=context.sources)
    for attempt in Attempt.objects.filter(soon, ended_at=None).select_related("job__front", "training"):
        key, job = str(attempt.pk), attempt.job
        assert job.deadline
        if job.started_at and job.deadline - job.started_at <= left and key not in unresolved:
            continue  # it never had more time than this
        if job.time_limit and job.deadline - context.now > timedelta(minutes=job.time_limit / 2):
            continue  # most of its time is still to come
        if not has_current_report(context, job) or (job.deadline <= context.now and key not in unresolved):
            yield Unknown(key)
            continue
        need, extend = _time_needed(context, attempt)
        detail = Detail("Its time is up at", job.deadline, f". {need}".strip())
        yield about_job(
            context, primary_job(context, job), key, Severity.WARNING, "is near its deadline", detail, extend
        )


def _time_needed(context: EvaluationContext, attempt: Attempt) -> tuple[str, str]:
    """What a run lacks by its own reports, and the page on which its owner gets more time."""
    job = attempt.job
    view = outlook(job, attempt.training, current=True) if hasattr(attempt, "training") else None
    if not (view and view.needed_minutes):
        return "", link("job_act", "extend", id=job.pk)
    owner = context.audience.owner(context.provider(job.provider_id), job.owner)
    found = suggest(owner.as_actor() if owner else ANY_OPERATOR, job, view.needed_minutes)
    amount = exact_minutes(found.minutes)
    if found.step == "ask":
        ask = link("ask_for_time", job.pk, minutes=found.minutes)
        return f"{view.need} Ask an operator for {amount}, since its owner cannot add that much.", ask
    if found.step in ("wait", ""):
        why = "A request for more time is waiting." if found.step else "Have it save a checkpoint in time."
        return f"{view.need} {why}", link("job", job.pk)
    step = f"Extend it by {amount}" + (", which takes an override." if found.step == "override" else ".")
    return f"{view.need} {step}", link("job_act", "extend", id=job.pk, minutes=found.minutes)


# Jobs that have just ended, and servers that have just started. Older ones raise no event.
# An event ages only while its provider is watched, so what happened during an outage is notified afterwards.


def record_watched_minute(context: EvaluationContext, watched: Watched) -> None:
    minute = int(context.now.timestamp() // 60)
    if watched.provider_id in context.current and watched.minutes[-1:] != [minute]:
        earlier = [item for item in watched.minutes if item < minute]  # the clock may have been set back
        Watched.objects.filter(pk=watched.pk).update(minutes=[*earlier[-RECENT_MINUTES:], minute])


def _event_cutoffs(context: EvaluationContext) -> Iterator[tuple[int, datetime, datetime]]:
    """For each provider: since when it has been watched, and the oldest moment that still raises an event."""
    for watched in Watched.objects.filter(provider__in=context.current):
        recent = min([context.now - RECENT, *(datetime.fromtimestamp(item * 60, UTC) for item in watched.minutes)])
        for feed in context.sources[watched.provider_id].feeds:
            if feed.name == "jobs":
                oldest = max(watched.since, recent - timedelta(seconds=feed.interval), context.now - OLDEST_EVENT)
                yield watched.provider_id, watched.since, oldest


def _just_ended(context: EvaluationContext, state: JobState) -> Iterator[tuple[Job, datetime]]:
    cutoffs = {provider_id: (since, oldest) for provider_id, since, oldest in _event_cutoffs(context)}
    if context.just_ended is None and cutoffs:
        recent = Job.objects.filter(ended_at__gte=min(oldest for _, oldest in cutoffs.values()))
        context.just_ended = list(recent.only(*JOB_FIELDS).order_by("ended_at", "pk"))
    # The state is compared here, so that the database uses the index of the end times and not that of the states.
    for job in context.just_ended or ():
        since, oldest = cutoffs.get(job.provider_id, (None, None))
        ours = job.state == state and job.kind != JobKind.PROCESS and job.front_id is None
        if ours and since and oldest and job.ended_at and job.ended_at >= oldest:
            yield job, since


def _gets_own_alert(context: EvaluationContext, server: Job, moment: datetime, kinds: tuple[str, ...]) -> bool:
    """A hub's server and the pod that it runs as make one alert, whichever of their providers reports first."""
    if server.runs_as:  # its pod may have got the alert while the hub was unreachable
        return not Alert.objects.filter(
            job__front=server, kind__in=kinds, raised_at__gte=server.queued_at or moment
        ).exists()
    site = context.provider(server.provider_id).site
    others = [context.sources[pk] for pk in context.current - {server.provider_id} if context.provider(pk).site == site]
    listed = [feed.succeeded_at for source in others for feed in source.feeds if feed.name == "jobs"]
    return server.front_id is None and all(at >= moment for at in listed if at)  # a hub has had a chance to claim it


def _failures(context: EvaluationContext) -> Iterator[tuple[Job, bool]]:
    """Each failed job, and whether it is a server that never got ready. That is not known of one begun unwatched."""
    failed = [
        (job, since)
        for job, since in _just_ended(context, JobState.FAILED)
        if job.kind != JobKind.SERVER or _gets_own_alert(context, job, job.ended_at or context.now, FAILURES)
    ]
    servers = [job.pk for job, since in failed if job.kind == JobKind.SERVER and (job.started_at or since) >= since]
    latest: dict[int, datetime | None] = {}
    for ids in chunks(servers):
        latest |= Attempt.objects.filter(job__in=ids).order_by(*OLDEST_FIRST).values_list("job", "ready_at")
    return ((job, job.pk in latest and latest[job.pk] is None) for job, _ in failed)


def _event_key(job: Job) -> str:
    at = job.submitted_at if job.group else job.queued_at
    return f"{job.provider_id} {at.timestamp() if at else ''} {job.group or f'#{job.pk}'}"[:255]


def _ran_long_enough(job: Job, rule: RuleSettings) -> bool:
    return (job.run_seconds or 0) >= rule.span("ran_for").total_seconds()


def _failure_reason(job: Job) -> str:
    return f"{job.reason.rstrip('.')}." if job.reason else "The provider gives no reason."


def _event_detail(context: EvaluationContext, text: str, moment: datetime | None, more: str = "") -> Detail:
    """It gives the event's time only when that is no longer recent."""
    if moment and context.now - moment > RECENT:
        return Detail(f"{text} That was on", moment, f".{more}")
    return Detail(text + more)


def failed_jobs(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    for job, never_started in _failures(context):
        if _ran_long_enough(job, rule) and not never_started:
            more = " Other tasks of its array that fail are not reported." if job.group else ""
            detail = _event_detail(context, _failure_reason(job), job.ended_at, more)
            yield about_job(context, job, _event_key(job), Severity.WARNING, "failed", detail)


def failed_servers(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    for job, never_started in _failures(context):
        if never_started:
            detail = _event_detail(context, _failure_reason(job), job.ended_at)
            yield about_job(context, job, _event_key(job), Severity.WARNING, "failed to start", detail)


def _last_success(task: Job) -> Job | None:
    """The task that the alert names when an array's last task failed or was stopped."""
    array = Job.objects.filter(provider=task.provider_id, group=task.group, submitted_at=task.submitted_at)
    return array.filter(state=JobState.SUCCEEDED).only(*JOB_FIELDS).order_by("-pk").first()


def finished_jobs(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    jobs = [job for job, _ in _just_ended(context, JobState.SUCCEEDED) if job.kind != JobKind.SERVER]
    live = Job.objects.filter(state__in=LIVE_STATES).exclude(group="").values_list("provider", "group").distinct()
    others = [
        job for state in (JobState.FAILED, JobState.STOPPED) for job, _ in _just_ended(context, state) if job.group
    ]
    unfinished = set(live) if others or any(job.group for job in jobs) else set()
    over = {_event_key(job): job for job in others if (job.provider_id, job.group) not in unfinished}
    for job in [*reversed(jobs), *filter(None, map(_last_success, over.values()))]:
        if _ran_long_enough(job, rule) and (job.provider_id, job.group) not in unfinished:
            ran = f"It ran for {duration(job.run_seconds)}." if job.run_seconds is not None else ""
            more = " No task of its array is left." if job.group else ""
            detail = _event_detail(context, ran, job.ended_at, more)
            yield about_job(context, job, _event_key(job), Severity.NOTICE, "finished", detail)


def ready_servers(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    oldest = {provider_id: moment for provider_id, _, moment in _event_cutoffs(context)}
    if not oldest:
        return
    running = Attempt.objects.filter(job__kind=JobKind.SERVER, job__state=JobState.RUNNING, job__provider__in=oldest)
    for attempt in running.filter(ended_at=None, ready_at__gte=min(oldest.values())).select_related("job"):
        server, at = attempt.job, attempt.ready_at
        if at and at >= oldest[server.provider_id] and _gets_own_alert(context, server, at, ("server_ready",)):
            yield about_job(
                context, server, str(attempt.pk), Severity.NOTICE, "is ready", _event_detail(context, "", at)
            )


# Quotas and budgets. One alert for each, whose severity rises as it fills.


def _limit_severity(share: float, rule: RuleSettings, alert: Alert | None, *, runs_out: bool = True) -> Severity | None:
    """A limit on what is held at once does not run out: to reach it is to use what one was given."""
    percent, now = round(100 * share, 6), alert.severity if alert else ""
    if runs_out and percent >= rule.values["full_at"] * (LIMIT_MARGIN if now == Severity.CRITICAL else 1):
        return Severity.CRITICAL
    return Severity.WARNING if percent >= rule.values["warn_at"] * (LIMIT_MARGIN if now else 1) else None


def _percent(share: float) -> str:
    return f"{int(round(100 * share, 6)):,}%"  # rounded down, so that 99.6% is not called full


class _Members:
    """Who works in which project."""

    def __init__(self, context: EvaluationContext) -> None:
        self.context = context

    @cached_property
    def _by_project(self) -> dict[str, set[tuple[int, str]]]:
        found = defaultdict(set)
        for active in (Q(state__in=LIVE_STATES), Q(ended_at__gt=self.context.now - ACTIVE_WITHIN)):
            rows = Job.objects.filter(active).values_list("project", "provider", "owner").distinct()
            for project, provider_id, owner in rows:
                found[project].add((provider_id, owner))
        return found

    def people(self, names: Iterable[tuple[int, str]]) -> list[int]:
        context = self.context
        users = (context.audience.owner(context.provider(pk), name) for pk, name in names if pk in context.sources)
        return sorted({user.pk for user in users if user})

    def of(self, project: str, provider_id: int | None = None) -> list[int]:
        return self.people(item for item in self._by_project[project] if provider_id in (None, item[0]))

    def of_any_case(self, project: str) -> list[int]:
        alike = (names for name, names in self._by_project.items() if name.casefold() == project.casefold())
        return self.people(item for names in alike for item in names)


def _will_notify(severity: Severity, alert: Alert | None) -> bool:
    """A project's members are looked up only for a notification, since that reads a week of jobs."""
    return alert is None or alert.untold or alert.raised_at is None or alert.severity != severity


def full_quotas(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    members = _Members(context)
    quotas = once(Quota.objects.filter(provider__in=context.current, unlimited=False), "key")
    for quota in quotas.defer("trail", "details", "ref"):
        key, share, runs_out = str(quota.pk), quota.share, quota.accumulates or bool(quota.window)
        if share is None or (quota.provider_id, quota.feed) not in context.feeds:
            yield Unknown(key)
        elif severity := _limit_severity(share, rule, unresolved.get(key), runs_out=runs_out):
            name = context.provider(quota.provider_id).name
            people = members.people((quota.provider_id, member) for member in quota.members)
            if quota.project and not quota.members and _will_notify(severity, unresolved.get(key)):
                people = members.of(quota.project, quota.provider_id)
            shown = quota.as_shown()
            taken = (shown.used or 0) + (shown.reserved or 0)
            detail = f"{_figure(taken)} of {_figure(shown.limit or 0)} {shown.unit}".strip() + " used or reserved."
            yield Finding(
                key=key,
                severity=severity,
                title=f"Quota at {_percent(share)}: {quota} on {name}",
                anonymous_title=f"A quota on {name} is at {_percent(share)}",
                detail=Detail(detail),
                anonymous_detail=detail,
                path=link("quotas", provider=name, q=quota.key),
                provider_id=quota.provider_id,
                people=people,
            )


def spent_budgets(context: EvaluationContext, rule: RuleSettings, unresolved: Unresolved) -> Findings:
    members = _Members(context)
    for status in budget_statuses():
        budget, share = status.budget, status.share
        # Each period starts afresh, and so does a budget that is given to someone else or gets another unit.
        key = f"{budget.pk} {status.period_start:%Y-%m-%d} {budget.period}{budget.currency} {budget.scope} "
        key = f"{key}{budget.user_id or budget.subject}"[:255]
        if share is not None and (severity := _limit_severity(share, rule, unresolved.get(key))):
            people = [budget.user_id] if budget.user_id else []
            if not people and _will_notify(severity, unresolved.get(key)):
                people = members.of_any_case(budget.subject)
            amounts = (status.used or 0, budget.limit)
            used, limit = (f"{value:,.2f}" if budget.currency else _figure(value) for value in amounts)
            detail = (
                f"{used} of {limit} {budget.unit} {'spent' if budget.currency else 'used'}. A budget stops nothing."
            )
            period = budget.window if budget.last_day else f"this {budget.period}"
            yield Finding(
                key=key,
                severity=severity,
                title=f"Budget at {_percent(share)}: {budget.scope} {budget.subject}, {period}",
                anonymous_title=f"A budget is at {_percent(share)}",
                detail=Detail(detail),
                anonymous_detail=detail,
                path=link("quotas", q=budget.subject),
                people=people,
            )
        elif status.stale or share is None:  # what it has used is at least this much
            yield Unknown(key)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:,.2f}".rstrip("0").rstrip(".")
