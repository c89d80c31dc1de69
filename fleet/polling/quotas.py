"""Writing what changed about quotas, and keeping the trail of use that forecasts come from."""

from collections.abc import Sequence
from datetime import datetime

from fleet.db import chunks, fingerprint, finite, save_all, storable
from fleet.models import ChangeCounter, Provider, Quota
from fleet.polling.stores import Poll, Writer
from fleet.providers.reports import QuotaListing, QuotaReport
from fleet.providers.utils.text import clean, clean_details

TRAIL_STEP = 3600
TRAIL_SECONDS = 3 * 86400


def prepare_listing(poll: Poll, listing: QuotaListing) -> Writer:
    def write() -> None:
        changed = store_quotas(poll.provider, listing.quotas, poll.observed_at, poll.feed.name)
        if listing.complete:
            present = {clean(quota.key) for quota in listing.quotas} | listing.unreadable
            ours = poll.provider.quotas.filter(feed=poll.feed.name, observed_at__lte=poll.observed_at)
            for ids in chunks([pk for pk, key in ours.values_list("pk", "key") if key not in present]):
                changed |= bool(Quota.objects.filter(pk__in=ids).delete()[0])
        if changed:
            ChangeCounter.bump("quotas")

    return write


def store_quotas(provider: Provider, reports: Sequence[QuotaReport], observed_at: datetime, feed: str = "") -> bool:
    known = dict(provider.quotas.values_list("key", "fingerprint"))
    by_key = {clean(report.key): report for report in reports}
    changed = [key for key, report in by_key.items() if known.get(key) != fingerprint(report)]
    for keys in chunks(changed):
        stored = {quota.key: quota for quota in provider.quotas.filter(key__in=keys)}
        quotas = [stored.get(key) or Quota(provider=provider, key=key, observed_at=observed_at) for key in keys]
        quotas = [quota for quota in quotas if quota.observed_at <= observed_at]
        for quota in quotas:
            quota.feed = feed or quota.feed
            _apply(quota, by_key[quota.key], observed_at)
        save_all(Quota, quotas)
    return bool(changed)


def _apply(quota: Quota, report: QuotaReport, observed_at: datetime) -> None:
    before = quota.spent
    for name in ("subject", "scope", "title", "unit", "window", "project"):
        setattr(quota, name, clean(getattr(report, name)))
    for name in ("limit", "used", "reserved", "remaining", "fair_share"):
        setattr(quota, name, finite(getattr(report, name)))
    quota.limit = None if report.unlimited else quota.limit
    quota.unlimited, quota.accumulates, quota.resets_at = report.unlimited, report.accumulates, report.resets_at
    quota.members = [clean(name) for name in report.members]
    quota.details, quota.ref = clean_details(report.details), storable(report.ref)
    quota.fingerprint, quota.observed_at = fingerprint(report), observed_at
    if report.accumulates and not report.falls:
        _extend_trail(quota, before, int(observed_at.timestamp()))
    else:
        quota.trail = []


def _extend_trail(quota: Quota, before: float | None, now: int) -> None:
    if quota.spent is None:
        quota.trail = []
        return
    # A reset or a top-up is no use: the trail moves with it, so that only growth counts towards the rate.
    drop = max(0.0, before - quota.spent) if before is not None else 0.0
    trail = [[at, spent - drop] for at, spent in quota.trail]
    old = [point for point in trail if point[0] < now - TRAIL_SECONDS]
    trail = [[now - TRAIL_SECONDS, point[1]] for point in old[-1:]] + trail[len(old) :]
    if not trail or now - trail[-1][0] >= TRAIL_STEP:
        trail.append([now, quota.spent])
    quota.trail = trail
