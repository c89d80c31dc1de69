"""`python -m tests.releases.usage_upgrade database|backup` upgrades usage/ in GPUDECK_HOME.

It prints the reports as JSON. The upgrade of a database is killed twice on the way, and polls then go on.
"""

import json
import os
import signal
import sys
from importlib import import_module
from unittest import mock

from dashboard.cli import startup
from tests.releases import usage_story as story
from tests.releases.make import RELEASES, unpack

STORED = RELEASES / "usage"
MORE = ("suspended_gpu_hours", "uncertain_gpu_hours", "misdated")


def lay_out_database():
    """A server gets the backup's tables and rows, without the migrations that a restore goes on to."""
    from django.conf import settings

    from dashboard.ops.backup import archive, restore
    from fleet.db import dialect

    if not dialect().is_server:
        unpack(STORED, settings.HOME / "gpudeck.sqlite3")
        return
    with (STORED / "gpudeck.backup").open("rb") as file, startup.migration_lock(), restore._one_transaction():
        header, _ = archive.read(file)
        tables = restore._tables_of(header)
        restore._rebuild(header)
        restore._fill(file, tables, header.keys)
        restore._continue_ids(tables, restore._last_ids(header, tables))


def start_and_die(owner, name):
    """Returns the runs that are stored, and those in no total, after a start killed as its second such call ends."""
    from django.db import connection

    connection.close()
    if not (child := os.fork()):  # which saves loading Django again
        calls, original = [], getattr(owner, name)

        def dying(*arguments):
            calls.append(original(*arguments))
            if len(calls) == 2:
                os.kill(os.getpid(), signal.SIGKILL)

        with mock.patch.object(owner, name, dying), mock.patch("fleet.batches.LARGEST", 5):
            startup.start_django()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*), count(*) FILTER (WHERE zone = '') FROM usage_usagerun")
        return cursor.fetchone()


def main(stored_as):
    startup.start_django(migrate=False)
    from dashboard.cli.ops import restore
    from fleet.models import Provider
    from jobs.usage import ledger, reports

    found = {}
    if stored_as == "backup":
        with mock.patch("typer.echo"):
            restore(STORED / "gpudeck.backup")
        assert ledger.catch_up(-1)  # nothing is left for reports to wait for
    else:
        lay_out_database()
        migration = import_module("jobs.usage.migrations.0006_fill_ledger")
        migration.BATCH = 20
        found["killed"] = [start_and_die(migration.Batch, "save"), start_and_die(ledger, "_check")]
        startup.start_django()
    with story.site() as site, mock.patch("jobs.usage.reports.CATCH_UP_SECONDS", 60):
        for provider in Provider.objects.filter(kind__in=("slurm", "kubernetes")):  # the stand-ins have new ports
            provider.settings["url"] = site.servers[provider.name.removesuffix("-2")].url
            provider.cluster_identity = {}
            provider.save()
        site.go_to(story.UPGRADE)
        found["upgraded"] = story.figures(reports, reports.Selection, *MORE)
        if stored_as == "database":
            site.poll(story.UPGRADE + 1 / 3600)
            found["read again"] = story.figures(reports, reports.Selection, *MORE)
            site.poll(52, 56)
            found["ended"] = story.figures(reports, reports.Selection, *MORE)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
