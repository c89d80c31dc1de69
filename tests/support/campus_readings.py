"""Made-up readings for the made-up cluster: exporter pages for now, and a past to go with them."""

import math
import random
import re
import time
from datetime import UTC, datetime

MODELS = {"h100": ("NVIDIA H100 80GB HBM3", 81_559, 700), "a100": ("NVIDIA A100-SXM4-80GB", 81_920, 400)}
MODELS["l40s"] = ("NVIDIA L40S", 46_068, 350)
FAULTS = {("h100-07", 5): 79, ("a100-04", 1): 48}


def cards(slurm, node, at):
    """For each card: index, model, use, memory used and total, temperature, power, XID."""
    _, model, size = node["gres"].split(":")
    name, total, watts = MODELS[model]
    holders = {}
    for job in (job for job in slurm.jobs if job.get("nodes") == node["name"]):
        first, last = map(int, re.findall(r"\d+", job["gres_detail"][0].partition("IDX")[2]))
        holders |= {index: (job, index - first) for index in range(first, last + 1)}
    for index in range(int(size)):
        job, rank = holders.get(index, (None, 0))
        earlier = job is None or at < job["start_time"]["number"]
        habit = random.Random(f"{node['name']} {at // 14_400}" if earlier else job["job_id"])
        level, memory, quirk = habit.uniform(55, 97), habit.uniform(0.1, 0.95), habit.random()
        if earlier:
            level *= quirk < 0.75 and time.time() - at > 4000
        elif quirk < 0.04 or (quirk < 0.14 and rank):
            level = 0
        use = level and min(100, level + 4 * math.sin(at / 500 + index) + random.Random(at + index).uniform(-3, 3))
        xid = FAULTS.get((node["name"], index), 0)
        yield (
            index,
            name,
            round(use),
            round(total * memory * bool(use)),
            total,
            round(32 + use / 2.4),
            round(watts * (0.12 + use / 125)),
            xid,
        )


def page(slurm, name):
    node = next(node for node in slurm.nodes if node["name"] == name)
    lines = []
    for index, model, use, used, total, temp, power, xid in cards(slurm, node, int(time.time())):
        labels = f'gpu="{index}",UUID="GPU-{name}-{index}",modelName="{model}",Hostname="{name}"'
        values = {"GPU_UTIL": use, "FB_USED": used, "FB_FREE": total - used, "GPU_TEMP": temp, "POWER_USAGE": power}
        lines += [f"DCGM_FI_DEV_{key}{{{labels}}} {value}\n" for key, value in (values | {"XID_ERRORS": xid}).items()]
    return "".join(lines).encode()


def store_past(slurm, provider):
    """A day of history, and the last hour as polls. Django must be set up."""
    from fleet.providers.readings import MetricsHistory, NodeReading
    from tests.support.readings import card, store_readings, store_report

    def at(epoch):
        found = {}
        for node in (node for node in slurm.nodes if "DOWN" not in node["state"]):
            fields = ("model", "util", "mem_used_mib", "mem_total_mib", "temp_c", "power_w", "xid")
            found[node["name"]] = [
                card(index, uuid=f"GPU-{node['name']}-{index}", **dict(zip(fields, values, strict=True)))
                for index, *values in cards(slurm, node, epoch)
            ]
        return found, datetime.fromtimestamp(epoch, UTC)

    now = int(time.time())
    past = [at(epoch) for epoch in range(now - 86_400, now - 3600, 170)]
    readings = [NodeReading(node=n, source=n, at=then, gpus=tuple(each[n])) for each, then in past for n in each]
    store_report(provider, MetricsHistory(readings=readings), past[-1][1])
    for epoch in range(now - 3600, now + 1, 60):
        store_readings(provider, *at(epoch))
