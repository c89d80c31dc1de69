"""Each folder here is what one release stored. Today's gpudeck must open it, and find everything.

`python -m tests.releases.make` stores the present release. One that is made afresh is always tested too.
"""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from django.apps import apps

from dashboard.ops.keys import ENCRYPTED_FIELDS
from tests.releases.answers import all_models
from tests.releases.make import KEY, RELEASES, unpack
from tests.support.tools import ROOT

STORED = sorted(folder.name for folder in RELEASES.glob("[0-9]*"))


@pytest.mark.parametrize("stored_as", ["database", pytest.param("backup", marks=pytest.mark.both_databases)])
@pytest.mark.parametrize("release", [*STORED, "fresh"])
def test_everything_is_found(release, stored_as, empty_deck, request):
    deck = empty_deck
    folder = request.getfixturevalue("fresh_release") if release == "fresh" else RELEASES / release
    if stored_as == "database":
        deck.env["DATABASE_URL"] = ""
        unpack(folder, deck.folder / "home" / "gpudeck.sqlite3")
        (deck.folder / "home" / "encryption.key").write_text(KEY)
    else:
        deck.run("restore", folder / "gpudeck.backup")
    asked = subprocess.run(
        [sys.executable, "-m", "tests.releases.answers"], env=deck.env, cwd=ROOT, capture_output=True
    )
    assert asked.returncode == 0, asked.stderr.decode()
    found, expected = json.loads(asked.stdout), json.loads((folder / "answers.json").read_text())
    rows = found["rows"] | {"ops_heartbeat": 1}  # a restore drops those
    if (release, stored_as) == ("fresh", "backup"):
        rows["django_session"] = expected["rows"]["django_session"]  # a backup leaves those out
    if release == "0.1.0":  # its entries have become runs, and what led up to them has gone
        rows |= {"usage_entry": rows["usage_usagerun"], "usage_checkpoint": 1, "usage_resize": 1}
    assert [table for table, count in expected.pop("rows").items() if rows.get(table, 0) < count] == []
    assert all(expected.values()) and set(found["pages"].values()) == {200}
    assert {name: _as_far_as(expected[name], found[name]) for name in expected} == expected


def _as_far_as(expected, found):
    """A later release may ask more questions than an earlier one answered."""
    if isinstance(expected, dict):
        return {key: _as_far_as(expected[key], value) for key, value in found.items() if key in expected}
    if isinstance(expected, list) and len(expected) == len(found):
        return list(map(_as_far_as, expected, found))
    return found


@pytest.fixture
def fresh_rows(fresh_release, tmp_path):
    with closing(sqlite3.connect(unpack(fresh_release, tmp_path / "stored"))) as database:
        database.row_factory = sqlite3.Row
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: [dict(row) for row in database.execute(f'SELECT * FROM "{name}"')] for name in names}


def test_the_sample_has_a_row_in_each_of_todays_tables(fresh_rows):
    assert [model._meta.db_table for model in all_models() if not fresh_rows.get(model._meta.db_table)] == []


def test_backups_and_rotation_know_every_encrypted_column(fresh_rows):
    cells = ((table, *cell) for table, rows in fresh_rows.items() for row in rows for cell in row.items())
    holding = {(table, column) for table, column, value in cells if "gAAAAA" in str(value)}  # as Fernet tokens start
    assert holding == {(apps.get_model(label)._meta.db_table, field) for label, field in ENCRYPTED_FIELDS.items()}
