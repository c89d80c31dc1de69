from bisect import bisect_right
from collections import defaultdict

from jobs.usage.figures import COIN, HOUR, Figures
from jobs.usage.models import Price


class Prices:
    """Applied when a report is made, so a price that is set late still covers the past."""

    def __init__(self) -> None:
        self._by_model: dict[str, list[tuple[int, Price]]] = defaultdict(list)
        for price in Price.objects.order_by("pk"):
            self._by_model[price.model.casefold()].append((price.since.toordinal() if price.since else 0, price))
        self.changes = sorted({0, *(since for prices in self._by_model.values() for since, _ in prices)})

    def era(self, day: int) -> int:
        """The last day up to this one on which any price changed."""
        return self.changes[bisect_right(self.changes, day) - 1]

    def on(self, day: int, model: str) -> Price | None:
        begun = [item for item in self._by_model.get(model.casefold(), ()) if item[0] <= day]
        return max(begun, key=lambda item: item[0])[1] if begun else None

    def cost(self, figures: Figures, day: int) -> tuple[dict[str, int], int]:
        """By currency, and the GPU time that has no price."""
        cost, unpriced = dict(figures.cost), 0
        for model, held in figures.unbilled.items():
            if price := self.on(day, model):
                cost[price.currency] = cost.get(price.currency, 0) + int(price.per_hour * COIN) * held // HOUR
            else:
                unpriced += held
        return cost, unpriced
