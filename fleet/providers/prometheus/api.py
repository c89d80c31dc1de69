"""Prometheus's query API."""

import time
from collections.abc import Mapping
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http, Reply
from fleet.providers.utils.series import access_headers, require_access
from fleet.providers.utils.text import clean

CLOCK_TOLERANCE = 2.0  # seconds; within it, sample times are taken as they are


class Series(Struct, gc=False):
    metric: dict[str, str] = {}
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []

    def number(self) -> float:
        return number(self.value[1] if self.value else "")


class _Data(Struct):
    result: list[Series] | None = None
    version: str = ""


class _Envelope(Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    partial: bool = msgspec.field(default=False, name="isPartial")  # VictoriaMetrics


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return float("nan")


class Api:
    def __init__(self, config: Mapping[str, Any], deadline: Deadline) -> None:
        self._url = config["url"]
        self._host = httpx.URL(self._url).netloc.decode()
        self._headers = {"Accept-Encoding": "gzip", **access_headers(config)}
        self._http = Http(config, deadline)
        self.warnings: list[str] = []

    def instant(self, query: str, at: float | None = None) -> list[Series]:
        return self._query("query", {"query": query, **({} if at is None else {"time": f"{at:.3f}"})})

    def range(self, query: str, start: int, end: int, step: int) -> list[Series]:
        return self._query("query_range", {"query": query, "start": str(start), "end": str(end), "step": str(step)})

    def clock(self) -> tuple[float, float]:
        """The server's time, and the seconds by which it is ahead of ours."""
        before = time.time()
        result = self.instant("vector(time())")
        after = time.time()
        # The evaluation time, not the value, which VictoriaMetrics sets back.
        if not (result and result[0].value and 0 < result[0].value[0] < 2**33):
            raise ProviderError(Cause.BAD_REPLY, f"{self._host} does not tell its time, as Prometheus's API would.")
        now = result[0].value[0]
        agrees = before - CLOCK_TOLERANCE <= now <= after + CLOCK_TOLERANCE
        return now, 0.0 if agrees else now - (before + after) / 2

    def version(self) -> str:
        """Empty where the server, or a proxy before it, offers only the query routes."""
        try:
            reply = self._http.request("GET", f"{self._url}/api/v1/status/buildinfo", headers=self._headers)
            return clean(self._data(reply).version, 40)
        except ProviderError:
            return ""

    def _query(self, route: str, form: Mapping[str, str]) -> list[Series]:
        reply = self._http.request("POST", f"{self._url}/api/v1/{route}", headers=self._headers, form=form)
        return self._data(reply).result or []

    def _data(self, reply: Reply) -> _Data:
        host, status = self._host, reply.status
        require_access(status, host)
        if status == 404:
            raise ProviderError(Cause.NOT_FOUND, f"{host} has no query API here (HTTP 404). Check the address's path.")
        try:
            envelope = msgspec.json.decode(reply.body, type=_Envelope)
        except (msgspec.MsgspecError, UnicodeError):
            if status >= 500:
                raise ProviderError(Cause.SERVER, f"{host} answered with HTTP {status}.") from None
            problem = f"The reply from {host} is cut short, or is not from Prometheus's query API (HTTP {status})."
            raise ProviderError(Cause.BAD_REPLY, problem) from None
        if envelope.status != "success" or status != 200 or envelope.data is None:
            cause = Cause.SERVER if status >= 500 else Cause.REFUSED
            raise ProviderError(cause, f"{host} could not run a query (HTTP {status}): {clean(envelope.error, 300)}")
        if envelope.partial:
            raise ProviderError(Cause.SERVER, f"{host} reached only part of its storage, so GPUs could be missing.")
        self.warnings += [clean(text, 300) for text in envelope.warnings or ()]
        return envelope.data

    def notices(self) -> list[str]:
        return [f"Prometheus warns: {text}" for text in dict.fromkeys(self.warnings)]
