"""Log lines: one for each event, as text or JSON, with whatever looks like a secret redacted."""

import json
import logging
import os
import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

HIDDEN = "[hidden]"
WALL_LINK_PREFIX = "gpw_"
SHORTEST_SECRET = 8  # a shorter one could be any word. In an address it is hidden all the same

# What the first group matches is kept, and the rest is redacted.
_SECRET_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"()gp[dw]_[\w%-]+",  # API tokens and wall links
        r"(/accounts/(?:setup|invitation)/|/alerts/keep/)[^/\s]+",
        r"(://[^/\s:@]*:)[^/\s]+(?=@)",
        r"(\b(?:Bearer|Basic) )[\w.~+/=-]{12,}",
        r"(?<![\w-])()eyJ[\w-]+\.[\w-]+\.[\w-]*",  # JWTs
        r"(?i)([?&][\w-]{0,30}(?:token|secret|password|key|code|signature|sig)=)[^&\s'\"]+",
    )
]
_SECRET_NAME = re.compile(r"GPUDECK_\w*(KEY|SECRET|TOKEN|PASSWORD)|PGPASSWORD")
_PASSWORD_IN_URL = re.compile(r"://[^/:@]*:([^/]+)@")
_WALL_LINK = re.compile(rf"{WALL_LINK_PREFIX}[\w%-]+")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e]")


def _secrets_in_environment() -> list[str]:
    found = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.fullmatch(name)}
    for name, value in os.environ.items():
        if name.endswith("_URL") and (password := _PASSWORD_IN_URL.search(value)):
            found |= {password[1], unquote(password[1])}
    return sorted((value for value in found if len(value) >= SHORTEST_SECRET), key=len, reverse=True)


class LineFormatter(logging.Formatter):
    """No code should log a secret, but an exception's text can hold anything. So this redacts every line too."""

    def __init__(self, as_json: bool = False) -> None:
        super().__init__()
        self.as_json = as_json
        self.secrets = _secrets_in_environment()

    def format(self, record: logging.LogRecord) -> str:
        message = self.redact(record.getMessage().strip())
        trace = self.redact(self.formatException(record.exc_info) if record.exc_info else record.exc_text or "")
        if self.as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            event = {"time": time, "level": record.levelname, "logger": record.name, "pid": record.process}
            return json.dumps(event | {"message": message} | ({"traceback": trace} if trace else {}))
        line = f"{self.formatTime(record)} {record.levelname} {record.name}: {message}" + (trace and f"\n{trace}")
        return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        for pattern in _SECRET_PATTERNS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
        return text


def _redact_wall_links(record: logging.LogRecord) -> None:
    try:
        message = record.getMessage()
    except Exception:  # the handler reports a malformed call; logging never raises into its caller
        return
    if _WALL_LINK.search(message):
        record.msg, record.args = _WALL_LINK.sub(HIDDEN, message), ()
    if record.exc_info and _WALL_LINK.search(trace := logging.Formatter().formatException(record.exc_info)):
        record.exc_info, record.exc_text = None, _WALL_LINK.sub(HIDDEN, trace)


def redact_wall_links_in_logs() -> None:
    """A wall display's link is a secret, and Django logs the path of each request that fails or is refused.

    Records are changed as they are made. A filter on the handlers would be lost when Django sets up logging again.
    """
    make_record = logging.getLogRecordFactory()

    def make_filtered_record(*args: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*args, **options)
        _redact_wall_links(record)
        return record

    logging.setLogRecordFactory(make_filtered_record)
