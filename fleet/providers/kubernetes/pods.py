"""What one pod's record says."""

from dataclasses import dataclass
from datetime import datetime

from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.quantities import GpuResources
from fleet.providers.kubernetes.wire import moment

HUB_USER = "hub.jupyter.org/username"
HUB_SERVER = "hub.jupyter.org/servername"
_COMPONENT_LABELS = ("component", "app.kubernetes.io/component")


@dataclass(frozen=True)
class Pod:
    meta: wire.Meta
    spec: wire.PodSpec
    status: wire.PodStatus
    asks: dict[str, int]  # by GPU resource
    created: datetime
    placed: datetime | None  # from then on, its GPUs are held
    running_since: datetime | None
    ended: datetime | None

    @property
    def node(self) -> str:
        return self.spec.node_name

    @property
    def job_uid(self) -> str:
        owner = self.meta.controller
        return owner.uid if owner and owner.is_job else ""

    @property
    def containers(self) -> list[wire.ContainerStatus]:
        return self.status.init_container_statuses + self.status.container_statuses

    @property
    def waiting(self) -> wire.Waiting | None:
        """Of the container that holds the others up."""
        states = [item.state.waiting for item in self.containers if item.state.waiting]
        return min(states, key=lambda state: state.reason in ("PodInitializing", "ContainerCreating"), default=None)

    @property
    def last_exit(self) -> wire.Phase | None:
        """Of a container that failed, if one did. A sidecar is killed at the end, which says nothing."""
        sidecars = {item.name for item in self.spec.init_containers if item.restart_policy == "Always"}
        ends = [
            item.state.terminated for item in self.containers if item.state.terminated and item.name not in sidecars
        ]
        believable = [end for end in ends if end.exit_code is not None and abs(end.exit_code) < 2**31]
        return max(believable, key=lambda end: bool(end.exit_code), default=None) if self.ended else None

    @property
    def native_state(self) -> str:
        if self.ended:
            return self.status.phase
        if self.meta.deletion_timestamp:
            return "Terminating"
        return self.waiting.reason if self.waiting and self.waiting.reason else self.status.phase

    @property
    def is_hub_server(self) -> bool:
        """Pods that a notebook starts, such as Dask's workers, carry the user's annotation too."""
        components = {self.meta.labels[name] for name in _COMPONENT_LABELS if name in self.meta.labels}
        other = self.job_uid or (components and "singleuser-server" not in components)
        return bool(self.meta.annotations.get(HUB_USER)) and not other

    @property
    def aliases(self) -> list[str]:
        notes = self.meta.annotations
        on_hub = [f"jupyterhub:{notes[HUB_USER]}/{notes.get(HUB_SERVER, '')}"] if self.is_hub_server else []
        return [self.meta.path, *on_hub]


def read_pod(pod: wire.Pod, gpus: GpuResources) -> Pod:
    meta, status = pod.metadata, pod.status
    changes = [at for item in status.conditions or () if (at := item.at)]
    scheduled, accepted = status.condition("PodScheduled"), moment(status.start_time)
    placed = ((scheduled and scheduled.at) or accepted or meta.created) if pod.spec.node_name else None
    phases = [item.state.running or item.state.terminated for item in status.container_statuses]
    starts = [at for phase in phases if phase and (at := moment(phase.started_at))]
    ended = None
    if status.phase in ("Succeeded", "Failed"):
        states = [item.state.terminated for item in status.init_container_statuses + status.container_statuses]
        ends = [at for state in states if state and (at := moment(state.finished_at))]
        # The end of an init container is not that of a pod whose node was lost later.
        known = ends if any(item.state.terminated for item in status.container_statuses) else []
        ended = max(*(known or ends + changes), meta.created, placed or meta.created)
    asks = gpus.among(pod.spec.requests)
    return Pod(meta, pod.spec, status, asks, meta.created, placed, min(starts, default=None), ended)
