"""Release 0.1.0 stored the command line of a failed mswarm job."""

import json
import sqlite3
from contextlib import closing

from fleet.providers.utils.text import clean
from tests.releases.make import KEY, RELEASES, unpack
from tests.standins.mswarm import COMMANDS


def test_the_arguments_go_and_the_exit_code_and_stderr_stay(empty_deck):
    deck, home = empty_deck, empty_deck.folder / "home"
    deck.env |= {"DATABASE_URL": ""}
    (home / "encryption.key").write_text(KEY)
    whole, cut = (
        clean(f"command failed (3): {COMMANDS[name]} out of\nmemory", 1000) for name in ("cuda.run", "render.blender")
    )
    with closing(sqlite3.connect(unpack(RELEASES / "0.1.0", home / "gpudeck.sqlite3"), isolation_level=None)) as stored:
        [(job, provider)] = stored.execute("SELECT id, provider_id FROM jobs_job LIMIT 1")
        events = json.dumps([{"message": text, "warning": True} for text in ("Started", cut)])
        stored.execute("UPDATE fleet_provider SET kind = 'mswarm' WHERE id = ?", [provider])
        stored.execute(
            "UPDATE jobs_job SET state = 'failed', exit_code = 1, reason = ?, messages = ? WHERE id = ?",
            [whole, events, job],
        )
        stored.execute("UPDATE jobs_attempt SET reason = ? WHERE job_id = ?", [cut, job])
        stored.execute("UPDATE alerts_alert SET provider_id = ?, detail = ?", [provider, f"{whole}."])
        stored.execute("UPDATE alerts_delivery SET body = ?", [f"{cut}.\nA later line"])
        deck.run("display", "list")

        def values(query, *parameters):
            return set(stored.execute(query, parameters))

        [(reason, code, events)] = values("SELECT reason, exit_code, messages FROM jobs_job WHERE id = ?", job)
        assert (reason, code) == ("Exit code 3: out of memory", 3)
        assert [event["message"] for event in json.loads(events)] == ["Started", "Exit code 3"]
        assert values("SELECT reason FROM jobs_attempt WHERE job_id = ?", job) == {("Exit code 3",)}
        assert values("SELECT detail FROM alerts_alert") == {("Exit code 3: out of memory.",)}
        assert values("SELECT body FROM alerts_delivery") == {("Exit code 3\nA later line",)}
