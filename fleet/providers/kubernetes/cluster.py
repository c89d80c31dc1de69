"""One cluster, as the provider's settings narrow it."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.api import KubernetesApi
from fleet.providers.kubernetes.machines import Machine, Node, read_machine
from fleet.providers.kubernetes.quantities import GpuResources, words
from fleet.providers.utils.deadline import Deadline

T = TypeVar("T")
R = TypeVar("R")

AT_ONCE = 8


def read_in_parallel(ask: Callable[[T], R], questions: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(ask, questions))


def unless_forbidden(ask: Callable[[], R]) -> R | None:
    try:
        return ask()
    except ProviderError as error:
        if error.cause is Cause.FORBIDDEN:
            return None
        raise


class Cluster:
    def __init__(self, config: Mapping[str, Any], facts: dict[str, Any], deadline: Deadline) -> None:
        self.config = config
        self.facts = facts
        self.deadline = deadline
        self.gpus = GpuResources(config["gpu_resources"])
        self.namespaces = words(config["namespaces"])

    @cached_property
    def api(self) -> KubernetesApi:
        return KubernetesApi(self.config, self.deadline)

    def watched(self, resource: str, **selectors: str) -> list[msgspec.Raw]:
        """In the chosen namespaces, or in all."""
        lists = read_in_parallel(lambda name: self.api.items(resource, name, **selectors), self.namespaces or [""])
        return [item for items in lists for item in items]

    def machines(self) -> Records[Machine]:
        return Records[Machine]().read(
            self.api.items("nodes"),
            Node,
            lambda node: read_machine(node, self.gpus),
            lambda raw: raw["metadata"]["name"],
        )

    def machine(self, name: str) -> Machine | None:
        node = self.api.one("nodes", "", name, Node)
        return read_machine(node, self.gpus) if node else None

    def owner_in(self, *tags: wire.Tags) -> str:
        key = self.config["owner_label"]
        return next(filter(None, (item.labels.get(key) or item.annotations.get(key) for item in tags)), "")
