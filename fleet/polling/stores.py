"""Which code stores which kind of report. Apps register theirs at start-up."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from django.dispatch import Signal

from fleet.models import Feed, Provider
from fleet.providers.base import Adapter
from fleet.providers.reports import Report

R = TypeVar("R", bound=Report)


@dataclass(frozen=True)
class Poll:
    provider: Provider
    feed: Feed
    adapter: Adapter
    observed_at: datetime  # when the fetch began; what it read is at least this new


Writer = Callable[[], None]

feed_failed = Signal()  # sent inside the transaction, with the `feed`

_stores: dict[type[Report], Callable[[Poll, Any], Writer]] = {Report: lambda poll, report: lambda: None}


def register_store(report_type: type[R], prepare: Callable[[Poll, R], Writer]) -> None:
    """`prepare` may call the provider. The writer that it returns runs in a transaction, and may not."""
    _stores[report_type] = prepare


def prepare_writer(poll: Poll, report: Report) -> Writer:
    return _stores[type(report)](poll, report)
