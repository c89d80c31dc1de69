"""Prometheus's query API, and the PromQL that is sent to it."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

import httpx
import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.prometheus.schemas import Data, Envelope, Series
from fleet.providers.utils import metric_names
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http, Reply
from fleet.providers.utils.metrics_source import access_headers, require_access
from fleet.providers.utils.series import IGNORED_FS_TYPES, IGNORED_MOUNTS
from fleet.providers.utils.text import clean

CLOCK_TOLERANCE = 2.0  # seconds; within it, sample times are taken as they are

_MATCHER = r"""\s*[a-zA-Z_]\w*\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*"""
SELECTOR_PATTERN = rf"\{{?{_MATCHER}(?:,{_MATCHER})*,?\s*\}}?"


class Queries:
    """Each query covers the whole fleet."""

    def __init__(self, selector: str | None) -> None:
        self._selector = (selector or "").strip("{}, ")

    def _select(self, name: str, *matchers: str) -> str:
        return f"{name}{{{','.join(filter(None, [*matchers, self._selector]))}}}"

    def values(self, *, history: bool = False) -> str:
        return self._select("", f'__name__=~"{metric_names.pattern(history=history)}"')

    def past_values(self, max_age: int) -> str:
        """Without the second half, a target that vanished would live on for five minutes."""
        values = self.values(history=True)
        return f"{values} and last_over_time({values}[{max_age}s])"

    def sizes(self) -> str:
        return f"count by (__name__) ({self.values(history=True)})"

    def sample_times(self, metrics: Iterable[str]) -> str:
        """The newest for each set of labels. timestamp() drops the name, so it can take only one at a time."""
        each = [
            f'label_replace(timestamp({self._select(name)}), "gpudeck_metric", "{name}", "", "")'
            for name in sorted(metrics)
            if re.fullmatch(r"\w+", name, re.ASCII)
        ]
        return f"max without (gpudeck_metric) ({' or '.join(each)})"

    def down(self) -> str:
        return f"{self._select('up')} == 0"

    def host_figures(self, *, history: bool = False) -> list[tuple[str, str]]:
        """Queries that reduce CPUs and file systems on the server, each with a name for results that have none."""
        idle = self._select("node_cpu_seconds_total", 'mode="idle"')
        share = f"avg without (cpu, mode) ({'rate' if history else 'irate'}({idle}[5m]))"
        real = f'fstype!~"{IGNORED_FS_TYPES}",mountpoint!~"{IGNORED_MOUNTS}"'
        available, size = (self._select(f"node_filesystem_{word}_bytes", real) for word in ("avail", "size"))
        both = self._select("", '__name__=~"node_filesystem_(avail|size)_bytes"', real)
        return [
            ("gpudeck:cpu_count", f"count without (cpu, mode) ({idle})"),
            ("gpudeck:cpu_pct", f"100 * (1 - clamp_max({share}, 1))"),
            ("", f"{both} and bottomk by (job, instance) (1, {available} / ({size} > 0))"),
        ]


class PrometheusClient:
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

    def _data(self, reply: Reply) -> Data:
        host, status = self._host, reply.status
        require_access(status, host)
        if status == 404:
            raise ProviderError(
                Cause.NOT_FOUND, f"{host} has no query API here (HTTP 404). Check the address's path.", status=404
            )
        try:
            envelope = msgspec.json.decode(reply.body, type=Envelope)
        except (msgspec.MsgspecError, UnicodeError):
            if status >= 500:
                raise ProviderError(Cause.SERVER, f"{host} answered with HTTP {status}.") from None
            problem = f"The reply from {host} is cut short, or is not from Prometheus's query API (HTTP {status})."
            raise ProviderError(Cause.BAD_REPLY, problem) from None
        if envelope.status != "success" or status != 200 or envelope.data is None:
            cause = Cause.SERVER if status >= 500 else Cause.REFUSED
            raise ProviderError(
                cause, f"{host} could not run a query (HTTP {status}): {clean(envelope.error, 300)}", status=status
            )
        if envelope.partial:
            raise ProviderError(Cause.SERVER, f"{host} reached only part of its storage, so GPUs could be missing.")
        self.warnings += [clean(text, 300) for text in envelope.warnings or ()]
        return envelope.data

    def notices(self) -> list[str]:
        return [f"Prometheus warns: {text}" for text in dict.fromkeys(self.warnings)]
