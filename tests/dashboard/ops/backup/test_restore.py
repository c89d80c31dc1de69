import gzip

import pytest
from django.db import IntegrityError, connection
from django.utils import timezone
from django.utils.module_loading import import_string

from dashboard.accounts.models import User
from dashboard.alerts.models import Delivery
from dashboard.beat import PERIODIC_TASKS
from dashboard.ops import keys
from dashboard.ops.backup.restore import restore
from dashboard.ops.backup.save import save
from dashboard.ops.files import OpsError
from dashboard.reclaim.models import Case
from fleet.actions import engine
from fleet.models import Action, ChangeCounter
from jobs.models import Job
from tests.dashboard.ops.backup.archives import rewrite

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_file_that_cannot_be_trusted_is_refused_before_any_query(backup, django_assert_num_queries):
    whole = backup.read_bytes()
    inner = gzip.decompress(whole)
    spoiled = [
        (b"", "not a file that"),
        (gzip.compress(b"something else"), "not a file that"),
        (b"SQLite format 3\0", "SQLite database"),
        (whole[:-1], "damaged"),
        (whole[: len(whole) // 2], "damaged"),
        (whole[:-6] + bytes([whole[-6] ^ 1]) + whole[-5:], "damaged"),  # the checksum alone
        (whole + whole, "damaged"),
        (gzip.compress(inner[: inner.rindex(b"\xa3end") - 10]), "damaged"),  # whole frames, but not the last
        (gzip.compress(inner.replace(b"format 1\n", b"format 2\n")), "newer release"),
    ]
    headers = [
        ({"release": lambda header: "999.0"}, "newer release"),
        ({"migrations": lambda header: [*header.migrations, ("jobs", "9999_later")]}, "newer release"),
        ({"columns": lambda header: {**header.columns, "other": ["id"]}}, "table other"),
    ]
    for changes, why in headers:
        backup.write_bytes(whole)
        rewrite(backup, **changes)
        spoiled.append((backup.read_bytes(), why))
    for data, why in spoiled:
        backup.write_bytes(data)
        with django_assert_num_queries(0), pytest.raises(OpsError, match=why):
            restore(backup, force=True)


@pytest.mark.both_databases
def test_data_is_replaced_only_when_forced_and_only_by_all_of_a_backup(backup, person):
    person("admin", "since")
    with pytest.raises(OpsError, match="--force"):
        restore(backup)
    rewrite(backup, lambda batches: [batch for batch in batches if batch.table != "jobs_job"])  # attempts dangle
    with pytest.raises(IntegrityError):
        restore(backup, force=True)
    assert (User.objects.get().username, Job.objects.count()) == ("since", 1)


@pytest.mark.both_databases
def test_pending_actions_are_never_sent_and_ids_never_reused(
    home, provider, slurm, poll, api, person, enqueued, tmp_path
):
    waiting, sent = (api.ask(1, *verb).json()["id"] for verb in (["stop"], ["extend", {"minutes": 5}]))
    Action.objects.filter(pk=sent).update(state="sent", lease="of-a-worker")
    gone = person("viewer").pk
    User.objects.filter(pk=gone).delete()
    save(tmp_path / "backup")
    slurm.jobs.append(slurm.jobs[0] | {"job_id": 2})
    poll("jobs")
    remembered = Job.objects.get(native_id="2").pk  # by a script or an open dialog, which may yet ask to stop it
    ChangeCounter.bump("jobs")
    versions = dict(ChangeCounter.objects.values_list())
    connection.cursor().execute("CREATE TABLE another_program (id integer)")
    enqueued.clear()

    done = restore(tmp_path / "backup", force=True)

    connection.cursor().execute("DROP TABLE another_program")  # so it was left alone
    assert done.closed_actions == 2 and done.copy.is_file()
    engine.sweep_actions()
    for action in (waiting, sent):  # a message from before the restore
        engine.advance(action)
    assert [item["state"] for item in api.items("actions")] == ["unknown", "unknown"]
    assert (enqueued, [route for route, _ in slurm.requests if not route.startswith("GET")]) == ([], [])
    assert person("viewer").pk > gone
    assert all(value > versions[topic] for topic, value in ChangeCounter.objects.values_list())
    slurm.jobs[1] |= {"job_id": 3}
    poll("jobs")
    assert Job.objects.get(native_id="3").pk > remembered


@pytest.mark.usefixtures("no_rebuild")
def test_a_countdown_to_a_stop_does_not_go_on_after_a_restore(home, provider, tmp_path):
    job, now = Job.objects.get(), timezone.now()
    Case.objects.create(trial=False, job=job, attempt=job.attempts.get(), gpus=2, idle_since=now, stop_at=now)
    save(tmp_path / "backup")
    restore(tmp_path / "backup", force=True)
    assert Case.objects.get().closed_at


@pytest.mark.usefixtures("no_rebuild")
def test_a_message_that_was_waiting_is_not_sent_after_a_restore(home, provider, tmp_path):
    Delivery.objects.create(topic="idle", subject="Old news", due_at=timezone.now())
    save(tmp_path / "backup")
    restore(tmp_path / "backup", force=True)
    assert Delivery.objects.values_list("state", "due_at").get() == ("dropped", None)


@pytest.mark.usefixtures("no_rebuild")
@pytest.mark.both_databases
def test_what_the_workers_write_in_a_new_home_is_not_data(home, tmp_path):
    save(tmp_path / "backup")
    for task in ("dashboard.ops.heartbeats.send", *PERIODIC_TASKS):
        import_string(task)()
    assert restore(tmp_path / "backup").copy is None


@pytest.mark.scaled
@pytest.mark.parametrize("later_release", [False, True])
def test_postgresql_is_copied_before_it_is_replaced(backup, person, request, later_release):
    person("admin", "since")
    if later_release:
        connection.cursor().execute("INSERT INTO django_migrations (app, name, applied) VALUES ('jobs', '99', now())")
    else:
        request.getfixturevalue("no_rebuild")
    copy = restore(backup, force=True).copy
    request.getfixturevalue("no_rebuild")
    assert not User.objects.exists() and copy.stat().st_mode & 0o777 == 0o600
    rewrite(copy, migrations=lambda header: [name for name in header.migrations if name != ("jobs", "99")])
    restore(copy, force=True)
    assert (User.objects.get(is_active=True).username, Job.objects.count(), keys.unreadable()) == ("since", 1, [])


@pytest.mark.both_databases
def test_nothing_is_replaced_unless_it_can_be_copied(backup, home, person):
    person("admin", "since")
    (home / "copies").touch()
    with pytest.raises(OpsError, match="cannot copy the database"):
        restore(backup, force=True)
    assert User.objects.get().username == "since"
