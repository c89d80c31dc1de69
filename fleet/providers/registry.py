"""The provider kinds: those built in, and those that other packages offer by entry point."""

from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from fleet.providers.base import Adapter

BUILT_IN = {
    "slurm": "SlurmAdapter",
    "kubernetes": "KubernetesAdapter",
    "jupyterhub": "JupyterHubAdapter",
    "exporter": "ExporterAdapter",
    "prometheus": "PrometheusAdapter",
    "nvidia_smi": "NvidiaSmiAdapter",
    "nosana": "NosanaAdapter",
    "dhbw": "DhbwAdapter",
    "hydra": "HydraAdapter",
    "mswarm": "MswarmAdapter",
    "lightning": "LightningAdapter",
}


@cache
def kinds() -> dict[str, type[Adapter]]:
    built_in = [
        getattr(import_module(f"fleet.providers.{package}.adapter"), name)
        for package, name in BUILT_IN.items()
        if (Path(__file__).parent / package / "adapter.py").exists()
    ]
    plugged_in = [point.load() for point in entry_points(group="gpudeck.providers")]
    return {adapter.kind: adapter for adapter in (*built_in, *plugged_in)}
