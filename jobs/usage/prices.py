"""What GPU time costs where its provider reports no cost."""

from bisect import bisect_right
from decimal import Decimal

from jobs.usage.models import Price


class Prices:
    """Applied when a report is made, so a price that is set late still covers the past."""

    def __init__(self) -> None:
        dated = [(price.since.toordinal() if price.since else 0, price) for price in Price.objects.order_by("pk")]
        self._prices = sorted(dated, key=lambda item: item[0])
        self._rates_by_day: dict[int, dict[str, tuple[str, Decimal]]] = {}
        self.changes = sorted({0, *(since for since, _ in dated)})

    def era(self, day: int) -> int:
        """The last day up to this one on which any price changed."""
        return self.changes[bisect_right(self.changes, day) - 1]

    def _rates(self, day: int) -> dict[str, tuple[str, Decimal]]:
        """By model: the currency, and what an hour costs."""
        if day not in self._rates_by_day:
            begun = [price for since, price in self._prices if since <= day]
            rates = {price.model.casefold(): (price.currency, price.per_hour) for price in begun}
            self._rates_by_day[day] = rates
        return self._rates_by_day[day]

    def rate(self, model: str, partition: str, qos: str, day: int) -> tuple[str, Decimal] | None:
        """The currency, and what a GPU-hour costs."""
        return self._rates(day).get(model.casefold())
