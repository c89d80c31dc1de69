"""Telling that a provider's record is already stored, without making its report.

A process remembers only which fingerprint each record's report had, which stays true whatever happens afterwards.
Whether a job's row has that fingerprint is read from the database in every poll. So another worker, an action or a
failed store cannot mislead it, and forgetting everything costs only time.
"""

import contextlib
from collections.abc import Callable
from functools import lru_cache

import msgspec

from fleet import leases
from fleet.providers.memory import Sieve
from fleet.providers.reports import JobReport
from fleet.rows import fingerprint
from jobs.models import Job

_encode = msgspec.json.Encoder().encode


class _Seen:
    def __init__(self) -> None:
        self.latest: dict[int, int] = {}  # from the hash of a record to the fingerprint of its report


@lru_cache(maxsize=256)
def _seen_of(provider_id: int) -> _Seen:
    return _Seen()


class StoredSieve(Sieve):
    def __init__(self, provider_id: int) -> None:
        super().__init__()
        listed = Job.objects.filter(provider_id=provider_id, listed=True)
        self._stored = dict(listed.values_list("native_id", "fingerprint"))
        leases.release_connection()
        seen = _seen_of(provider_id)
        self._now: dict[int, int] = {}
        self._before, seen.latest = seen.latest, self._now  # so that only one listing's records are kept

    def report(self, native_id: str, read: Callable[..., JobReport], *record: object) -> JobReport | None:
        key = hash((read, _encode(record)))
        known = self._before.get(key)
        if known is not None and known == self._stored.get(native_id):
            self._now[key] = known
            self.unchanged.add(native_id)
            return None
        report = read(*record)
        with contextlib.suppress(UnicodeError, OverflowError):  # the engine has yet to mend it
            self._now[key] = fingerprint(report)
        return report
