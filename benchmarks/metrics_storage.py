"""Bytes on disk for each GPU reading, and the time to store one poll.

    .venv/bin/python -m benchmarks.metrics_storage [NODES] [GPUS_EACH] [MINUTES]

It works in a database of its own: SQLite, or one made on the server that GPUDECK_TEST_DATABASE_URL names.
Readings are noisy on purpose, since steady ones would compress better than real ones.
"""

import os
import random
import statistics
import sys
import time
from datetime import UTC, datetime

import django

INTERVAL = 30


def table_bytes(connection, table):
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(f"VACUUM {table}")  # as autovacuum would; it gives no space back
            cursor.execute("SELECT pg_total_relation_size(%s)", [table])
        else:
            ours = "SELECT name FROM sqlite_master WHERE tbl_name = %s"
            cursor.execute(f"SELECT sum(pgsize) FROM dbstat WHERE name IN ({ours})", [table])
        return cursor.fetchone()[0]


def run(connection, nodes, gpus, minutes):
    from fleet import config
    from fleet.metrics.frames import unpack
    from fleet.models import Chunk, Provider
    from fleet.providers.reports import HostReading
    from tests.support.readings import card, store_readings

    config.save_provider("gpus", config.adapter_for("exporter"), {"targets": [], "paused": True})
    provider, chance = Provider.objects.get(), random.Random(1)

    def noisy(index):
        memory, temp, power = chance.uniform(0, 81_000), chance.randint(30, 85), chance.uniform(60, 700)
        return card(index, chance.randint(0, 100), mem_used_mib=memory, temp_c=temp, power_w=power, xid=0)

    def host():
        memory = {"mem_total_mib": 1e6, "mem_available_mib": chance.uniform(0, 1e6)}
        disk = {"disk_total_mib": 1e6, "disk_available_mib": chance.uniform(4e5, 4.1e5)}
        return HostReading(cpu_pct=chance.uniform(0, 100), **memory, **disk)

    start, took = int(time.time()) // 3600 * 3600 - 86_400, []
    for epoch in range(start, start + 60 * minutes + 1, INTERVAL):
        cards = {f"n{number}": [noisy(index) for index in range(gpus)] for number in range(nodes)}
        hosts = {name: host() for name in cards}
        began = time.process_time()
        store_readings(provider, cards, datetime.fromtimestamp(epoch, UTC), hosts)
        took.append(time.process_time() - began)
        if epoch % 600 == 0:
            size = table_bytes(connection, "fleet_chunk")
    chunks = Chunk.objects.filter(series__machine__isnull=False)
    raw = gpus * sum(len(unpack(data)) for data in chunks.filter(step=0).values_list("data", flat=True).iterator())
    print(f"{connection.vendor}, {nodes:,} nodes of {gpus} GPUs, {minutes} minutes: {raw:,} readings")
    print(f"{size / raw:.1f} bytes for each reading, with its indexes and its share of the rollups")
    print(f"storing one poll: {statistics.median(took):.2f} CPU s at the median, {max(took):.2f} at most")


def main():
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from django.conf import settings
    from django.db import connection

    if connection.vendor == "postgresql":
        settings.DATABASES["default"]["TEST"]["NAME"] = "gpudeck_benchmark"
    given = [int(argument) for argument in sys.argv[1:]]
    original = connection.settings_dict["NAME"]
    connection.creation.create_test_db(verbosity=0, autoclobber=True, serialize=False)
    try:
        run(connection, *given, *(2000, 8, 60)[len(given) :])
    finally:
        connection.creation.destroy_test_db(original, verbosity=0)


if __name__ == "__main__":
    main()
