"""The names of the markets in use, kept among the provider's facts."""

import time
from collections.abc import Iterable
from typing import Any

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.nosana import wire
from fleet.providers.nosana.api import NosanaApi, is_passing
from fleet.providers.utils.text import clean

ASK_AGAIN_SECONDS = 3600  # for a market that the list did not have


class Markets:
    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts = facts

    def name(self, address: str) -> str:
        return str(self._known.get(address, {}).get("name") or address)

    def gpu(self, address: str) -> str:
        return str(self._known.get(address, {}).get("gpu", ""))

    @property
    def _known(self) -> dict[str, dict[str, str]]:
        return self._facts.get("markets") or {}

    def learn(self, api: NosanaApi, addresses: Iterable[str]) -> list[str]:
        """Returns notices."""
        wanted = set(filter(None, addresses)) - self._known.keys()
        missed = self._facts.get("markets_missed") or {"at": 0, "addresses": []}
        if not wanted or (wanted <= set(missed["addresses"]) and time.time() - missed["at"] < ASK_AGAIN_SECONDS):
            return []
        try:
            raws = api.get("/markets/", list[msgspec.Raw])
        except ProviderError as error:
            if is_passing(error):
                return [f"The names of markets could not be read. {error}"]
            if error.cause not in (Cause.FORBIDDEN, Cause.NOT_FOUND):
                raise
            raws = []
        markets = Records[wire.Market]().read(raws, wire.Market, lambda market: market, lambda raw: raw["address"])
        found = {market.address: _names(market) for market in markets.items if market.address in wanted}
        self._facts["markets"] = {**self._known, **found}
        if unlisted := wanted - found.keys():
            self._facts["markets_missed"] = {"at": int(time.time()), "addresses": sorted(unlisted)}
        return []


def _names(market: wire.Market) -> dict[str, str]:
    """Where a market mixes cards, nothing says which one a job got, so the market's own name stands in."""
    cards = market.gpu_types or []
    return {"name": clean(market.slug or market.name), "gpu": clean(cards[0] if len(cards) == 1 else market.name)}
