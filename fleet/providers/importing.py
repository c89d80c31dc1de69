"""How far back a hosted platform's ended jobs are imported."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from fleet.providers.settings import Setting

HISTORY_SETTING = Setting(
    "history_days", "integer", "History to import", "Days of ended jobs.", default=365, maximum=3650
)


def import_cutoff(config: Mapping[str, Any]) -> datetime:
    return datetime.now(UTC) - timedelta(days=config[HISTORY_SETTING.name])
