"""The simulated fleet as its providers' HTTP APIs report it. Each module answers a `Request` with a `Reply`."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any


@dataclass(frozen=True)
class Request:
    method: str
    path: tuple[str, ...]  # below the provider's own address
    query: dict[str, str] = field(default_factory=dict)
    body: Any = None


@dataclass(frozen=True)
class Reply:
    body: Any = ""  # text goes as it is, anything else as JSON
    status: int = 200
    content_type: str = ""


def iso(epoch: int) -> str:
    return f"{datetime.fromtimestamp(epoch, UTC):%Y-%m-%dT%H:%M:%SZ}"
