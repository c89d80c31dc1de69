"""What explains a workload besides its own record: nodes, events and quotas. The token may lack any of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fleet.providers.json_api import Records
from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.cluster import Cluster, read_in_parallel, unless_forbidden
from fleet.providers.kubernetes.machines import Machine
from fleet.providers.kubernetes.messages import Message, read_message, told_pods
from fleet.providers.kubernetes.quotas import Quota, read_quotas
from fleet.providers.kubernetes.states import pods_wanted
from fleet.providers.kubernetes.workloads import Workload
from fleet.providers.reports import ENDED_STATES, JobState

NO_EVENTS = "The token may not list events, so starts show fewer steps and some waits go unexplained."


@dataclass
class Surroundings:
    machines: dict[str, Machine] = field(default_factory=dict)
    messages: dict[str, list[Message]] = field(default_factory=lambda: defaultdict(list))  # by the object's uid
    quotas: dict[str, list[Quota]] = field(default_factory=dict)  # by namespace
    notices: list[str] = field(default_factory=list)

    def about(self, workload: Workload) -> list[Message]:
        return [message for uid in _uids(workload) for message in self.messages.get(uid, ())]

    def add(self, found: list[Message] | None) -> None:
        for message in found or ():
            self.messages[message.about].append(message)
        if found is None:
            self.notices = [NO_EVENTS]


def lacks_pods(workload: Workload) -> bool:
    job = workload.job
    return bool(job and workload.standing.why is None and len(workload.run.live) < pods_wanted(job))


def has_news(workload: Workload) -> bool:
    """Events are many, so they are read only while something happens to the workload."""
    state, known = workload.standing.state, workload.known
    if known is None or known.state is not state or len(workload.runs) > 1:
        return True
    if state in ENDED_STATES or workload.standing.native == "Suspended":
        return False
    unsettled = any(pod.waiting or pod.status.phase == "Pending" for pod in workload.run.live)
    return state is not JobState.RUNNING or unsettled or lacks_pods(workload)


def around_all(cluster: Cluster, workloads: Sequence[Workload]) -> Surroundings:
    around = Surroundings()
    machines = unless_forbidden(cluster.machines)
    around.machines = {machine.name: machine for machine in machines.items} if machines else {}
    largest: dict[str, int] = {}
    for machine in around.machines.values():
        largest |= {name: max(units, largest.get(name, 0)) for name, units in machine.capacity.items()}
    cluster.facts["largest_node"] = largest if machines and not machines.notices else None
    eventful = sorted({workload.meta.namespace for workload in workloads if has_news(workload)})
    for found in read_in_parallel(lambda namespace: messages_in(cluster, namespace), eventful):
        around.add(found)
    short = sorted({workload.meta.namespace for workload in workloads if lacks_pods(workload)})
    around.quotas = dict(
        zip(short, read_in_parallel(lambda namespace: _quotas(cluster, namespace), short), strict=True)
    )
    return around


def around_one(cluster: Cluster, workload: Workload) -> Surroundings:
    around, namespace = Surroundings(), workload.meta.namespace
    names = {pod.node for run in workload.runs for pod in run.pods if pod.node}
    machines = read_in_parallel(lambda name: unless_forbidden(lambda: cluster.machine(name)), names)
    around.machines = {machine.name: machine for machine in machines if machine}
    if has_news(workload):
        for found in read_in_parallel(lambda uid: messages_in(cluster, namespace, uid), _uids(workload)):
            around.add(found)
    if lacks_pods(workload):
        around.quotas[namespace] = _quotas(cluster, namespace)
    return around


def messages_in(cluster: Cluster, namespace: str, uid: str = "") -> list[Message] | None:
    selector = uid and f"involvedObject.uid={uid}"
    raws = unless_forbidden(lambda: cluster.api.items("events", namespace, fieldSelector=selector))
    return None if raws is None else Records[Message]().read(raws, wire.Event, read_message, lambda raw: "").items


def _quotas(cluster: Cluster, namespace: str) -> list[Quota]:
    return read_quotas(unless_forbidden(lambda: cluster.api.items("resourcequotas", namespace)) or ()).items


def _uids(workload: Workload) -> list[str]:
    return list(dict.fromkeys([workload.meta.uid, *(pod.meta.uid for pod in told_pods(workload.run))]))
