import json
import logging
import sys

import pytest

from dashboard.runtime.logging import LineFormatter


def event(message):
    try:
        raise ValueError(message)
    except ValueError:
        return logging.LogRecord("fleet", logging.ERROR, "", 0, "Polling %s", (message,), sys.exc_info())


def test_an_event_is_one_line_whatever_it_quotes():
    record = event("a\r\n2026 INFO forged\x1b[2J\u2028größe")
    text, line = LineFormatter().format(record), LineFormatter(as_json=True).format(record)
    assert text.isprintable() and r"ERROR fleet: Polling a\r\n2026" in text and "größe\\nTraceback" in text
    assert line.isprintable() and json.loads(line)["message"] == record.getMessage()
    assert json.loads(line)["traceback"].startswith("Traceback") and json.loads(line)["time"].endswith("+00:00")


@pytest.mark.parametrize(
    ("message", "logged"),
    [
        ("token gpd_planted-1", "token [hidden]"),
        ("/wall/gpw_planted/", "/wall/[hidden]/"),
        ("/accounts/setup/planted/", "/accounts/setup/[hidden]/"),
        ("redis://:planted@host/0 postgres://u:pl@nted@host", "redis://:[hidden]@host/0 postgres://u:[hidden]@host"),
        ("Bearer planted-planted", "Bearer [hidden]"),
        ("JWT eyJplanted.planted.planted", "JWT [hidden]"),
        ("/x?access_token=planted&page=2&code=planted", "/x?access_token=[hidden]&page=2&code=[hidden]"),
        ("key planted-key, password planted/word", "key [hidden], password [hidden]"),
        ("http://host:80/a@b answers again", "http://host:80/a@b answers again"),
    ],
)
def test_secrets_are_hidden_in_messages_and_tracebacks(message, logged, monkeypatch):
    monkeypatch.setenv("GPUDECK_SECRET_KEY", "planted-key")
    monkeypatch.setenv("DATABASE_URL", "postgres://u:planted%2Fword@host/db")
    for as_json in (False, True):
        line = LineFormatter(as_json).format(event(message))
        assert line.count(logged) == 2 and "planted" not in line
