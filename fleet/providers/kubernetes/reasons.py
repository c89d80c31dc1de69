"""Why a workload waits, or how it ended, in plain words."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from fleet.providers.kubernetes.messages import PULL_TROUBLES, Message, harmless
from fleet.providers.kubernetes.pods import Pod
from fleet.providers.kubernetes.quantities import GpuResources, plural, unit_of
from fleet.providers.kubernetes.quotas import Quota, is_gpu_limit, key_of

_EXCEEDED = re.compile(r"exceeded quota: ([\w.-]+), requested: (\S+), used: (\S+), limited: (\S+)")
_CONTAINERS = {
    "ContainerCreating": "Its container is being set up, which includes pulling the image",
    "PodInitializing": "Its init containers are running",
    "CrashLoopBackOff": "Its container keeps crashing, and is started again after a pause",
    "CreateContainerConfigError": "Its container's settings cannot be put together",
}
_ENDS = {
    "DeadlineExceeded": "It ran past its deadline",
    "OOMKilled": "It ran out of memory",
    "Evicted": "It was evicted from its node",
    "UnexpectedAdmissionError": "Its node could not give it the devices",
}


@dataclass(frozen=True)
class Why:
    text: str = ""
    native: str = ""
    quota: str = ""


def why_pod_waits(pod: Pod, largest: Mapping[str, int] | None) -> Why:
    """`largest`: by resource, the most that one node has."""
    if not pod.node:
        return _why_unplaced(pod, largest)
    if not pod.waiting:
        return Why("Its node is preparing it" if pod.status.phase == "Pending" else "")
    reason = pod.waiting.reason
    words = "Its image cannot be pulled" if reason in PULL_TROUBLES else _CONTAINERS.get(reason, reason)
    detail = harmless(reason, pod.waiting.message)
    return Why(f"{words}: {detail}" if detail else words, reason)


def _why_unplaced(pod: Pod, largest: Mapping[str, int] | None) -> Why:
    refused = pod.status.condition("PodScheduled", "False")
    if refused is None:
        return Why("Waiting for the scheduler")
    if refused.reason == "SchedulingGated":
        return Why("Held back by a scheduling gate", refused.reason)
    said = harmless(refused.reason, refused.message)
    for resource, asked in pod.asks.items():
        if largest is not None and asked > (most := largest.get(resource, 0)):
            has = f"the largest node has {most:,}" if most else f"no node has {resource}"
            text = f"Too big for any node: a pod asks for {plural(asked, unit_of(resource))}, and {has}"
            return Why(text, refused.reason)
    verdict = re.split(r"\. (?:no new claims|preemption)", said)[0]
    for resource, asked in pod.asks.items():
        if f"Insufficient {resource}" in verdict:
            return Why(f"Waiting for {plural(asked, unit_of(resource))} on one node ({verdict})", refused.reason)
    return Why(f"No node can take it now{verdict and f' ({verdict})'}", refused.reason)


def why_refused(namespace: str, messages: Iterable[Message], since: datetime, gpus: GpuResources) -> Why | None:
    """Why a Job's pods are not created. Only its events say so."""
    refusals = [item for item in messages if item.reason == "FailedCreate" and item.last and item.last >= since]
    latest = max(refusals, key=lambda item: item.last or since, default=None)
    if latest is None:
        return None
    if not (exceeded := _EXCEEDED.search(latest.text)):
        return Why(
            f"Kubernetes refuses to create its pods: {latest.text or 'kubectl describe says why'}", latest.reason
        )
    asked, used, limit = (dict(re.findall(r"([^=,]+)=([^,]+)", part)) for part in exceeded.groups()[1:])
    entry = max(asked, key=lambda name: is_gpu_limit(name, gpus), default="")
    figures = (values.get(entry, "?") for values in (asked, used, limit))
    return _over_quota(namespace, exceeded[1], entry, gpus, *figures)


def why_no_room(asks: Mapping[str, int], quotas: Iterable[Quota], gpus: GpuResources) -> Why | None:
    """The same from the quotas themselves, for when the event has expired or may not be read."""
    for quota in quotas:
        for resource, asked in asks.items():
            entry = f"requests.{resource}"
            used, limit = quota.used.get(entry), quota.hard.get(entry)
            if not quota.scope and used is not None and limit is not None and used + asked > limit:
                return _over_quota(quota.meta.namespace, quota.meta.name, entry, gpus, asked, used, limit)
    return None


def _over_quota(namespace: str, quota: str, entry: str, gpus: GpuResources, *figures: object) -> Why:
    asked, used, limit = figures
    what = f"{unit_of(entry)}s" if is_gpu_limit(entry, gpus) else entry
    text = f"Over quota: {namespace} has {used} of its {limit} {what} taken, and a pod needs {asked} more"
    return Why(text, "FailedCreate", key_of(namespace, quota, entry, gpus))


def why_failed(pod: Pod | None, job_reason: str = "") -> Why:
    end = pod.last_exit if pod else None
    for reason in (job_reason, pod.status.reason if pod else "", end.reason if end else ""):
        if reason in _ENDS:
            return Why(_ENDS[reason], reason)
    native = job_reason or (pod.status.reason if pod else "") or (end.reason if end else "")
    if end and end.exit_code:
        return Why(f"It exited with code {end.exit_code}", native)
    return Why("Its pods failed too often" if job_reason == "BackoffLimitExceeded" else native, native)
