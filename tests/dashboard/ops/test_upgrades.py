import sqlite3
import subprocess
import sys
from contextlib import closing

from tests.support.deck import Deck


def parts_of(definition):
    """A table's columns and constraints, whose order differs where a migration has added one."""
    parts, depth = [""], 0
    for character in definition.partition("(")[2].removesuffix(")"):
        depth += (character == "(") - (character == ")")
        parts += [""] if character == "," and not depth else []
        parts[-1] += character
    return sorted(part.strip(", ") for part in parts)


def contents(path):
    with closing(sqlite3.connect(path)) as stored:
        found = {}
        for kind, name, definition in stored.execute("SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL"):
            found[name] = parts_of(definition) if kind == "table" else definition
            if kind == "table" and name not in ("django_migrations", "sqlite_sequence"):
                rows = stored.execute(f'SELECT * FROM "{name}"')
                columns = [column for column, *_ in rows.description]
                found[name, "rows"] = [dict(zip(columns, row, strict=True)) for row in rows]
        return found | {"applied": sorted(stored.execute("SELECT app, name FROM django_migrations"))}


def test_a_new_embedded_database_is_as_its_migrations_would_make_it(tmp_path):
    """If this fails, a migration makes something that the models do not describe."""
    found = []
    for way in ("at-once", "migrated"):
        (tmp_path / way).mkdir()
        with closing(Deck(tmp_path / way)) as deck:
            deck.env["DATABASE_URL"] = ""
            if way == "migrated":
                command = [sys.executable, "-m", "django", "migrate", "--settings", "dashboard.settings"]
                subprocess.run(command, env=deck.env, check=True, capture_output=True)
            deck.run("display", "list")
            found.append(contents(deck.folder / "home/gpudeck.sqlite3"))
    assert found[0] == found[1]
