"""The settings by which gpudeck reaches the simulated providers."""

import json
from typing import Any

from dashboard.demo.simulation.hardware import L4, Platform, build_nodes
from dashboard.demo.simulation.work import PROFILES

Settings = dict[str, dict[str, Any]]  # by provider's name, each with its `kind`


def exporters_of(site: str) -> str:
    return f"{site}-metrics"


def provider_settings(gpus: int, port: int, token: str) -> Settings:
    """A small fleet is polled often, so that it looks alive."""
    address, interval = f"http://127.0.0.1:{port}", 5 if gpus <= 1000 else 15 if gpus <= 4000 else 30
    common = {"token": token, "interval": interval, "same_usernames": True}
    profiles = ", ".join(f"{name}={count}:{L4.product.replace(' ', '-')}" for count, name in PROFILES.items())
    settings: Settings = {
        Platform.SLURM.value: {"kind": "slurm", "url": f"{address}/slurm", "user": "gpudeck", "history_days": 1},
        Platform.KUBERNETES.value: {"kind": "kubernetes", "url": f"{address}/kubernetes"},
        Platform.HUB.value: {"kind": "jupyterhub", "url": f"{address}/hub", "profiles": profiles},
    }
    for platform in Platform:
        settings[platform] |= {**common, "site": platform.site}
    for pool, nodes in build_nodes(gpus).items():
        site = pool.platform.site
        exporters = {"kind": "exporter", "site": site, "interval": max(15, 2 * interval), "targets": []}
        first, last = (node.name.rpartition("-")[2] for node in (nodes[0], nodes[-1]))
        settings.setdefault(exporters_of(site), exporters)["targets"] += [
            f"{address}/exporters/{pool.name}-[{first}-{last}]/{exporter}/metrics" for exporter in ("dcgm", "node")
        ]
    return settings


def as_toml(settings: Settings) -> str:
    return "\n".join(
        f"[providers.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
        for name, values in settings.items()
    )
