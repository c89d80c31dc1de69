"""The credit balance, which is Nosana's only budget."""

from fleet.providers.nosana import wire
from fleet.providers.nosana.api import NosanaApi
from fleet.providers.reports import QuotaReport


def read_credits(api: NosanaApi) -> QuotaReport:
    balance = api.get("/credits/balance", wire.Balance)
    return QuotaReport(
        key="credits",
        subject="Nosana account",
        scope="account",
        title="Credits",
        unit="USD",
        limit=balance.assigned_credits,
        used=balance.settled_credits,
        reserved=balance.reserved_credits,
        remaining=round(balance.assigned_credits - balance.settled_credits - balance.reserved_credits, 6),
        accumulates=True,
    )
