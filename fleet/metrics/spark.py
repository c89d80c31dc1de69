"""The last hour of GPU use, small enough to keep on the row that a list shows."""

from datetime import datetime
from typing import Any

POINTS = 30
STEP = 120


def values_at(spark: dict[str, Any], moment: datetime) -> list[int | None]:
    behind = min(POINTS, max(0, int(moment.timestamp()) // STEP - spark.get("slot", 0)))
    return [*([None] * POINTS), *spark.get("values", []), *([None] * behind)][-POINTS:]


def advance(spark: dict[str, Any], at: datetime, value: float) -> dict[str, Any]:
    slot = int(at.timestamp()) // STEP
    if spark.get("slot") == slot:
        values, count, total = spark["values"], spark["count"] + 1, spark["total"] + value
    else:
        values, count, total = values_at(spark, at), 1, value
    return {"slot": slot, "count": count, "total": round(total, 1), "values": [*values[:-1], round(total / count)]}
