"""The provider kinds: those built in, and those that other packages offer by entry point."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from fleet.providers.base import Adapter
from fleet.providers.dhbw.adapter import DhbwAdapter
from fleet.providers.exporter.adapter import ExporterAdapter
from fleet.providers.hydra.adapter import HydraAdapter
from fleet.providers.jupyterhub.adapter import JupyterHubAdapter
from fleet.providers.kubernetes.adapter import KubernetesAdapter
from fleet.providers.lightning.adapter import LightningAdapter
from fleet.providers.mswarm.adapter import MswarmAdapter
from fleet.providers.nosana.adapter import NosanaAdapter
from fleet.providers.nvidia_smi.adapter import NvidiaSmiAdapter
from fleet.providers.prometheus.adapter import PrometheusAdapter
from fleet.providers.slurm.adapter import SlurmAdapter

logger = logging.getLogger(__name__)

GROUP = "gpudeck.providers"
BUILT_IN: tuple[type[Adapter], ...] = (
    SlurmAdapter,
    KubernetesAdapter,
    JupyterHubAdapter,
    ExporterAdapter,
    PrometheusAdapter,
    NvidiaSmiAdapter,
    NosanaAdapter,
    DhbwAdapter,
    HydraAdapter,
    MswarmAdapter,
    LightningAdapter,
)


def kinds() -> dict[str, type[Adapter]]:
    return _load()[0]


def plug_in_problems() -> list[str]:
    return _load()[1]


@cache
def _load() -> tuple[dict[str, type[Adapter]], list[str]]:
    """A faulty plug-in is left out, so that the other providers go on."""
    found, problems = {adapter.kind: adapter for adapter in BUILT_IN}, []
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
