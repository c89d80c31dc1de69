"""The demo's mail. Django hands it to this backend, which keeps the newest in the demo's home and sends nothing."""

import contextlib
import time
import uuid
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import msgspec
from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.utils import timezone

MAILS_KEPT = 100
MAX_BODY = 20_000  # characters


class Mail(msgspec.Struct):
    id: str
    at: datetime
    to: list[str]
    subject: str
    body: str


def _folder() -> Path:
    return Path(settings.HOME, "outbox")


def _newest_first() -> list[Path]:
    return sorted(_folder().glob("*.json"), reverse=True)


class Backend(BaseEmailBackend):
    def send_messages(self, email_messages: Sequence[EmailMessage]) -> int:
        _folder().mkdir(mode=0o700, exist_ok=True)
        for message in email_messages:
            name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
            body = str(message.body)
            body = body if len(body) <= MAX_BODY else f"{body[:MAX_BODY]}\n\nThe outbox keeps only this much."
            draft = _folder() / name  # so that no reader finds half of it
            draft.write_bytes(msgspec.json.encode(Mail(name, timezone.now(), message.to, str(message.subject), body)))
            draft.rename(draft.with_suffix(".json"))
        for old in _newest_first()[MAILS_KEPT:]:
            old.unlink(missing_ok=True)
        return len(email_messages)


def mails() -> list[Mail]:
    """The newest first."""
    found = []
    for file in _newest_first():
        with contextlib.suppress(FileNotFoundError):  # it has just made room for a new one
            found.append(msgspec.json.decode(file.read_bytes(), type=Mail))
    return found
