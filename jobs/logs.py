"""Job logs. They are fetched on demand, held briefly in this process, and never stored."""

import logging
import threading
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import TLRUCache, cached

from fleet.db import release_connection
from fleet.permissions import Actor, logs_open_to_leads
from fleet.polling.engine import online_adapter
from fleet.providers.errors import Cause, Message, ProviderError, told
from fleet.providers.registry import kinds
from fleet.providers.utils.text import clean, screen_lines
from jobs.models import Job
from jobs.sync.linking import backing_jobs

logger = logging.getLogger(__name__)

TAIL_BYTES = 256 * 2**10
DOWNLOAD_BYTES = 8 * 2**20
FETCH_SECONDS = 10
KEEP_LIVE, KEEP_ENDED = 3, 30  # seconds
MAX_CACHED = 300
NOT_YOURS = "Only its owner and operators can read it."
BUSY = "Other logs are slow to arrive. Try again shortly."

FETCHES = threading.BoundedSemaphore(2)  # a provider that hangs must not take all the web server's threads


@dataclass(frozen=True)
class Log:
    lines: list[str]
    cut: bool = False
    part: str = ""
    parts: tuple[str, ...] = ()
    error: str = ""  # it may be a `Message`
    transient: bool = False  # the error may be gone at the next try


def may_read_log(actor: Actor, job: Job) -> bool:
    if actor.is_operator or actor.owns(job):
        return True
    # A server's log is that of the job that it runs as, whose provider has to allow it too.
    return actor.may_see_inside(job) and logs_open_to_leads(backing_jobs([job])[job.pk].provider)


def why_not_theirs(actor: Actor, job: Job) -> str:
    return (
        f"{NOT_YOURS} An admin can let leads read logs on this provider." if actor.is_entrusted_with(job) else NOT_YOURS
    )


def why_no_log(actor: Actor, job: Job, work: Job) -> str:
    """`work` is the job that has the log: itself, or the pod that a server runs as."""
    provider = work.provider
    if provider.archived_at or provider.paused or provider.kind not in kinds():
        return provider.why_no_actions
    why_not = told(provider.offline_adapter().why_no_log(work.as_report()), admin=actor.is_admin)
    return why_not or ("" if may_read_log(actor, job) else why_not_theirs(actor, job))


class _TailKey(NamedTuple):
    job: int
    attempt: str
    ended: bool
    part: str
    max_bytes: int


def _tail_key(work: Job, part: str, max_bytes: int) -> _TailKey:
    return _TailKey(work.pk, work.attempt, work.ended, part, max_bytes)


def _expiry(key: _TailKey, log: Log, now: float) -> float:
    return now + (KEEP_ENDED if key.ended and not log.transient else KEEP_LIVE)


# Not in Django's cache, which a site could point at a disk or at Redis.
cached_tails: TLRUCache[_TailKey, Log] = TLRUCache(MAX_CACHED, _expiry)
_tails_lock = threading.Condition()


def read_log(work: Job, part: str, max_bytes: int = TAIL_BYTES) -> Log:
    """Simultaneous readers of one tail cause one call to the provider. Downloads are too large to cache."""
    with _tails_lock:
        if log := cached_tails.get(_tail_key(work, part, max_bytes)):
            return log
    # A reader who waits for another's call holds a slot too, so that the waiting threads are bounded.
    if not FETCHES.acquire(timeout=1):
        return Log([], error=BUSY, transient=True)
    try:
        return _fetch_tail(work, part, max_bytes) if max_bytes <= TAIL_BYTES else _fetch(work, part, max_bytes)
    finally:
        FETCHES.release()


@cached(cached_tails, _tail_key, condition=_tails_lock)
def _fetch_tail(work: Job, part: str, max_bytes: int) -> Log:
    return _fetch(work, part, max_bytes)


def _fetch(work: Job, part: str, max_bytes: int) -> Log:
    try:
        adapter = online_adapter(work.provider, FETCH_SECONDS)
        release_connection()
        tail = adapter.read_log(work.as_report(), part, max_bytes)
    except ProviderError as error:
        return _failure(error)
    except Exception as error:
        logger.exception("Reading the log of job %s failed", work.pk)
        return _failure(ProviderError(Cause.INTERNAL, f"The web server's log has the {type(error).__name__}."))
    cut = tail.cut or len(tail.text) > max_bytes
    return Log(screen_lines(tail.text[-max_bytes:]), cut, clean(tail.part), tuple(map(clean, tail.parts)))


def _failure(error: ProviderError) -> Log:
    why = Message(clean(error.explanation, 500), clean(error.explanation.detail, 500))
    return Log([], error=why, transient=error.cause is not Cause.NOT_FOUND)
