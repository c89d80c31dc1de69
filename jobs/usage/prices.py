"""What a whole card costs for an hour, where its provider reports no cost."""

from bisect import bisect_right
from collections.abc import Iterable
from decimal import Decimal
from functools import cache

from fleet import catalog
from jobs.usage.models import Price


class Prices:
    """The prices as they are now, or else `rows`, the oldest first. They are applied when a report is made."""

    def __init__(self, rows: Iterable[Price] | None = None) -> None:
        self.rows = sorted(Price.objects.order_by("pk") if rows is None else rows, key=lambda price: price.day)
        self.changes = sorted({0, *(price.day for price in self.rows)})
        self.catalog, self.names = (known := catalog.current()), known.of_names  # for jobs' models, and for prices'
        self.rate, self.ranked, self.includes = cache(self._rate), cache(self._ranked), cache(self._includes)

    def era(self, day: int) -> int:
        """The last day up to this one on which any price changed."""
        return self.changes[bisect_right(self.changes, day) - 1]

    def _rate(self, model: str, partition: str, qos: str, day: int) -> tuple[str, Decimal] | None:
        """The currency, and what a GPU-hour costs. `model` is as its provider spells it."""
        begun = (price for price in self.ranked(model, partition, qos) if price.day <= day)
        return next(((price.currency, price.per_hour) for price in begun), None)

    def _ranked(self, model: str, partition: str, qos: str) -> list[Price]:
        """The prices that cover such a job: the most specific first, and among equals the latest."""
        found = [price for price in reversed(self.rows) if self.covers(price, model, partition, qos, self.catalog)]
        models = {price.model for price in found}  # A100 80 GB lies within both itself and A100, so it is narrower
        within = {name: sum(self.includes(other, name, self.names) for other in models) for name in models}
        return sorted(found, key=lambda price: (not price.qos, not price.partition, -within[price.model]))

    def size(self, name: str) -> int | None:
        """The GiB of memory that a price's model states, where the card's name alone does not."""
        model = self.names.model(name)
        return None if model.memory_gib == self.names.model(model.name).memory_gib else model.memory_gib

    def _includes(self, wanted: str, spelling: str, known: catalog.Catalog) -> bool:
        """Stricter than a filter, which also finds jobs of an unknown size or of several models."""
        want, have = known.model(wanted), known.model(spelling)
        sure = _alike(want.name, have.name) and bool(have.memory_gib or not self.size(wanted))
        return _alike(wanted, spelling) or (sure and known.matches(wanted, spelling))

    def covers(self, price: Price, model: str, partition: str, qos: str, known: catalog.Catalog) -> bool:
        fits = _alike(price.model, model) if price.one_spelling else self.includes(price.model, model, known)
        return fits and _alike(price.partition or partition, partition) and _alike(price.qos or qos, qos)

    def replaces(self, new: Price, old: Price) -> bool:
        """Whether both are for the same jobs, so that nothing is left to `old` once `new` has begun after it."""
        same = _alike(new.partition, old.partition) and _alike(new.qos, old.qos)
        same = same and self.includes(old.model, new.model, self.names) and new.one_spelling <= old.one_spelling
        return same and self.covers(new, old.model, old.partition, old.qos, self.names)

    def successor(self, price: Price) -> Price | None:
        return next((row for row in self.rows[self.rows.index(price) + 1 :] if self.replaces(row, price)), None)


def _alike(one: str, other: str) -> bool:
    return one.casefold() == other.casefold()
