"""Each GPU's readings, from the per-GPU maps of a node's samples."""

import re
from typing import Any

from fleet.providers.json_api import ABSENT
from fleet.providers.lightning import units, wire
from fleet.providers.lightning.api import Lightning
from fleet.providers.lightning.clusters import list_machines, read_samples
from fleet.providers.reports import GpuReading, Metrics, NodeReading, TargetFailure, believable

_UUID = re.compile(r"(GPU-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def read_node_metrics(api: Lightning, facts: dict[str, Any]) -> Metrics:
    machines = [machine for machine in list_machines(api, dict(facts)).items if machine.node.gpu_capacity != "0"]
    read_samples(api, machines)
    errors = [machine.error for machine in machines if machine.error]
    if errors and len(errors) == len(machines):
        raise next((error for error in errors if error.cause not in ABSENT), errors[0])
    use = (value for each in machines for _, sample in each.samples for value in (sample.per_gpu_util or {}).values())
    if any(value and 1 < value <= 100 for value in use):
        facts["use_in_percent"] = True
    metrics = Metrics(readings=[], own_nodes=False)
    for machine in machines:
        model = units.machine_gpus(machine.node.instance_type)[1]
        with_gpus = [(at, sample) for at, sample in machine.samples if gpu_keys(sample)]
        if with_gpus:
            at, sample = with_gpus[-1]
            cards = tuple(_card(sample, key, model, facts.get("use_in_percent", False)) for key in gpu_keys(sample))
            metrics.readings.append(NodeReading(node=machine.name, source=machine.name, at=at, gpus=cards))
        elif machine.error or machine.node.gpu_capacity:
            message = str(machine.error or "Lightning AI has no recent readings of its GPUs.")
            metrics.failures.append(TargetFailure(machine.name, message))
    return metrics


def gpu_keys(sample: wire.NodeSample) -> list[str]:
    maps = (
        sample.per_gpu_util,
        sample.per_gpu_mem_used,
        sample.per_gpu_mem_free,
        sample.per_gpu_temperature_c,
        sample.per_gpu_power_usage_watts,
    )
    return sorted({key for each in maps for key in each or ()}, key=lambda key: (len(key), key))[: units.MAX_GPUS]


def _card(sample: wire.NodeSample, key: str, model: str, in_percent: bool) -> GpuReading:
    def value(per_gpu: dict[str, float | None] | None) -> float | None:
        return (per_gpu or {}).get(key)

    used, free = value(sample.per_gpu_mem_used), value(sample.per_gpu_mem_free)
    used, total = units.card_memory(used, None if used is None or free is None else used + free)
    return GpuReading(
        index=units.whole(key, units.MAX_GPUS - 1),
        uuid=key if _UUID.fullmatch(key) else None,
        model=model or None,
        util_pct=units.percent(value(sample.per_gpu_util), in_percent),
        mem_used_mib=used,
        mem_total_mib=total,
        temp_c=believable("temp_c", value(sample.per_gpu_temperature_c)),
        power_w=believable("power_w", value(sample.per_gpu_power_usage_watts)),
    )
