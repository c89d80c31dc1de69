"""The PromQL. Each query covers the whole fleet."""

import re
from collections.abc import Iterable

from fleet.providers.utils import metric_names
from fleet.providers.utils.series import UNREAL_MOUNTS, UNREAL_TYPES

_MATCHER = r"""\s*[a-zA-Z_]\w*\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*"""
SELECTOR_PATTERN = rf"\{{?{_MATCHER}(?:,{_MATCHER})*,?\s*\}}?"


class Queries:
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
        real = f'fstype!~"{UNREAL_TYPES}",mountpoint!~"{UNREAL_MOUNTS}"'
        available, size = (self._select(f"node_filesystem_{word}_bytes", real) for word in ("avail", "size"))
        both = self._select("", '__name__=~"node_filesystem_(avail|size)_bytes"', real)
        return [
            ("gpudeck:cpu_count", f"count without (cpu, mode) ({idle})"),
            ("gpudeck:cpu_pct", f"100 * (1 - clamp_max({share}, 1))"),
            ("", f"{both} and bottomk by (job, instance) (1, {available} / ({size} > 0))"),
        ]
