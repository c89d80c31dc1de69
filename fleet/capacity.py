"""Free GPUs by model and partition."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from fleet.models import Node, Partition
from fleet.providers.reports import GpuState


@dataclass
class Pool:
    """GPUs of one model: in the whole fleet, or in one partition."""

    model: str
    provider: str = ""
    partition: str = ""
    states: Counter[str] = field(default_factory=Counter)
    most_on_one_node: int = 0
    partitions: dict[tuple[str, str], "Pool"] = field(default_factory=dict)

    def add(self, states: Counter[str]) -> None:
        self.states.update(states)
        self.most_on_one_node = max(self.most_on_one_node, states[GpuState.FREE])

    @property
    def total(self) -> int:
        return self.states.total()

    @property
    def free(self) -> int | None:
        return None if self.unknown == self.total else self.states[GpuState.FREE]

    @property
    def in_use(self) -> int:
        return self.states[GpuState.ALLOCATED] + self.states[GpuState.SHARED]

    @property
    def unavailable(self) -> int:
        return self.states[GpuState.UNAVAILABLE]

    @property
    def unknown(self) -> int:
        return self.states[GpuState.UNKNOWN]


def pools(nodes: Iterable[Node], stale_providers: Collection[int]) -> list[Pool]:
    """A GPU that was free when a stale provider last answered is not known to be free now."""
    closed = set(Partition.objects.filter(accepts_jobs=False).values_list("provider_id", "name"))
    by_model: dict[str, Pool] = {}
    for node in nodes:
        for model in node.gpu_models:
            states = Counter(gpu["state"] for gpu in node.slots if gpu["model"] == model)
            if node.provider_id in stale_providers:
                states = _recount(states, GpuState.UNKNOWN)
            pool = by_model.setdefault(model.lower(), Pool(model))
            pool.add(states)
            for name in node.partitions:
                part = pool.partitions.setdefault((node.provider.name, name), Pool(model, node.provider.name, name))
                part.add(_recount(states, GpuState.UNAVAILABLE) if (node.provider_id, name) in closed else states)
    return [pool for _, pool in sorted(by_model.items(), key=lambda item: (not item[0], item[0]))]


def _recount(states: Counter[str], instead_of_free: GpuState) -> Counter[str]:
    moved = states.copy()
    moved[instead_of_free] += moved.pop(GpuState.FREE, 0)
    return moved
