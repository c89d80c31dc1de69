"""Each kind's thresholds as they stand."""

from dataclasses import dataclass
from datetime import timedelta

from dashboard.alerts.kinds import KINDS, Kind
from dashboard.alerts.models import Rule


@dataclass(frozen=True)
class Setting:
    kind: Kind
    enabled: bool
    values: dict[str, int]

    def span(self, name: str) -> timedelta:
        return timedelta(minutes=self.values.get(name, 0))


def settings_by_kind() -> dict[str, Setting]:
    stored = Rule.objects.in_bulk()
    found = {}
    for name, kind in KINDS.items():
        rule = stored.get(name) or Rule()
        values = {item.name: rule.thresholds.get(item.name, item.default) for item in kind.thresholds}
        found[name] = Setting(kind, rule.enabled, values)
    return found
