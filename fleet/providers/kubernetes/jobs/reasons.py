"""Why a workload waits and how its start goes, from its pods, events and quotas.

Messages about a refused pod, a probe or a container that cannot start may quote environment values. So text is kept
only where it is known to be of another sort. Elsewhere only the reason's name is shown.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from fleet.providers.json_api import Records
from fleet.providers.kubernetes import schemas
from fleet.providers.kubernetes.client import Cluster, none_if_forbidden, parallel_map
from fleet.providers.kubernetes.jobs.workloads import Pod, Reason, Run, Workload, pods_wanted
from fleet.providers.kubernetes.nodes import Machine, find_machine, list_machines
from fleet.providers.kubernetes.quotas import Quota, decode_quotas, is_gpu_limit, quota_key
from fleet.providers.kubernetes.schemas import GpuResources, parse_time, plural, quantity, unit_of
from fleet.providers.reports import ENDED_STATES, Event, JobState, Stage, WaitCause

MAX_PODS_SHOWN = 8
PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")

_QUOTABLE_REASONS: dict[str, Stage | None] = {
    **dict.fromkeys(("FailedScheduling", "Unschedulable", "TriggeredScaleUp", "NotTriggerScaleUp"), Stage.WAITING),
    **dict.fromkeys(("Pulling", *PULL_ERRORS), Stage.PULLING),
    "Scheduled": Stage.ASSIGNED,
    **dict.fromkeys(("Pulled", "Created", "Started", "FailedMount", "FailedAttachVolume"), Stage.STARTING),
    **dict.fromkeys(("SuccessfulCreate", "SuccessfulDelete", "Suspended", "Resumed", "Completed", "BackOff")),
    **dict.fromkeys(("BackoffLimitExceeded", "DeadlineExceeded", "Killing", "Preempted", "Evicted", "NodeNotReady")),
}
_QUOTABLE_PARTS = re.compile(
    r"(?<=is forbidden: )(exceeded quota: [\w.-]+(, \w+: [\w./=,-]+\w){3}|failed quota: [\w.-]+: must specify [\w./-]+)"
    r'|^Failed to pull image .*|^Error: (ErrImagePull|ImagePullBackOff)$|violates PodSecurity "[\w.:]+"'
    r'|(secret|configmap|serviceaccount) "[\w.-]+" not found|admission webhook "[\w.-]+" denied the request'
)
_ABOUT_PULLING = re.compile(r"pull(ing)? image|ErrImagePull|ImagePullBackOff")

NO_EVENTS = "The token may not list events, so starts show fewer steps and some waits go unexplained."

_EXCEEDED = re.compile(r"exceeded quota: ([\w.-]+), requested: (\S+), used: (\S+), limited: (\S+)")
_VERDICTS = {"Insufficient ": WaitCause.RESOURCES, "were unschedulable": WaitCause.NODES}
_CONTAINER_REASONS = {
    "ContainerCreating": "Its container is being set up, which includes pulling the image",
    "PodInitializing": "Its init containers are running",
    "CrashLoopBackOff": "Its container keeps crashing, and is started again after a pause",
    "CreateContainerConfigError": "Its container's settings cannot be put together",
}


# Events, and the steps of a start


def _quotable_text(reason: str, message: str) -> str:
    if reason in _QUOTABLE_REASONS:
        return message
    part = _QUOTABLE_PARTS.search(message[:4000])
    return part[0] if part else ""


@dataclass(frozen=True)
class Message:
    object_uid: str
    reason: str
    text: str
    first: datetime | None
    last: datetime | None
    warning: bool


def _message_of(event: schemas.Event) -> Message:
    times = [at for text in (event.first_timestamp, event.event_time, event.last_timestamp) if (at := parse_time(text))]
    text = _quotable_text(event.reason, event.message)
    first, last = min(times, default=None), max(times, default=None)
    return Message(event.involved_object.uid, event.reason, text, first, last, event.type == "Warning")


def _shown_pods(run: Run) -> list[Pod]:
    """A large Job's messages repeat for every pod, so only those of its slowest pods are shown."""
    return sorted(run.pods, key=lambda pod: (bool(pod.ended), bool(pod.running_since)))[:MAX_PODS_SHOWN]


def start_events(run: Run, messages: Iterable[Message]) -> tuple[Event, ...]:
    """Events last an hour and may be forbidden, so the pods' conditions fill in for them."""
    ours = [item for item in messages if not (item.last and item.last < run.submitted_at)]
    events = [Event("Created", run.submitted_at, Stage.REQUESTED), *map(_event_of, ours)]
    stuck: list[Event] = []
    for pod in _shown_pods(run):
        events += _events_from_conditions(pod, [item for item in ours if item.object_uid == pod.meta.uid])
        if pod.waiting and not pod.ended and pod.waiting.reason in PULL_ERRORS:
            stuck.append(Event(f"{pod.waiting.reason}: {pod.waiting.message}".rstrip(": "), None, Stage.PULLING, True))
    events.sort(key=lambda event: (int((event.at or run.submitted_at).timestamp()), _stage_rank(event)))
    first_of_each: dict[str, Event] = {}
    for event in events + stuck:
        first_of_each.setdefault(event.message, event)
    return tuple(first_of_each.values())


def _stage_rank(event: Event) -> int:
    """Most times are in whole seconds, so within one the order of the stages decides."""
    return list(Stage).index(event.stage or Stage.REQUESTED)


def _event_of(message: Message) -> Event:
    stage = _QUOTABLE_REASONS.get(message.reason)
    if message.reason == "FailedCreate":
        stage = Stage.WAITING
    elif _ABOUT_PULLING.search(message.text):
        stage = Stage.PULLING
    text = message.text if message.reason in _QUOTABLE_REASONS else f"{message.reason}: {message.text}"
    return Event(text.removesuffix(": ") or message.reason, message.first, stage, message.warning)


def _events_from_conditions(pod: Pod, messages: Sequence[Message]) -> list[Event]:
    events, reasons = [], {message.reason for message in messages}
    refused = pod.status.condition("PodScheduled", "False")
    if refused and "FailedScheduling" not in reasons:
        events.append(
            Event(_quotable_text(refused.reason, refused.message) or refused.reason, refused.at, Stage.WAITING, True)
        )
    if pod.placed and "Scheduled" not in reasons:
        events.append(Event(f"Placed on {pod.node}", pod.placed, Stage.ASSIGNED))
    if pod.running_since and pod.status.phase != "Pending":
        events.append(Event(f"{pod.meta.name} is running", pod.running_since, Stage.READY))
    elif pod.status.phase == "Failed":
        events.append(Event(f"{pod.meta.name} ended before it ran", pod.ended, Stage.FAILED, True))
    return events


# Reading the nodes, events and quotas that explain a workload


@dataclass
class WorkloadContext:
    """What explains a workload besides its own record. The token may lack the right to any part of it."""

    machines: dict[str, Machine] = field(default_factory=dict)
    messages: dict[str, list[Message]] = field(default_factory=lambda: defaultdict(list))  # by the object's uid
    quotas: dict[str, list[Quota]] = field(default_factory=dict)  # by namespace
    notices: list[str] = field(default_factory=list)
    has_every_machine: bool = False
    _models: dict[object, str] = field(default_factory=dict)

    def model_selected(self, selector: Mapping[str, str], resources: Iterable[str]) -> str:
        """The model of a pod that has no node yet, if all the nodes that it selects have the same."""
        if not selector:
            return ""
        resources = frozenset(resources)
        if (key := (frozenset(selector.items()), resources)) not in self._models:
            chosen = (it for it in self.machines.values() if selector.items() <= it.node.metadata.labels.items())
            models = {group.model for machine in chosen for name in resources if (group := machine.group(name))}
            self._models[key] = models.pop() if len(models) == 1 else ""
        return self._models[key]

    def messages_about(self, workload: Workload) -> list[Message]:
        return [message for uid in _uids(workload) for message in self.messages.get(uid, ())]

    def add(self, found: list[Message] | None) -> None:
        for message in found or ():
            self.messages[message.object_uid].append(message)
        if found is None:
            self.notices = [NO_EVENTS]


def _lacks_pods(workload: Workload) -> bool:
    job = workload.job
    return bool(job and workload.status.why is None and len(workload.run.live) < pods_wanted(job))


def needs_events(workload: Workload) -> bool:
    """Events are many, so they are read only while something happens to the workload."""
    state, known = workload.status.state, workload.known
    if known is None or known.state is not state or len(workload.runs) > 1:
        return True
    if state in ENDED_STATES or workload.status.native == "Suspended":
        return False
    unsettled = any(pod.waiting or pod.status.phase == "Pending" for pod in workload.run.live)
    return state is not JobState.RUNNING or unsettled or _lacks_pods(workload)


def context_of_all(cluster: Cluster, workloads: Sequence[Workload]) -> WorkloadContext:
    context = WorkloadContext()
    machines = none_if_forbidden(lambda: list_machines(cluster))
    context.machines = {machine.name: machine for machine in machines.items} if machines else {}
    largest: dict[str, int] = {}
    for machine in context.machines.values():
        largest |= {name: max(units, largest.get(name, 0)) for name, units in machine.capacity.items()}
    context.has_every_machine = bool(machines and not machines.notices)
    cluster.facts["largest_node"] = largest if context.has_every_machine else None
    eventful = sorted({workload.meta.namespace for workload in workloads if needs_events(workload)})
    for found in parallel_map(lambda namespace: list_messages(cluster, namespace), eventful):
        context.add(found)
    short = sorted({workload.meta.namespace for workload in workloads if _lacks_pods(workload)})
    context.quotas = dict(
        zip(short, parallel_map(lambda namespace: _namespace_quotas(cluster, namespace), short), strict=True)
    )
    return context


def context_of_one(cluster: Cluster, workload: Workload) -> WorkloadContext:
    context, namespace = WorkloadContext(), workload.meta.namespace
    names = {pod.node for run in workload.runs for pod in run.pods if pod.node}
    machines = parallel_map(lambda name: none_if_forbidden(lambda: find_machine(cluster, name)), names)
    context.machines = {machine.name: machine for machine in machines if machine}
    if needs_events(workload):
        for found in parallel_map(lambda uid: list_messages(cluster, namespace, uid), _uids(workload)):
            context.add(found)
    if _lacks_pods(workload):
        context.quotas[namespace] = _namespace_quotas(cluster, namespace)
    return context


def list_messages(cluster: Cluster, namespace: str, uid: str = "") -> list[Message] | None:
    selector = uid and f"involvedObject.uid={uid}"
    raws = none_if_forbidden(lambda: cluster.client.items("events", namespace, fieldSelector=selector))
    return None if raws is None else Records[Message]().read(raws, schemas.Event, _message_of, lambda raw: "").items


def _namespace_quotas(cluster: Cluster, namespace: str) -> list[Quota]:
    return decode_quotas(none_if_forbidden(lambda: cluster.client.items("resourcequotas", namespace)) or ()).items


def _uids(workload: Workload) -> list[str]:
    return list(dict.fromkeys([workload.meta.uid, *(pod.meta.uid for pod in _shown_pods(workload.run))]))


# Why a workload waits


def why_waiting(cluster: Cluster, workload: Workload, context: WorkloadContext) -> Reason:
    job, run, meta = workload.job, workload.run, workload.meta
    # An autoscaler can add a node that is larger than any of today's.
    grows = any(message.reason in ("TriggeredScaleUp", "Nominated") for message in context.messages_about(workload))
    largest = None if grows else cluster.facts.get("largest_node")
    reasons = [why for pod in run.live if (why := _why_pod_waits(pod, largest)).text]
    if job and _lacks_pods(workload):
        since = max([run.submitted_at, *(pod.created for pod in run.pods)])
        asks = cluster.gpus.among(job.spec.template.spec.requests)
        refused = _why_refused(meta.namespace, context.messages.get(meta.uid, ()), since, cluster.gpus)
        refused = refused or _why_over_quota(asks, context.quotas.get(meta.namespace, ()), cluster.gpus)
        reasons += [refused] if refused else []
    if not run.live and not reasons:
        pause = Reason("A pod failed, and the next comes after a pause", cause=WaitCause.OTHER)
        return pause if run.last_failed else Reason("It has no pod yet")
    if reasons and job and workload.status.state is JobState.RUNNING and pods_wanted(job) > 1:
        return Reason(f"Not all of its pods are running. {reasons[0].text}", reasons[0].native, reasons[0].quota)
    return replace(reasons[0], node_coming=grows) if reasons else Reason()


def _why_pod_waits(pod: Pod, largest: Mapping[str, int] | None) -> Reason:
    """`largest`: by resource, the most that one node has."""
    if not pod.node:
        return _why_unplaced(pod, largest)
    if not pod.waiting:
        return Reason("Its node is preparing it" if pod.status.phase == "Pending" else "")
    reason = pod.waiting.reason
    text = "Its image cannot be pulled" if reason in PULL_ERRORS else _CONTAINER_REASONS.get(reason, reason)
    detail = _quotable_text(reason, pod.waiting.message)
    return Reason(f"{text}: {detail}" if detail else text, reason)


def _why_unplaced(pod: Pod, largest: Mapping[str, int] | None) -> Reason:
    refused = pod.status.condition("PodScheduled", "False")
    if refused is None:
        return Reason("Waiting for the scheduler")
    if refused.reason == "SchedulingGated":
        return Reason("Held back by a scheduling gate", refused.reason, cause=WaitCause.HELD)
    message = _quotable_text(refused.reason, refused.message)
    for resource, asked in pod.gpu_requests.items():
        if largest is not None and asked > (most := largest.get(resource, 0)):
            has = f"the largest node has {most:,}" if most else f"no node has {resource}"
            text = f"Too big for any node: a pod asks for {plural(asked, unit_of(resource))}, and {has}"
            # With no such node at all, they may be down or scaled to zero.
            return Reason(text, refused.reason, cause=WaitCause.REQUEST if most else WaitCause.NODES, never=most > 0)
    verdict = re.split(r"\. (?:no new claims|preemption)", message)[0]
    cause = next((cause for sign, cause in _VERDICTS.items() if sign in verdict), WaitCause.OTHER)
    for resource, asked in pod.gpu_requests.items():
        if f"Insufficient {resource}" in verdict:
            text = f"Waiting for {plural(asked, unit_of(resource))} on one node ({verdict})"
            return Reason(text, refused.reason, cause=cause)
    return Reason(f"No node can take it now{verdict and f' ({verdict})'}", refused.reason, cause=cause)


def _why_refused(namespace: str, messages: Iterable[Message], since: datetime, gpus: GpuResources) -> Reason | None:
    """Why a Job's pods are not created. Only its events say so."""
    refusals = [item for item in messages if item.reason == "FailedCreate" and item.last and item.last >= since]
    latest = max(refusals, key=lambda item: item.last or since, default=None)
    if latest is None:
        return None
    if not (exceeded := _EXCEEDED.search(latest.text)):
        text = f"Kubernetes refuses to create its pods: {latest.text or 'kubectl describe says why'}"
        return Reason(text, latest.reason, cause=WaitCause.OTHER)
    asked, used, limit = (dict(re.findall(r"([^=,]+)=([^,]+)", part)) for part in exceeded.groups()[1:])
    entry = max(asked, key=lambda name: is_gpu_limit(name, gpus), default="")
    figures = (values.get(entry, "?") for values in (asked, used, limit))
    return _quota_reason(namespace, exceeded[1], entry, gpus, *figures)


def _why_over_quota(asks: Mapping[str, int], quotas: Iterable[Quota], gpus: GpuResources) -> Reason | None:
    """The same from the quotas themselves, for when the event has expired or may not be read."""
    for quota in quotas:
        for resource, asked in asks.items():
            entry = f"requests.{resource}"
            used, limit = quota.used.get(entry), quota.hard.get(entry)
            if not quota.scope and used is not None and limit is not None and used + asked > limit:
                return _quota_reason(quota.meta.namespace, quota.meta.name, entry, gpus, asked, used, limit)
    return None


def _quota_reason(namespace: str, quota: str, entry: str, gpus: GpuResources, *figures: object) -> Reason:
    asked, used, limit = figures
    what = f"{unit_of(entry)}s" if is_gpu_limit(entry, gpus) else entry
    text = f"Over quota: {namespace} has {used} of its {limit} {what} taken, and a pod needs {asked} more"
    try:
        never = quantity(str(asked)) > quantity(str(limit))
    except ValueError:
        never = False
    return Reason(text, "FailedCreate", quota_key(namespace, quota, entry, gpus), WaitCause.QUOTA, never)
