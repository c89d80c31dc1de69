import gzip
import threading

import pytest
from django.db import connection

from dashboard.ops import keys
from dashboard.ops.backup import archive
from dashboard.ops.backup.restore import restore
from dashboard.ops.backup.save import save
from dashboard.ops.backup.tables import Table
from dashboard.ops.files import OpsError
from fleet.models import Provider
from jobs.models import Job

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("no_rebuild")]


def test_an_empty_database_does_not_replace_a_backup_that_holds_data(home, provider, tmp_path):
    save(tmp_path / "backup")
    Provider.objects.all().delete()  # as when the command is run without the service's variables
    with pytest.raises(OpsError, match="GPUDECK_HOME"):
        save(tmp_path / "backup")
    for _ in range(2):
        save(tmp_path / "empty")
    assert restore(tmp_path / "backup", force=True).counts["fleet_provider"] == 1


@pytest.mark.both_databases
def test_a_backup_is_one_moment_and_holds_up_no_writer(home, provider, tmp_path, monkeypatch):
    def delete_jobs():
        Job.objects.all().delete()
        connection.close()

    def read(table, read=Table.read):
        if table.name == "jobs_job":  # their attempts have been read
            (writer := threading.Thread(target=delete_jobs)).start()
            writer.join(20)
            assert not writer.is_alive()
        return read(table)

    monkeypatch.setattr(Table, "read", read)
    counts = save(tmp_path / "backup").counts
    assert (counts["jobs_attempt"], counts["jobs_job"], Job.objects.count()) == (1, 1, 0)


def test_a_backup_replaces_only_a_backup_and_only_once_it_is_whole(backup, home, monkeypatch):
    for precious in (home / "encryption.key", home):
        with pytest.raises(OpsError, match="not a gpudeck backup"):
            save(precious)
    before = backup.read_bytes()
    monkeypatch.setattr(archive, "MAX_FRAME", 10)
    with pytest.raises(OpsError, match="too large"):
        save(backup)
    assert backup.read_bytes() == before and sorted(backup.parent.iterdir()) == [backup, home]


def test_a_key_from_the_environment_stays_out_and_its_loss_is_said(backup, settings, monkeypatch):
    monkeypatch.setenv("GPUDECK_ENCRYPTION_KEY", settings.ENCRYPTION_KEY)
    assert save(backup).header.keys == []
    settings.ENCRYPTION_KEY = "another"
    before = Provider.objects.get().secrets
    restore(backup, force=True)
    assert (keys.unreadable(), Provider.objects.get().secrets) == (["provider hpc"], before)
    monkeypatch.setenv("GPUDECK_OLD_ENCRYPTION_KEY", "first key")  # it turns up later
    assert keys.unreadable() == []


def test_a_backup_holds_no_key_and_no_session_and_still_works_here(home, provider, browse, tmp_path):
    client = browse("admin")
    save(tmp_path / "backup")
    held = gzip.decompress((tmp_path / "backup").read_bytes())
    assert b"first key" not in held and client.session.session_key.encode() not in held
    keys.rotate()
    restore(tmp_path / "backup", force=True)
    assert keys.unreadable() == [] and client.get("/").status_code == 200
