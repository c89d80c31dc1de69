"""`python -m tests.releases.make [FOLDER]` stores a database and a backup of this release, with their answers.

Run it last before a release. It replaces tests/releases/VERSION/, which must never change once VERSION is released.
"""

import gzip
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

from dashboard.cli.startup import start_django

RELEASES = Path(__file__).resolve().parent
KEY = "only-for-stored-test-databases"


def unpack(folder, target):
    target.write_bytes(gzip.decompress((folder / "gpudeck.sqlite3.gz").read_bytes()))
    return target


def make(home, folder):
    for name in [name for name in os.environ if name.startswith(("GPUDECK_", "DATABASE_URL", "REDIS_URL", "DJANGO_"))]:
        del os.environ[name]
    os.environ["GPUDECK_HOME"] = str(home)
    (home / "encryption.key").write_text(KEY)
    start_django()
    from django.db import connection

    from dashboard.ops.backup.save import save
    from dashboard.ops.upgrades import release
    from tests.releases import answers, sample

    sample.build()
    connection.cursor().execute("VACUUM INTO %s", [str(home / "stored")])
    database = (home / "stored").read_bytes()
    for local in (RELEASES.parents[1], home, sys.prefix, socket.gethostname()):
        assert len(str(local)) < 6 or str(local).encode() not in database, f"the database holds {local}"
    folder = folder or RELEASES / release()
    folder.mkdir(exist_ok=True)
    save(folder / "gpudeck.backup", with_key=True)
    (folder / "gpudeck.backup").chmod(0o644)
    (folder / "gpudeck.sqlite3.gz").write_bytes(gzip.compress(database, mtime=0))
    (folder / "answers.json").write_text(json.dumps(answers.answers(), indent=1) + "\n")
    print(f"Wrote {folder}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gpudeck-release-") as scratch:
        make(Path(scratch), Path(sys.argv[1]) if sys.argv[1:] else None)
