"""The provider kinds: those built in, and those that other packages offer by entry point."""

from functools import cache
from importlib.metadata import entry_points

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


@cache
def kinds() -> dict[str, type[Adapter]]:
    plugged_in = [point.load() for point in entry_points(group="gpudeck.providers")]
    return {adapter.kind: adapter for adapter in (*BUILT_IN, *plugged_in)}
