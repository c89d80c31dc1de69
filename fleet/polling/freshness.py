"""How far each provider's stored data can be trusted now."""

from copy import copy
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q

from fleet.models import Feed, Machine, Provider
from fleet.providers.errors import WORDS, Cause, ProviderError
from fleet.providers.reports import Metrics, TargetFailure

UNREADABLE = "It could not be read. An admin can see why."

_NO_ANSWER = (Cause.UNREACHABLE, Cause.TIMEOUT, Cause.NOT_FOUND)


@dataclass(frozen=True)
class Freshness:
    provider: Provider
    feeds: list[Feed]
    for_admin: bool = True

    def shown_to(self, *, admin: bool) -> "Freshness":
        """A poll's error and notices name settings, codes, people and jobs. Others read only what the cause means."""
        if admin:
            return self
        feeds = [copy(feed) for feed in self.feeds]
        for feed in feeds:
            cause = Cause(feed.cause) if feed.cause else None
            words = WORDS[cause if feed.offered else Cause.NOT_OFFERED] if cause else UNREADABLE
            feed.error, feed.notices = feed.error and words, []
        return Freshness(self.provider, feeds, for_admin=False)

    @property
    def _essential(self) -> list[Feed]:
        return [feed for feed in self.feeds if feed.essential and feed.offered]

    @property
    def measures(self) -> bool:
        return any(feed.name == "metrics" for feed in self.feeds)

    @property
    def stale(self) -> bool:
        return any(feed.stale for feed in self._essential)

    @property
    def as_of(self) -> datetime | None:
        """The time of its oldest data."""
        return min((feed.succeeded_at for feed in self._essential if feed.succeeded_at), default=None)

    @property
    def error(self) -> str:
        return next((feed.error for feed in self._essential + self.feeds if feed.failures), "")

    @property
    def awaiting_first_poll(self) -> bool:
        return not self.provider.paused and not self.error and any(not feed.succeeded_at for feed in self._essential)

    @property
    def status(self) -> str:
        if self.provider.archived_at:
            return "archived"
        if self.provider.paused:
            return "paused"
        if self.awaiting_first_poll:
            return "waiting"
        return "stale" if self.stale else "current"

    @property
    def why_stale(self) -> str:
        if not self.stale:
            return ""
        if self.provider.archived_at:
            return "It is archived."
        if self.provider.paused:
            return "Polling is paused."
        if progress := next((feed.progress for feed in self._essential if feed.stale and feed.progress), None):
            return f"A large poll is being stored: {progress.stored:,} of {progress.total:,} records so far."
        if self.awaiting_first_poll:
            return "Waiting for its first poll."
        if any(feed.failures for feed in self._essential):
            return self.error
        if not self.for_admin:
            return "Polls are not finishing. Tell an admin if this lasts."
        return (
            "Polls are not finishing: it is slow to answer, beat or the workers are not running, "
            "Redis is away, or the disk is full."
        )


def freshness(*, archived: bool = False) -> list[Freshness]:
    """In plain SQL: every refresh asks, and building querysets would take several times as long as the queries."""
    columns = ", ".join(field.column for field in Provider._meta.fields if field.name != "facts" and field.column)
    wanted = "" if archived else "WHERE archived_at IS NULL"
    providers = Provider.objects.raw(f"SELECT {columns} FROM {Provider._meta.db_table} {wanted} ORDER BY name")
    found = {provider.pk: Freshness(provider, []) for provider in providers}
    for feed in Feed.objects.raw(f"SELECT * FROM {Feed._meta.db_table} ORDER BY id"):
        if item := found.get(feed.provider_id):
            feed.provider = item.provider
            item.feeds.append(feed)
    return [item for item in found.values() if item.feeds]


def current_providers(storing: Feed | None = None) -> set[int]:
    """`storing`: a feed that has just been read, though its row does not say so yet."""
    others = (Freshness(item.provider, [feed for feed in item.feeds if feed != storing]) for item in freshness())
    return {item.provider.pk for item in others if not item.stale}


def current_feeds() -> set[tuple[int, str]]:
    """By provider id and name."""
    return {(feed.provider_id, feed.name) for feed in Feed.objects.all() if feed.offered and not feed.stale}


def expected_silence(feed: Feed, error: ProviderError) -> Metrics | None:
    """An empty report in place of the error, if the scheduler has every node of the feed switched off or booting."""
    provider = feed.provider
    if feed.name != "metrics" or error.cause not in _NO_ANSWER:
        return None
    read = Machine.objects.filter(Q(gpus_provider=provider) | Q(host_provider=provider))
    rows = read.filter(nodes__retired_at=None, nodes__duplicate=False).values_list(
        "nodes__switched_off", "gpus_source", "host_source"
    )
    if not rows or not all(off for off, *_ in rows):
        return None
    sources = sorted({source for _, *both in rows for source in both if source})
    failures = [TargetFailure(source, "Its node is switched off.") for source in sources]
    return Metrics(readings=[], failures=failures, own_nodes=provider.nodes.filter(scheduled=False).exists())
