"""What GPU time costs where its provider reports no cost."""

from bisect import bisect_right

from jobs.usage.ledger import COIN, HOUR, Figures
from jobs.usage.models import Price


class Prices:
    """Applied when a report is made, so a price that is set late still covers the past."""

    def __init__(self) -> None:
        dated = [(price.since.toordinal() if price.since else 0, price) for price in Price.objects.order_by("pk")]
        self._prices = sorted(dated, key=lambda item: item[0])
        self._rates_by_day: dict[int, dict[str, tuple[str, int]]] = {}
        self.changes = sorted({0, *(since for since, _ in dated)})

    def era(self, day: int) -> int:
        """The last day up to this one on which any price changed."""
        return self.changes[bisect_right(self.changes, day) - 1]

    def _rates(self, day: int) -> dict[str, tuple[str, int]]:
        """By model: the currency, and what an hour costs."""
        if day not in self._rates_by_day:
            begun = [price for since, price in self._prices if since <= day]
            rates = {price.model.casefold(): (price.currency, int(price.per_hour * COIN)) for price in begun}
            self._rates_by_day[day] = rates
        return self._rates_by_day[day]

    def cost(self, figures: Figures, day: int) -> tuple[dict[str, int], int]:
        """By currency, and the GPU time that has no price."""
        cost, unpriced, rates = dict(figures.cost), 0, self._rates(day)
        for model, held in figures.unbilled.items():
            if price := rates.get(model.casefold()):
                currency, rate = price
                cost[currency] = cost.get(currency, 0) + rate * held // HOUR
            else:
                unpriced += held
        return cost, unpriced
