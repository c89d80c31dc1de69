"""Kubernetes objects as the API server gives them, for the stand-in."""

import uuid
from datetime import UTC, datetime, timedelta

GPU = "nvidia.com/gpu"
NOW = datetime.now(UTC).replace(microsecond=0)


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


def stamp(seconds_ago):
    return ago(seconds_ago).strftime("%Y-%m-%dT%H:%M:%SZ")


def condition(name, status="True", age=0, **more):
    return {"type": name, "status": status, "lastTransitionTime": stamp(age), **more}


def meta(name, namespace="vision", age=600, **more):
    last_applied = {"kubectl.kubernetes.io/last-applied-configuration": '{"env": "PLANTED-last-applied"}'}
    identity = {"name": name, "namespace": namespace, "uid": str(uuid.uuid4()), "resourceVersion": "1"}
    return {**identity, "creationTimestamp": stamp(age), "labels": {}, "annotations": last_applied, **more}


def container(limits, name="main", **more):
    secrets = {"env": [{"name": "API_KEY", "value": "PLANTED-env"}], "args": ["--key=PLANTED-argument"]}
    return {"name": name, "image": "trainer:1", "resources": {"limits": limits}, **secrets, **more}


def owner(kind, name, api_version="apps/v1", uid="of-an-owner"):
    return [{"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}]


def job(name, gpus=1, namespace="vision", age=600, user="alice", **spec):
    metadata = meta(name, namespace, age, labels={"owner": user})
    selector = {"batch.kubernetes.io/controller-uid": metadata["uid"]}
    labels = {**selector, "controller-uid": metadata["uid"], "job-name": name, "batch.kubernetes.io/job-name": name}
    pod_spec = {"restartPolicy": "Never", "containers": [container({GPU: str(gpus)})]}
    template = {"metadata": {"labels": labels}, "spec": pod_spec}
    usual = {"parallelism": 1, "completions": 1, "selector": {"matchLabels": selector}, "template": template}
    return {"metadata": metadata, "spec": usual | spec, "status": {"startTime": stamp(age)}}


def pod(name, limits=None, node="gpu01", age=600, namespace="vision", **metadata):
    spec = {"restartPolicy": "Always", "containers": [container({GPU: "1"} if limits is None else limits)]}
    made = {"metadata": meta(name, namespace, age, **metadata), "spec": spec, "status": {"phase": "Pending"}}
    if node:
        spec["nodeName"] = node
        made["status"] |= {"startTime": stamp(age), "conditions": [condition("PodScheduled", age=age)]}
        set_state(made, "Running", running={"startedAt": stamp(age - 5)})
    return made


def pod_of(its_job, suffix="a", **more):
    about, template = its_job["metadata"], its_job["spec"]["template"]
    return pod(
        f"{about['name']}-{suffix}",
        template["spec"]["containers"][0]["resources"]["limits"],
        namespace=about["namespace"],
        labels=dict(template["metadata"]["labels"]),
        ownerReferences=owner("Job", about["name"], "batch/v1", about["uid"]),
        **more,
    )


def set_state(its_pod, phase, **state):
    its_pod["status"] |= {"phase": phase, "containerStatuses": [{"name": "main", "restartCount": 0, "state": state}]}
    return its_pod


def finish(its_pod, code, age, reason="Error"):
    times = {"startedAt": its_pod["status"]["startTime"], "finishedAt": stamp(age)}
    end = {"exitCode": code, "reason": reason, "message": "PLANTED-termination-log", **times}
    return set_state(its_pod, "Failed" if code else "Succeeded", terminated=end)


def node(name, resources, labels=None, **spec):
    capacity = {"cpu": "32", "memory": "256Gi", "pods": "110", **resources}
    return {
        "metadata": meta(name, "", labels={f"nvidia.com/{key}": value for key, value in (labels or {}).items()}),
        "spec": spec,
        "status": {"capacity": capacity, "allocatable": dict(capacity), "conditions": [condition("Ready")]},
    }


def quota(namespace, hard, used, name="gpus", **spec):
    status = {} if used is None else {"hard": hard, "used": used}
    return {"metadata": meta(name, namespace), "spec": {"hard": hard, **spec}, "status": status}


def event(about, reason, message, age=0, warning=False):
    return {
        "metadata": meta(uuid.uuid4().hex, about["metadata"]["namespace"]),
        "involvedObject": {"uid": about["metadata"]["uid"]},
        "reason": reason,
        "message": message,
        "type": "Warning" if warning else "Normal",
        "firstTimestamp": stamp(age),
        "lastTimestamp": stamp(age),
        "eventTime": None,
    }
