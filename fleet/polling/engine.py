"""The poll engine. Beat dispatches the feeds that are due, and a worker polls each.

A poll claims its feed, fetches outside any transaction, and stores in short transactions for as long as it holds the
lease. Only the last of them marks the feed as read. Each app registers the code that stores its kinds of report.
"""

import copy
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from typing import Any, TypeVar

from django.db import OperationalError, transaction
from django.db.models import Q, QuerySet
from django.dispatch import Signal
from django.utils import timezone

from fleet import batches, clusters, encryption, leases
from fleet.broker import POLL_QUEUE, drop_oldest, enqueue_poll
from fleet.db import release_connection, retry_during_outage, storable
from fleet.models import ChangeCounter, Feed, Provider
from fleet.models.providers import Progress
from fleet.polling.freshness import expected_silence
from fleet.polling.validation import encodable, validate_answers, validated_report
from fleet.providers.base import Adapter, StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.registry import kinds
from fleet.providers.reports import LIVE_STATES, JobHistory, JobListing, JobUpdates, NodeListing, Report
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.downloads import Downloads
from fleet.providers.utils.text import clean

T = TypeVar("T")
R = TypeVar("R", bound=Report)

logger = logging.getLogger(__name__)

POLL_SECONDS = 60
LEASE_SECONDS = POLL_SECONDS + 30  # each batch renews it
SHOW_PROGRESS_FROM = 1000  # records
MAX_BACKOFF = 120  # seconds, as are the next two
MAX_RETRY_AFTER = 3600
NOT_OFFERED_RETRY = 600

POLL_SLOTS = 128  # threads of one poll worker; they start only when needed
RESEND_AFTER = timedelta(seconds=10)
SPARE_MESSAGES = 100  # kept in the queue, beyond two for each feed
_OF_JOBS = (JobListing, JobHistory, JobUpdates)


class LeaseLost(Exception):
    """Another worker has the feed, or its provider was paused, changed, archived or deleted."""


@dataclass(frozen=True)
class Poll:
    provider: Provider
    feed: Feed
    adapter: Adapter
    observed_at: datetime  # when the fetch began; what it read is at least this new
    leased: QuerySet[Feed] | None = None  # None for a report that no worker has fetched
    progress: Progress = field(default_factory=Progress)  # a store adds to its `total` before the first batch
    on_progress: Callable[[Progress], None] = lambda progress: None

    def in_batches(
        self,
        items: Sequence[T],
        store: Callable[[Sequence[T]], object],
        count: Callable[[Sequence[T]], int] = len,
        first: int = batches.FIRST,
        light: bool = False,
    ) -> None:
        """The poll can end after any batch. So each must leave all data right for the feed's old `succeeded_at`."""

        def store_if_leased(some: Sequence[T]) -> None:
            self.progress.stored += count(some)
            shown = asdict(self.progress) if self.progress.total >= SHOW_PROGRESS_FROM else None
            if self.leased is not None and not leases.renew(self.leased, LEASE_SECONDS, last_progress=shown):
                raise LeaseLost
            store(some)
            if shown:
                transaction.on_commit(lambda: self.on_progress(self.progress))

        batches.in_batches(items, store_if_leased, self.provider.lock, first=first, light=light)

    def in_one_batch(self, store: Callable[[], object]) -> None:
        self.in_batches([store], lambda _: store(), count=lambda _: 0)


Writer = Callable[[], None]

feed_failed = Signal()  # sent inside the transaction, with the `feed`

_stores: dict[type[Report], Callable[[Poll, Any], Writer]] = {Report: lambda poll, report: lambda: None}


def _no_stored_jobs(provider: Provider) -> StoredJobs:
    return StoredJobs()


_stored_jobs: Callable[[Provider], StoredJobs] = _no_stored_jobs


def register_store(report_type: type[R], prepare: Callable[[Poll, R], Writer]) -> None:
    """`prepare` may call the provider, and then store with `Poll.in_batches`.

    The writer that it returns runs in the poll's last transaction, so it must be quick and make no call.
    """
    _stores[report_type] = prepare


def register_stored_jobs(of_provider: Callable[[Provider], StoredJobs]) -> None:
    """The app that stores jobs says how adapters read them back."""
    global _stored_jobs
    _stored_jobs = of_provider


def online_adapter(provider: Provider, seconds: float) -> Adapter:
    """An adapter with the provider's credentials and stored jobs, for calls that must all end within `seconds`."""
    config = {**provider.config(), **encryption.decrypt(provider.secrets)}
    adapter = provider.adapter_class(config, copy.deepcopy(provider.facts), Deadline(seconds))
    adapter.stored_jobs = _stored_jobs(provider)
    return adapter


def prepare_writer(poll: Poll, report: Report) -> Writer:
    return _stores[type(report)](poll, report)


def dispatch_due_feeds() -> int:
    """Enqueues a poll of each feed that is due, and again if no worker has taken it. Returns how many."""
    now = timezone.now()
    unsent = Q(dispatched_at=None) | Q(dispatched_at__lte=now - RESEND_AFTER)
    due = Feed.objects.filter(leases.unleased(), unsent, due_at__lte=now)
    sent, again = 0, False
    retry_slots: int | None = None
    for feed_id, failures, sent_before in due.order_by("due_at").values_list("pk", "failures", "dispatched_at"):
        if failures:
            # Feeds that fail get half the slots at most, so that hanging providers never crowd out healthy ones.
            if retry_slots is None:
                retry_slots = POLL_SLOTS // 2 - Feed.objects.filter(failures__gt=0, leased_until__gt=now).count()
            if retry_slots <= 0:
                continue
            retry_slots -= 1
        if due.filter(pk=feed_id).update(dispatched_at=now):  # a second beat finds it taken
            if not enqueue_poll(feed_id):
                break
            sent += 1
            again |= sent_before is not None
    if again:
        drop_oldest(POLL_QUEUE, keep=2 * Feed.objects.count() + SPARE_MESSAGES)
    return sent


def poll(
    feed_id: int,
    *,
    force: bool = False,
    downloads: Downloads | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> bool:
    """False if the feed was not due, another worker has it, or the lease was lost. `force` takes it over even so."""
    rows = Feed.objects.filter(pk=feed_id, due_at__isnull=False)
    lease = leases.claim(rows if force else rows.filter(leases.unleased(), due_at__lte=timezone.now()), LEASE_SECONDS)
    if lease is None:
        return False
    feed = retry_during_outage(lambda: Feed.objects.select_related("provider").get(pk=feed_id))
    leased = Feed.objects.filter(pk=feed_id, lease=lease)
    began = downloads.began if downloads and downloads.kept else timezone.now()
    if force:
        leased.update(due_at=began)
    try:
        _fetch_and_store(feed, leased, began, downloads or Downloads(), on_progress)
        return True
    except LeaseLost:
        return False
    except ProviderError as error:
        failure = error
    except OperationalError as error:
        logger.warning("The database failed while polling %s: %s", feed, " ".join(str(error).split()))
        failure = ProviderError(Cause.INTERNAL, "gpudeck's own database failed. The worker's log has the details.")
    except Exception as error:
        logger.exception("Polling %s failed", feed)
        fault = f"gpudeck could not handle this poll ({type(error).__name__}). The worker's log has the details."
        failure = ProviderError(Cause.INTERNAL, fault)
    retry_during_outage(lambda: _record_failure(feed, leased, began, failure))
    return True


def _fetch_and_store(
    feed: Feed, leased: QuerySet[Feed], began: datetime, downloads: Downloads, on_progress: Callable[[Progress], None]
) -> None:
    provider, progress = feed.provider, feed.progress
    if progress and not progress.between_polls:  # of a poll that died or was taken over
        progress = None
        leased.update(last_progress=None)
    adapter = validate_answers(online_adapter(provider, POLL_SECONDS))
    adapter.downloads = downloads
    _allow_long_poll(feed, leased, adapter)
    if (expiry := adapter.token_expiry()) != provider.token_expires_at:
        Provider.objects.filter(pk=provider.pk, secrets=provider.secrets).update(token_expires_at=expiry)
    release_connection()
    try:
        report = validated_report(adapter.fetch(feed.name))
    except ProviderError as error:
        if (silence := expected_silence(feed, error)) is None:
            raise
        report = silence
    clusters.learn(provider, adapter, leased)
    if isinstance(report, JobListing) and not feed.job_kinds:  # the ledger finds the feed of a live run by them
        leased.update(job_kinds=list(report.kinds))
    progress = progress or Progress()
    progress.more = report.more
    write = prepare_writer(Poll(provider, feed, adapter, began, leased, progress, on_progress), report)
    batches.give_way(to_actions=False)
    with transaction.atomic():
        provider.lock() if isinstance(report, _OF_JOBS) else Provider.lock_site(provider.site)
        due_at = began if report.more else began + timedelta(seconds=feed.interval)
        outcome = {"succeeded_at": began, "failures": 0, "error": "", "offered": True}
        if isinstance(report, JobListing):
            outcome["job_kinds"] = list(report.kinds)
        if progress.more and progress.total >= SHOW_PROGRESS_FROM:
            outcome["last_progress"] = asdict(progress)
        if not _release(leased, began, due_at, notices=[clean(text, 500) for text in report.notices[:10]], **outcome):
            raise LeaseLost
        learned = _save_facts(
            provider, {key: value for key, value in adapter.facts.items() if provider.facts.get(key) != value}
        )
        write()
        Feed.objects.filter(pk=feed.pk).update(duration=(timezone.now() - began).total_seconds())
        if learned:
            ChangeCounter.bump("facts")
    if feed.failures:
        logger.info("%s answers again", feed)


def _allow_long_poll(feed: Feed, leased: QuerySet[Feed], adapter: Adapter) -> None:
    """A feed that may be long gets three times what its last poll took or ran out of. Its lease grows to match."""
    deadline = adapter.deadline

    def renew() -> None:
        leased.update(leased_until=timezone.now() + timedelta(seconds=deadline.left() + LEASE_SECONDS - POLL_SECONDS))
        release_connection()

    deadline.longest = max([deadline.seconds, *(spec.longest for spec in adapter.feeds if spec.name == feed.name)])
    deadline.on_extension = renew
    deadline.extend(round(3 * (feed.duration or 0)) - deadline.seconds)


def _record_failure(feed: Feed, leased: QuerySet[Feed], began: datetime, error: ProviderError) -> None:
    now = timezone.now()
    message = clean(str(error), 1000)
    absent = _is_absent(feed, error)
    failures = 0 if absent else feed.failures + 1
    wait = _retry_delay_when_absent(feed, now) if absent else backoff(feed.interval, failures)
    with transaction.atomic():
        feed.provider.lock()
        due_at = now + timedelta(seconds=wait)
        if not _release(leased, began, due_at, failures=failures, error=message, cause=error.cause, offered=not absent):
            return
        _save_facts(feed.provider, error.learned)
        if absent and feed.essential:
            _retire_its_nodes(feed, began)
        feed_failed.send(Feed, feed=feed)
        if error.retry_after:  # it applies to all the provider's feeds
            not_before = now + timedelta(seconds=min(error.retry_after, MAX_RETRY_AFTER))
            Feed.objects.filter(provider=feed.provider, due_at__lt=not_before).update(due_at=not_before)
    if message != feed.error and not absent:
        logger.warning("%s failed: %s", feed, message)


def _is_absent(feed: Feed, error: ProviderError) -> bool:
    """Whether the feed is simply not offered here."""
    specs = kinds()[feed.provider.kind].feeds if feed.provider.kind in kinds() else ()
    if any(spec.name == feed.name and spec.optional for spec in specs):
        refused = error.cause in (Cause.NOT_OFFERED, Cause.FORBIDDEN, Cause.NOT_FOUND)
        return refused and not (feed.essential and _has_live_jobs(feed))
    return error.cause is Cause.NOT_OFFERED and not feed.essential


def _has_live_jobs(feed: Feed) -> bool:
    """A refused poll cannot end jobs, so they stay on the pages, and must show as stale."""
    return feed.provider.jobs.filter(listed=True, kind__in=feed.job_kinds, state__in=LIVE_STATES).exists()


def _retire_its_nodes(feed: Feed, began: datetime) -> None:
    provider = feed.provider
    if provider.nodes.filter(feed=feed.name, retired_at=None).exists():
        prepare_writer(Poll(provider, feed, provider.offline_adapter(), began), NodeListing(nodes=[]))()


def _retry_delay_when_absent(feed: Feed, now: datetime) -> float:
    """A feed that answered a moment ago may be back soon, as after a proxy's restart."""
    if feed.succeeded_at is None:
        return NOT_OFFERED_RETRY
    return min(max(feed.interval, (now - feed.succeeded_at).total_seconds()), NOT_OFFERED_RETRY)


def backoff(interval: int, failures: int) -> float:
    """Doubles up to a cap, with jitter so that feeds which failed together do not retry together."""
    longest = max(interval, MAX_BACKOFF)
    return float(min(interval * 2 ** min(failures - 1, 16), longest)) * random.uniform(1, 1.25)


def _release(leased: QuerySet[Feed], began: datetime, due_at: datetime, **outcome: Any) -> bool:
    # Another feed's Retry-After may have put this one off meanwhile.
    due_at = max(due_at, leased.values_list("due_at", flat=True).first() or due_at)
    outcome = {"duration": (timezone.now() - began).total_seconds(), "last_progress": None, **outcome}
    return bool(leased.update(lease="", leased_until=None, dispatched_at=None, due_at=due_at, **outcome))


def _save_facts(provider: Provider, facts: Mapping[str, Any]) -> bool:
    """Merged key by key, since the provider's feeds learn things in parallel."""
    if facts:
        row = Provider.objects.filter(pk=provider.pk)
        row.update(facts={**row.values_list("facts", flat=True).get(), **storable(encodable(dict(facts)))})
    return bool(facts)
