"""Finding the Jobs and other pods that ask for GPUs: all of them, or one again."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import msgspec

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.cluster import Cluster
from fleet.providers.kubernetes.pods import Pod, read_pod
from fleet.providers.kubernetes.quantities import count
from fleet.providers.kubernetes.runs import Run, notes_of, runs_of
from fleet.providers.kubernetes.states import Standing, job_standing, pod_standing
from fleet.providers.reports import JobReport


@dataclass
class Workload:
    """A Job with its pods, or a pod that belongs to none."""

    job: wire.Job | None
    pods: list[Pod] = field(default_factory=list)
    known: JobReport | None = None
    gone: bool = False  # the Job is deleted, and only its pods are left

    @property
    def meta(self) -> wire.Meta:
        return self.job.metadata if self.job else self.pods[0].meta

    @cached_property
    def runs(self) -> list[Run]:
        if self.job:
            return runs_of(self.meta.created, self.pods, self.known)
        return [Run(self.meta.created, notes_of(self.known), self.pods)]

    @property
    def run(self) -> Run:
        return self.runs[-1]

    @cached_property
    def standing(self) -> Standing:
        if self.job:
            return job_standing(self.job, self.run)
        return pod_standing(self.pods[0], self.known.state if self.known else None)


def all_workloads(cluster: Cluster, stored_jobs: StoredJobs) -> Records[Workload]:
    # Pods first: then a pod's Job that is not listed is gone, and not merely new.
    pods = _pods(cluster, cluster.watched("pods"))
    jobs = Records[wire.Job](unreadable=pods.unreadable, complete=pods.complete, notices=pods.notices)
    jobs.read(cluster.watched("jobs"), wire.Job, lambda job: _checked(cluster, job), lambda raw: raw["metadata"]["uid"])
    by_job = defaultdict(list)
    for pod in pods.items:
        by_job[pod.job_uid].append(pod)
    found = [Workload(job, by_job.pop(job.metadata.uid, [])) for job in jobs.items]
    found = [item for item in found if _asks_for_gpus(cluster, item) and item.meta.uid not in jobs.unreadable]
    found += [Workload(None, [pod]) for pod in by_job.pop("", []) if pod.asks]
    left = {uid: its for uid, its in by_job.items() if jobs.complete and uid not in jobs.unreadable}
    known = stored_jobs.jobs([*left, *(item.meta.uid for item in found)])
    for uid, its in left.items():
        if uid in known:
            found += [_remains(known[uid], its)] if any(not pod.ended for pod in its) else []
        else:
            found += [Workload(None, [pod]) for pod in its if pod.asks and not pod.ended]
    for workload in found:
        workload.known = known.get(workload.meta.uid)
    return Records(found, **jobs.caveats())


def one_workload(cluster: Cluster, known: JobReport) -> Workload | None:
    """None once neither it nor a live pod of it is left. A namesake is not it."""
    namespace, name = known.project, known.ref["name"]
    if known.ref["resource"] == "pods":
        pod = cluster.api.one("pods", namespace, name, wire.Pod)
        if pod is None or pod.metadata.uid != known.native_id:
            return None
        return Workload(None, [read_pod(pod, cluster.gpus)], known)
    job = cluster.api.one("jobs", namespace, name, wire.Job)
    if job and job.metadata.uid == known.native_id:
        return with_pods(cluster, job, known)
    pods = _pods_of(cluster, namespace, known.native_id, known.ref["selector"])
    return _remains(known, pods) if any(not pod.ended for pod in pods) else None


def is_watched(cluster: Cluster, workload: Workload) -> bool:
    """Whether a listing should show it, under today's settings."""
    if cluster.namespaces and workload.meta.namespace not in cluster.namespaces:
        return False
    return _asks_for_gpus(cluster, workload) if workload.job else any(pod.asks for pod in workload.pods)


def with_pods(cluster: Cluster, job: wire.Job, known: JobReport | None) -> Workload:
    meta = job.metadata
    return Workload(job, _pods_of(cluster, meta.namespace, meta.uid, job.spec.selector.match_labels), known)


def _pods_of(cluster: Cluster, namespace: str, uid: str, labels: dict[str, str]) -> list[Pod]:
    selector = ",".join(f"{name}={value}" for name, value in labels.items())
    pods = _pods(cluster, cluster.api.items("pods", namespace, labelSelector=selector))
    if pods.notices:
        raise ProviderError(Cause.BAD_REPLY, f"Cannot tell what the Job's pods are doing. {pods.notices[0]}")
    return [pod for pod in pods.items if pod.job_uid == uid]


def _pods(cluster: Cluster, raws: Iterable[msgspec.Raw]) -> Records[Pod]:
    return Records[Pod]().read(raws, wire.Pod, lambda pod: read_pod(pod, cluster.gpus), _workload_uid)


def _workload_uid(pod: dict[str, Any]) -> str:
    owners = (msgspec.convert(owner, wire.Owner) for owner in pod["metadata"].get("ownerReferences", ()))
    return next((owner.uid for owner in owners if owner.controller and owner.is_job), pod["metadata"]["uid"])


def _checked(cluster: Cluster, job: wire.Job) -> wire.Job:
    """Reads now whatever can be malformed, so that it costs only this record."""
    count(sum(cluster.gpus.among(job.spec.template.spec.requests).values()) * job.spec.parallelism)
    _ = job.metadata.created
    return job


def _asks_for_gpus(cluster: Cluster, workload: Workload) -> bool:
    """A webhook can add GPUs to the pods of a template that has none."""
    assert workload.job
    return bool(cluster.gpus.among(workload.job.spec.template.spec.requests)) or any(pod.asks for pod in workload.pods)


def _remains(known: JobReport, pods: list[Pod]) -> Workload:
    now = datetime.now(UTC)
    meta = wire.Meta(
        uid=known.native_id,
        name=known.ref["name"],
        namespace=known.project,
        creation_timestamp=(known.submitted_at or now).isoformat(),
        deletion_timestamp=now.isoformat(),
    )
    spec = wire.JobSpec(selector=wire.Selector(match_labels=known.ref["selector"]))
    return Workload(wire.Job(metadata=meta, spec=spec), pods, known, gone=True)
