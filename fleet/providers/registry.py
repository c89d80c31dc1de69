"""The provider kinds: those built in, and those that other packages offer by entry point."""

from functools import cache
from importlib.metadata import entry_points

from fleet.providers.base import Adapter
from fleet.providers.exporter.adapter import ExporterAdapter
from fleet.providers.nvidia_smi.adapter import NvidiaSmiAdapter
from fleet.providers.prometheus.adapter import PrometheusAdapter
from fleet.providers.slurm.adapter import SlurmAdapter

BUILT_IN: tuple[type[Adapter], ...] = (SlurmAdapter, ExporterAdapter, PrometheusAdapter, NvidiaSmiAdapter)


@cache
def kinds() -> dict[str, type[Adapter]]:
    plugged_in = [point.load() for point in entry_points(group="gpudeck.providers")]
    return {adapter.kind: adapter for adapter in (*BUILT_IN, *plugged_in)}
