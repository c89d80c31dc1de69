"""A clean copy of a Job. Its spec can hold secrets, so it is fetched for the purpose and only ever sent back."""

import re
from itertools import count
from typing import Any

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.cluster import Cluster
from fleet.providers.kubernetes.workloads import with_pods
from fleet.providers.reports import ENDED_STATES, JobReport

COPY_OF = "gpudeck/rerun-of"  # a label: the uid of the first Job of the line
MADE_BY = "gpudeck/action"
FIRST_DEADLINE = "gpudeck/first-deadline-seconds"

_GENERATED = {prefix + name for prefix in ("", "batch.kubernetes.io/") for name in ("controller-uid", "job-name")}
_MAX_STEM = 40  # of 63, leaving room for our suffix and a pod's index


class _Whole(wire.Wire):
    metadata: wire.Meta
    spec: dict[str, Any]


def clean_copy(cluster: Cluster, job: JobReport, action_key: str) -> dict[str, Any]:
    original = cluster.api.one("jobs", job.project, job.ref["name"], _Whole)
    if original is None or original.metadata.uid != job.native_id:
        raise ProviderError(Cause.REFUSED, "Kubernetes no longer has the Job.")
    meta = original.metadata
    line = meta.labels.get(COPY_OF, meta.uid)
    spec = {
        name: value for name, value in original.spec.items() if name not in ("selector", "manualSelector", "suspend")
    }
    template = spec["template"].setdefault("metadata", {})
    template["labels"] = _own(template.get("labels") or {})
    if re.fullmatch(r"[1-9][0-9]{0,11}", first := meta.annotations.get(FIRST_DEADLINE, "")):
        spec["activeDeadlineSeconds"] = int(first)
    # Other annotations are tools' records of the original. kubectl's holds its whole spec.
    notes = {name: value for name, value in meta.annotations.items() if name == cluster.config["owner_label"]}
    metadata = {
        "name": _next_name(cluster, meta, line),
        "labels": {**_own(meta.labels), COPY_OF: line},
        "annotations": {**notes, MADE_BY: action_key},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _own(labels: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in labels.items() if name not in _GENERATED}


def _next_name(cluster: Cluster, meta: wire.Meta, line: str) -> str:
    """The same for everyone who asks now, so that of two reruns at once the server takes one."""
    raws = cluster.api.items("jobs", meta.namespace, labelSelector=f"{COPY_OF}={line}")
    copies = Records[wire.Job]().read(raws, wire.Job, lambda job: job, lambda raw: raw["metadata"]["name"])
    if copies.notices:
        raise ProviderError(Cause.BAD_REPLY, f"Cannot tell whether a copy is running. {copies.notices[0]}")
    for copy in copies.items:
        if copy.metadata.uid != meta.uid and with_pods(cluster, copy, None).standing.state not in ENDED_STATES:
            raise ProviderError(Cause.REFUSED, f"Its copy {copy.metadata.name} has not ended.")
    mark = re.sub(r"[^a-z0-9]", "", line)[:5]
    stem = re.sub(rf"-{mark}-r[0-9]+$", "", meta.name)[:_MAX_STEM].rstrip("-.")
    taken = {copy.metadata.name for copy in copies.items}
    return next(name for number in count(1) if (name := f"{stem}-{mark}-r{number}") not in taken)
