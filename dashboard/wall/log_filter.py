"""Keeps a display's secret out of logs: Django logs the path of each request that fails or is refused."""

import logging
import re
from typing import Any

SECRET_PREFIX = "gpw_"
_SECRET = re.compile(rf"{SECRET_PREFIX}[\w%-]+")


def hide_links(record: logging.LogRecord) -> None:
    try:
        message = record.getMessage()
    except Exception:  # the handler reports a malformed call; logging never raises into its caller
        return
    if _SECRET.search(message):
        record.msg, record.args = _SECRET.sub("[hidden]", message), ()
    if record.exc_info and _SECRET.search(trace := logging.Formatter().formatException(record.exc_info)):
        record.exc_info, record.exc_text = None, _SECRET.sub("[hidden]", trace)


def hide_links_in_logs() -> None:
    """Filters records as they are made. A filter on the handlers would be lost when Django sets up logging again."""
    make_record = logging.getLogRecordFactory()

    def make_filtered_record(*args: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*args, **options)
        hide_links(record)
        return record

    logging.setLogRecordFactory(make_filtered_record)
