"""Keeps a worker's transactions short while another of its threads computes, as one does that reads a long reply.

A database driver lets go of Python's lock at each query, and SQLite's at each row. Beside a busy thread it then waits a
whole switch interval to get it back, which stretches a batch to many seconds. Switching often has a cost of its own, so
it is done only while a transaction is open.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

USUAL, IN_TRANSACTIONS = 0.005, 0.00005  # seconds

_in_transaction: set[BaseDatabaseWrapper] = set()
_changing = threading.Lock()


def favour_transactions(connection: BaseDatabaseWrapper, **signal: Any) -> None:
    """For `connection_created`."""
    if _watched not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _watched)  # Django's own `execute_wrapper` pops the last


def _watched(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    connection = context["connection"]
    if connection.in_atomic_block and connection not in _in_transaction:
        connection.on_commit(_set_interval)
        _set_interval(connection)
    elif _in_transaction and not connection.in_atomic_block:  # Django does not announce a rollback
        _set_interval()
    return execute(sql, params, many, context)


def _set_interval(*begun: BaseDatabaseWrapper) -> None:
    with _changing:
        _in_transaction.update(begun)
        _in_transaction.difference_update([each for each in _in_transaction if not each.in_atomic_block])
        sys.setswitchinterval(IN_TRANSACTIONS if _in_transaction else USUAL)
