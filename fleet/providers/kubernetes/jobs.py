"""From a workload to its job reports."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from math import ceil
from typing import Any

from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.cluster import Cluster
from fleet.providers.kubernetes.machines import Machine
from fleet.providers.kubernetes.messages import steps
from fleet.providers.kubernetes.pods import HUB_USER, Pod
from fleet.providers.kubernetes.quantities import MAX_COUNT, mig_profile
from fleet.providers.kubernetes.reasons import Why, why_no_room, why_pod_waits, why_refused
from fleet.providers.kubernetes.runs import Run
from fleet.providers.kubernetes.states import QUEUE_LABEL, Standing, earlier_standing, pods_wanted
from fleet.providers.kubernetes.surroundings import Surroundings, has_news, lacks_pods
from fleet.providers.kubernetes.workloads import Workload
from fleet.providers.reports import ENDED_STATES, Holding, JobKind, JobReport, JobState, Panel

_OWN_CONTROLLER = ("", "kubernetes.io/job-controller")


def reports_of(cluster: Cluster, workload: Workload, around: Surroundings) -> list[JobReport]:
    """The runs that have ended since the last look, then the present one."""
    known = workload.known
    earlier = workload.runs[1 if known and known.state in ENDED_STATES else 0 : -1]
    reports = [_report(cluster, workload, run, earlier_standing(run), around) for run in earlier]
    present = _report(cluster, workload, workload.run, workload.standing, around)
    present.events = steps(workload.run, around.about(workload)) if has_news(workload) else None
    return [*reports, present]


def _report(cluster: Cluster, workload: Workload, run: Run, standing: Standing, around: Surroundings) -> JobReport:
    meta, job, state = workload.meta, workload.job, standing.state
    ended = state in ENDED_STATES
    why = standing.why or _why_waiting(cluster, workload, around)
    holdings = _holdings(run.at_peak() if ended else run.holders, around.machines)
    asks = (
        workload.pods[-1].asks if workload.pods else cluster.gpus.among(job.spec.template.spec.requests) if job else {}
    )
    pods = max(1, pods_wanted(job), len(run.live)) if job else 1
    gpus = sum(holding.gpus or 0 for holding in holdings) or sum(asks.values()) * pods
    released = run.released(standing.at)
    exit_code = run.exit_code(state is JobState.FAILED) if state in (JobState.SUCCEEDED, JobState.FAILED) else None
    seconds, deadline = _time_limit(workload, run)
    return JobReport(
        native_id=meta.uid,
        label=f"{meta.namespace}/job/{meta.name}" if job else meta.path,
        attempt=f"{meta.uid}.{run.number}",
        kind=_kind(workload),
        name=meta.name if job else _controller(meta)[1] or meta.name,
        owner=_owner(cluster, workload),
        project=meta.namespace,
        partition=meta.labels.get(QUEUE_LABEL, ""),
        state=state,
        native_state=standing.native,
        reason=why.text,
        native_reason=why.native,
        waits_on=why.quota,
        gpus=gpus if 0 < gpus <= MAX_COUNT else None,
        gpu_model=", ".join(sorted({holding.model for holding in holdings} - {""})),
        holdings=holdings,
        submitted_at=run.submitted_at,
        started_at=None if state is JobState.QUEUED else run.began,
        ready_at=run.ready_at if state is not JobState.STARTING else None,
        ended_at=(released or standing.at) if ended else None,
        end_is_guessed=state is JobState.STOPPED and run.release_is_guessed,  # a Job dates its other ends
        deadline=None if ended else deadline,
        time_limit=seconds and ceil(seconds / 60),
        exit_code=exit_code,
        restarts=run.number,
        aliases=tuple(alias for pod in run.live + [pod for pod in run.pods if pod.ended] for alias in pod.aliases),
        panels=(_pod_table(workload.pods),) if job and workload.pods else (),
        details=_details(workload, asks),
        ref={**_ref(workload), "run": run.notes(released, exit_code)},
    )


def _why_waiting(cluster: Cluster, workload: Workload, around: Surroundings) -> Why:
    job, run, meta = workload.job, workload.run, workload.meta
    reasons = [why for pod in run.live if (why := why_pod_waits(pod, cluster.facts.get("largest_node"))).text]
    if job and lacks_pods(workload):
        since = max([run.submitted_at, *(pod.created for pod in run.pods)])
        asks = cluster.gpus.among(job.spec.template.spec.requests)
        refused = why_refused(meta.namespace, around.messages.get(meta.uid, ()), since, cluster.gpus)
        refused = refused or why_no_room(asks, around.quotas.get(meta.namespace, ()), cluster.gpus)
        reasons += [refused] if refused else []
    if not run.live and not reasons:
        return Why("A pod failed, and the next comes after a pause" if run.last_failed else "It has no pod yet")
    if reasons and job and workload.standing.state is JobState.RUNNING and pods_wanted(job) > 1:
        return Why(f"Not all of its pods are running. {reasons[0].text}", reasons[0].native, reasons[0].quota)
    return reasons[0] if reasons else Why()


def _holdings(pods: Sequence[Pod], machines: Mapping[str, Machine]) -> tuple[Holding, ...]:
    units: Counter[tuple[str, str]] = Counter()
    for pod in pods:
        units.update({(pod.node, resource): number for resource, number in pod.asks.items()})
    cards: Counter[tuple[str, str]] = Counter()
    for (node, resource), number in sorted(units.items()):
        bank = machines[node].bank(resource) if node in machines else None
        model = bank.model if bank else "MIG" if mig_profile(resource) else ""
        # Parts of cards cannot lie on more cards than there are.
        most = bank.cards if bank and bank.part and bank.cards else MAX_COUNT
        cards[node, model] = min(cards[node, model] + number, most)
    return tuple(Holding(node, number, None, model) for (node, model), number in cards.items())


def _time_limit(workload: Workload, run: Run) -> tuple[int | None, datetime | None]:
    """The Job's, or its pods' own if that comes first."""
    job = workload.job
    limits = [(pod.spec.active_deadline_seconds, pod.status.start_time) for pod in run.live or run.pods[-1:]]
    if job:
        limits.insert(0, (job.spec.active_deadline_seconds, None if job.spec.suspend else job.status.start_time))
    given = [(seconds, wire.moment(start)) for seconds, start in limits if seconds and 0 < seconds < wire.MAX_SECONDS]
    ends = [(seconds, start + timedelta(seconds=seconds)) for seconds, start in given if start]
    return min(ends, key=lambda end: end[1]) if ends else (given[0][0] if given else None, None)


def _kind(workload: Workload) -> JobKind:
    if workload.job:
        return JobKind.BATCH
    if workload.pods[0].is_hub_server:
        return JobKind.SERVER
    kept_running = workload.meta.controller and workload.pods[0].spec.restart_policy == "Always"
    return JobKind.SERVICE if kept_running else JobKind.BATCH


def _owner(cluster: Cluster, workload: Workload) -> str:
    meta, job = workload.meta, workload.job
    if workload.gone and workload.known:
        return workload.known.owner
    if job:
        return cluster.owner_in(meta, job.spec.template.metadata)
    return meta.annotations.get(HUB_USER) or cluster.owner_in(meta)


def _controller(meta: wire.Meta) -> tuple[str, str]:
    """Its kind and name. People know a Deployment, not the ReplicaSet that it makes."""
    owner = meta.controller
    if owner is None:
        return "", ""
    suffix = f"-{meta.labels.get('pod-template-hash')}"
    if owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
        return "Deployment", owner.name.removesuffix(suffix)
    return owner.kind, owner.name


def _ref(workload: Workload) -> dict[str, Any]:
    meta, job = workload.meta, workload.job
    ref: dict[str, Any] = {"resource": "pods", "name": meta.name, "controller": " ".join(_controller(meta)).strip()}
    if job is None:
        return ref
    limit = job.spec.active_deadline_seconds
    return ref | {
        "resource": "jobs",
        "selector": job.spec.selector.match_labels,
        "gone": bool(meta.deletion_timestamp),
        # Something else would resume it, or wait for it for ever.
        "managed": bool(meta.controller) or QUEUE_LABEL in meta.labels or job.spec.managed_by not in _OWN_CONTROLLER,
        "limit": limit if limit and 0 < limit < wire.MAX_SECONDS else None,
        "pod_limit": job.spec.template.spec.active_deadline_seconds,
    }


def _details(workload: Workload, asks: Mapping[str, int]) -> dict[str, str]:
    job = workload.job
    spec = workload.pods[-1].spec if workload.pods or not job else job.spec.template.spec
    details = {
        "Job" if job else "Pod": workload.meta.path,
        "Controlled by": " ".join(_controller(workload.meta)).strip(),
        "Each pod asks for": ", ".join(f"{number:,} {resource}" for resource, number in asks.items()),
        "Image": ", ".join(dict.fromkeys(container.image for container in spec.containers)),
    }
    if job and (job.spec.completions or 0) > 1:
        details["Completions"] = f"{job.status.succeeded:,} of {job.spec.completions:,}"
    return {label: text for label, text in details.items() if text}


def _pod_table(pods: Sequence[Pod]) -> Panel:
    ordered = sorted(pods, key=lambda pod: (not pod.ended, pod.created, pod.meta.name), reverse=True)
    rows = tuple(
        (pod.meta.name, pod.native_state, pod.node, str(sum(item.restart_count for item in pod.containers)))
        for pod in ordered
    )
    return Panel("Pods", ("Pod", "State", "Node", "Container restarts"), rows)
