"""Readings put straight into the store, so that a test can choose their times."""

from django.db import transaction
from django.utils import timezone

from fleet.polling.engine import Poll, prepare_writer
from fleet.providers.reports import GpuReading, Metrics, NodeReading, TargetFailure


def card(index, util=90.0, **fields):
    usual = {"uuid": f"GPU-{index}", "model": "NVIDIA A100", "mem_used_mib": 61_440.0, "mem_total_mib": 81_920.0}
    return GpuReading(index=index, util_pct=util, **usual | {"temp_c": 60.0, "power_w": 300.0} | fields)


def store_report(provider, report, at):
    write = prepare_writer(Poll(provider, provider.feeds.get(name="metrics"), None, at), report)
    with transaction.atomic():
        write()
    provider.feeds.update(succeeded_at=timezone.now())


def store_readings(provider, cards_by_node, at, hosts=None, failing=()):
    readings = [
        NodeReading(node=node, source=node, at=at, gpus=tuple(cards), host=(hosts or {}).get(node))
        for node, cards in cards_by_node.items()
    ]
    failures = [TargetFailure(node, "connection refused") for node in failing]
    store_report(provider, Metrics(readings=readings, failures=failures), at)
