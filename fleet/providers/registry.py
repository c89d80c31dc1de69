"""The provider kinds: those built in, and those that other packages offer by entry point."""

import logging
from collections import UserDict
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Any, cast

from fleet.providers.base import Adapter

logger = logging.getLogger(__name__)

GROUP = "gpudeck.providers"
BUILT_IN = {
    "slurm": "fleet.providers.slurm.adapter:SlurmAdapter",
    "kubernetes": "fleet.providers.kubernetes.adapter:KubernetesAdapter",
    "jupyterhub": "fleet.providers.jupyterhub.adapter:JupyterHubAdapter",
    "exporter": "fleet.providers.exporter.adapter:ExporterAdapter",
    "prometheus": "fleet.providers.prometheus.adapter:PrometheusAdapter",
    "nvidia-smi": "fleet.providers.nvidia_smi.adapter:NvidiaSmiAdapter",
    "nosana": "fleet.providers.nosana.adapter:NosanaAdapter",
    "dhbw": "fleet.providers.dhbw.adapter:DhbwAdapter",
    "hydra": "fleet.providers.hydra.adapter:HydraAdapter",
    "mswarm": "fleet.providers.mswarm.adapter:MswarmAdapter",
    "lightning": "fleet.providers.lightning.adapter:LightningAdapter",
}


class Kinds(UserDict[str, Any]):
    """Adapter classes by kind. One that is given as a path is imported on first use, since most sites use few kinds."""

    def __getitem__(self, kind: str) -> type[Adapter]:
        if isinstance(self.data[kind], str):
            self.data[kind] = resolve_name(self.data[kind])
        return cast(type[Adapter], self.data[kind])


def kinds() -> Mapping[str, type[Adapter]]:
    return _load()[0]


def plug_in_problems() -> list[str]:
    return _load()[1]


@cache
def _load() -> tuple[Kinds, list[str]]:
    """A faulty plug-in is left out, so that the other providers go on."""
    found, problems = Kinds(BUILT_IN), []
    for point in sorted(entry_points(group=GROUP), key=lambda point: (point.name, point.value)):
        try:
            adapter = _adapter_at(point)
            if found.setdefault(adapter.kind, adapter) is not adapter:
                raise ValueError(f"the kind '{adapter.kind}' is taken")
        except Exception as error:
            problems.append(f"The plug-in '{point.name}' ({point.value}) is left out. {type(error).__name__}: {error}")
            logger.warning("%s", problems[-1])
    return found, problems


def _adapter_at(point: EntryPoint) -> type[Adapter]:
    adapter = point.load()
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise TypeError("it is not a subclass of Adapter")
    undeclared = {name for name in ("kind", "title", "settings", "feeds") if not hasattr(adapter, name)}
    if missing := undeclared | adapter.__abstractmethods__:
        raise TypeError(f"it lacks {', '.join(sorted(missing))}")
    if not (0 < len(adapter.kind) <= 64 and adapter.kind == adapter.kind.strip().lower()):
        raise ValueError("its kind must be 1 to 64 characters, in lower case")
    return adapter
