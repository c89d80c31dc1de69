"""The real commands. With GPUDECK_TEST_DATABASE_URL, these move data from SQLite to PostgreSQL and back."""

import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.releases.make import KEY, unpack
from tests.support.fake_slurm import TOKEN
from tests.support.ports import free_port
from tests.support.tools import ROOT


def python(deck, *arguments):
    done = subprocess.run([sys.executable, *arguments], env=deck.env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_table_survives_a_move_and_the_move_back(new_deck, fresh_release, tmp_path):
    first, third = (new_deck(name, embedded=True, empty=True) for name in ("first", "third"))
    second = new_deck("second", empty=True)
    unpack(fresh_release, first.folder / "home/gpudeck.sqlite3")
    (first.folder / "home/encryption.key").write_text(KEY)
    before = json.loads(python(first, "-m", "tests.integration.ops.dump"))
    assert all(before.values())
    for source, target in ((first, second), (second, third)):
        assert "keep it secret" in source.run("backup", "--with-key", tmp_path / "moved").stdout
        target.run("restore", tmp_path / "moved")
        after = json.loads(python(target, "-m", "tests.integration.ops.dump"))
        *earlier, restored = after["fleet_auditentry"]
        assert (restored["verb"], restored["target_label"], restored["source"]) == ("restore", "moved", "cli")
        for table, rows in (before | {"ops_heartbeat": [], "django_session": []}).items():
            assert (after | {"fleet_auditentry": earlier})[table] == rows, table
        before = after
    assert (tmp_path / "moved").stat().st_mode & 0o777 == 0o600
    assert TOKEN.encode() not in gzip.decompress((tmp_path / "moved").read_bytes())
    assert (
        second.apply(more={"url": f"http://127.0.0.1:{free_port()}", "user": "u", "token": "t"}).stdout
        == "more: created\n"
    )


def test_an_older_database_is_backed_up_as_it_is_and_copied_before_its_upgrade(new_deck, slurm, tmp_path):
    old, new = new_deck("old", embedded=True), new_deck("new", empty=True)
    old.apply(hpc=slurm.settings())
    assert not (old.folder / "home/copies").exists()
    with closing(sqlite3.connect(old.folder / "home/gpudeck.sqlite3")) as database:
        database.executescript("DROP TABLE ops_heartbeat; DELETE FROM django_migrations WHERE app = 'ops'")
    assert "will need" in old.run("backup", "--without-key", tmp_path / "old.backup").stdout
    assert "Migrations to apply: 1" in old.run("doctor", check=False).stdout

    refused = new.run("restore", tmp_path / "old.backup", "--key-file", old.folder / "home/secret.key", check=False)
    assert refused.returncode == 1 and "--key-file" in refused.stderr and "Nothing was changed" in refused.stderr
    new.run("restore", tmp_path / "old.backup", "--key-file", old.folder / "home/encryption.key")
    report = new.run("doctor", check=False).stdout
    assert "fully migrated" in report and "ok       provider hpc" in report

    assert "upgrading the database" in old.run("poll").stderr
    [copy] = (old.folder / "home/copies").iterdir()
    with closing(sqlite3.connect(copy)) as database:
        assert database.execute("SELECT name FROM fleet_provider").fetchall() == [("hpc",)]
        assert database.execute("SELECT * FROM django_migrations WHERE app = 'ops'").fetchall() == []
    assert copy.stat().st_mode & 0o777 == 0o600


@pytest.mark.embedded
def test_a_database_from_a_later_release_is_left_alone(new_deck):
    deck = new_deck("later", embedded=True)
    with closing(sqlite3.connect(deck.folder / "home/gpudeck.sqlite3")) as database, database:
        database.execute("INSERT INTO django_migrations (app, name, applied) VALUES ('jobs', '9999_x', '2030-01-01')")
    refused = deck.run("poll", check=False)
    assert refused.returncode == 1 and "newer release of gpudeck" in refused.stderr


@pytest.mark.embedded
def test_an_empty_home_can_be_backed_up_and_a_broken_one_is_explained(new_deck):
    deck = new_deck("empty", embedded=True, empty=True)
    shutil.rmtree(deck.folder / "home")
    assert "providers: 0" in deck.run("backup", "empty.backup").stdout
    assert "No such file" in deck.run("backup", "no/such/folder", check=False).stderr
    (deck.folder / "home/gpudeck.sqlite3").write_bytes(b"noise" * 1000)
    examined = deck.run("doctor", check=False)
    assert examined.returncode == 1 and "restore a backup" in examined.stdout and not examined.stderr
