"""Feeds that need the same download are polled in one round: the leader, and then those that follow it.

A round runs in one thread, so the download never has to pass between processes. A follower's data is dated at the
start of the round.
"""

from collections.abc import Iterator

from django.db.models import QuerySet
from django.utils import timezone

from fleet.models import Feed, Provider
from fleet.polling import engine
from fleet.providers.registry import kinds
from fleet.providers.utils.downloads import Downloads

Turn = tuple[Feed, Downloads | None]  # for `engine.poll`


def poll_due(feed_id: int) -> None:
    """Polls the feed, and its followers that are due. A follower waits for its leader, unless that is failing."""
    feed = Feed.objects.select_related("provider").defer("provider__facts").filter(pk=feed_id).first()
    if feed is None:
        return
    leader, feeds = _leaders(feed.provider).get(feed.name), feed.provider.feeds
    if leader and feeds.filter(name=leader, failures=0, offered=True).exists():
        return
    for member, downloads in of(feed, feeds.filter(due_at__lte=timezone.now())):
        if not engine.poll(member.pk, downloads=downloads) and member is feed:
            return


def every_feed(provider: Provider) -> Iterator[Turn]:
    """In rounds. Poll each before asking for the next."""
    leaders = _leaders(provider)
    for feed in provider.feeds.exclude(name__in=leaders):
        yield from of(feed, provider.feeds.all())


def _leaders(provider: Provider) -> dict[str, str]:
    """By follower."""
    specs = provider.adapter_class.feeds if provider.kind in kinds() else ()
    return {spec.name: spec.follows for spec in specs if spec.follows}


def of(leader: Feed, wanted: QuerySet[Feed]) -> Iterator[Turn]:
    """The round of that feed, with those of its followers that are `wanted`."""
    provider = leader.provider
    names = [name for name, follows in _leaders(provider).items() if follows == leader.name]
    followers = list(wanted.filter(name__in=names)) if names else []
    downloads = Downloads(shared=bool(followers))
    yield leader, downloads
    for feed in followers:
        # Meanwhile the provider may have got other settings, or someone may have stored a newer poll.
        older = Feed.objects.filter(pk=feed.pk).exclude(succeeded_at__gt=downloads.began)
        still_good = older.values_list("provider__settings", "provider__secrets").first()
        yield feed, downloads if still_good == (provider.settings, provider.secrets) else None
