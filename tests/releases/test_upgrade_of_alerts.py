"""In release 0.1.0 reclaim's models belonged to the alerts app, and an alert's time was a part of its text."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.releases.answers import TOKEN
from tests.releases.make import KEY, RELEASES, unpack
from tests.support.tools import ROOT

OLD = RELEASES / "0.1.0"
MOVED = {"policy": "policy", "indexorder": "indexorder", "reprieve": "exemption", "case": "case"}
IDLE = "Idle since 25 Oct 2026, 02:30 CEST. Owner: alice, on hpc."
# It prints values as SQLite stores them, whichever database it reads.
READ = f"""
import json
from tests.releases.answers import start_django
start_django()
from django.apps import apps
from django.contrib.auth import get_user_model
from django.contrib.auth.models import Permission
from django.test import Client

rows = {{
    model._meta.model_name: [
        {{name: json.dumps(value) if isinstance(value, list) else value for name, value in row.items()}}
        for row in model.objects.order_by("pk").values()
    ]
    for model in apps.get_app_config("reclaim").get_models()
}}
client = Client(headers={{"Authorization": "Bearer {TOKEN}", "Host": "localhost"}})
client.force_login(get_user_model().objects.get(username="ada"))
found = {{
    "rows": rows,
    "permissions": list(Permission.objects.values_list("pk", "content_type", "content_type__app_label", "codename")),
    "messages": list(apps.get_model("alerts.Delivery").objects.values_list("body", "state")),
    "details": [alert["detail"] for alert in client.get("/api/v1/alerts?state=all").json()["items"]],
    "pages": {{page: client.get(page).text for page in ("/alerts/?state=all", "/alerts/reclaim/")}},
}}
print(json.dumps(found, default=lambda moment: str(moment.replace(tzinfo=None))))
"""


def read(deck):
    return json.loads(subprocess.check_output([sys.executable, "-c", READ], env=deck.env, cwd=ROOT))


def check_reclaim(found, tmp_path):
    with closing(sqlite3.connect(unpack(OLD, tmp_path / "as stored"))) as stored:
        stored.row_factory = sqlite3.Row
        rows = {new: [dict(row) for row in stored.execute(f"SELECT * FROM alerts_{old}")] for old, new in MOVED.items()}
        permissions = [
            [row["id"], row["content_type_id"], "reclaim", row["codename"].replace(old, new)]
            for old, new in MOVED.items()
            for row in stored.execute("SELECT * FROM auth_permission WHERE codename GLOB ?", [f"*_{old}"])
        ]
    assert all(rows.values()) and found["rows"] == rows
    theirs = [row for row in found["permissions"] if row[3].partition("_")[2] in {*MOVED, *MOVED.values()}]
    assert (len(permissions), sorted(theirs)) == (16, sorted(permissions))
    assert all(
        f'id="{name}-{rows[name][0]["id"]}"' in found["pages"]["/alerts/reclaim/"] for name in ("policy", "case")
    )


def test_a_database_keeps_its_reclaim_rows_and_its_alerts_read_the_same(empty_deck, tmp_path):
    deck, home = empty_deck, empty_deck.folder / "home"
    deck.env |= {"DATABASE_URL": "", "GPUDECK_TIME_ZONE": "Europe/Berlin"}
    (home / "encryption.key").write_text(KEY)
    with closing(sqlite3.connect(unpack(OLD, home / "gpudeck.sqlite3"), isolation_level=None)) as stored:
        stored.execute("UPDATE alerts_alert SET kind = 'idle', detail = ?", [IDLE])
        stored.execute("UPDATE alerts_delivery SET body = ?, state = 'waiting', due_at = created_at", [IDLE])
    found = read(deck)
    check_reclaim(found, tmp_path)
    assert (found["details"], found["messages"]) == ([IDLE], [[IDLE, "waiting"]])
    assert '<p>Idle since <time datetime="2026-10-25T02:30:00+02:00"' in found["pages"]["/alerts/?state=all"]


@pytest.mark.both_databases
def test_a_backup_keeps_its_reclaim_rows(empty_deck, tmp_path):
    empty_deck.run("restore", OLD / "gpudeck.backup")
    check_reclaim(read(empty_deck), tmp_path)
