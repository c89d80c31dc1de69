"""The checks of `gpudeck doctor`. They change nothing, and each problem comes with its fix."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import kombu
from django.conf import settings
from django.db import Error, connection
from django.db.migrations.executor import MigrationExecutor
from django.db.models import F, Max
from django.utils import timezone

from dashboard.accounts.models import LAPSE_GRACE, SetupLink, User
from dashboard.alerts.notifications import why_unreachable
from dashboard.ops import heartbeats, keys, upgrades
from dashboard.runtime import processes
from fleet import config, encryption
from fleet.db import dialect
from fleet.models import Feed
from fleet.polling.freshness import Freshness, freshness
from fleet.providers.errors import ProviderError
from fleet.providers.registry import plug_in_problems
from fleet.providers.utils.text import clean, duration
from jobs.models import Job

MAX_HOST_CLOCK_SKEW = 5  # seconds between gpudeck's own hosts
MAX_PROVIDER_CLOCK_LEAD = timedelta(minutes=2)  # a job can be submitted while a poll is under way
LOW_DISK = 2**30
PROCESS_NAMES = {"web": "web server", **{queue: f"worker for {queue}" for queue in heartbeats.QUEUES}}


@dataclass(frozen=True)
class Check:
    subject: str
    level: Literal["ok", "warning", "error"]
    text: str
    fix: str = ""


def run_checks() -> Iterator[Check]:
    yield (database := _database())
    yield _disk()
    yield _broker()
    for problem in plug_in_problems():
        yield Check("plug-in", "error", clean(problem, 1000), "Upgrade or uninstall its package, and restart gpudeck.")
    runs = processes.runs(settings.HOME)
    yield from (dying := list(_repeated_deaths(runs)))
    if database.level == "error":
        yield Check("others", "warning", "Beat, the workers, the clock and the providers were not checked.")
        return
    statuses = heartbeats.statuses()
    reported = {check.subject for check in dying if check.level == "error"}
    yield from (_process(status, runs) for status in statuses if status.name not in reported)
    yield from list(_clocks(statuses)) or [Check("clock", "ok", "No two clocks disagree.")]
    yield _key()
    if SetupLink.needed():
        yield Check("people", "warning", "There is no admin.", "Run: gpudeck user add NAME --role admin")
    yield from _lapsing_tokens()
    if not (sources := freshness()):
        yield Check("providers", "warning", "There is none.", "Add one on /providers/, or with: gpudeck apply FILE")
    with ThreadPoolExecutor(32) as pool:
        for checks in pool.map(_provider_checks, sources):
            yield from checks


def _database() -> Check:
    try:
        applied = upgrades.applied_migrations()
        executor = MigrationExecutor(connection)
        pending = executor.migration_plan(executor.loader.graph.leaf_nodes())
        dialect().check_health()
    except Error as error:
        fix = "Check DATABASE_URL, and that the server is running and takes connections from this host."
        if not dialect().is_server:
            fix = "If it is damaged: stop gpudeck, move gpudeck.sqlite3* out of GPUDECK_HOME, and restore a backup."
        return Check("database", "error", f"It cannot be used: {clean(' '.join(str(error).split()), 400)}", fix)
    if later := upgrades.from_later_releases(applied):
        text = f"A newer release of gpudeck has migrated it ({later[0]})."
        return Check("database", "error", text, "Upgrade gpudeck, or restore a backup from before the upgrade.")
    if pending:
        text = f"It is from an earlier release. Migrations to apply: {len(pending)}."
        return Check("database", "error", text, "Make a backup, then restart gpudeck, which migrates it.")
    version = ".".join(map(str, connection.get_database_version()))
    return Check("database", "ok", f"{connection.display_name} {version}, fully migrated.")


def _disk() -> Check:
    free = shutil.disk_usage(settings.HOME).free
    text = f"{free / 2**30:,.1f} GiB is free for {settings.HOME}."
    fix = "Free some space, or lower GPUDECK_METRICS_RAW_HOURS and GPUDECK_RETENTION_DAYS."
    return Check("disk", "warning", text, fix) if free < LOW_DISK else Check("disk", "ok", text)


def _broker() -> Check:
    if settings.REDIS_URL:
        return _redis()
    folder = settings.HOME / "broker"
    for path in (folder, *(folder / queue for queue in heartbeats.QUEUES)):
        if path.exists() and not (path.is_dir() and os.access(path, os.W_OK)):
            return Check("broker", "error", f"{path} is not a writable folder.", "Delete it: it holds nothing lasting.")
    return Check("broker", "ok", f"Files in {folder}.")


def _redis() -> Check:
    """It connects as the workers do."""
    tls = settings.CELERY_BROKER_USE_SSL
    options = {"max_retries": 0, "socket_connect_timeout": 3, "socket_timeout": 3}
    try:
        with kombu.Connection(settings.REDIS_URL, ssl=tls, transport_options=options) as broker:
            client = broker.default_channel.client  # type: ignore[attr-defined]
            client.set("gpudeck-doctor", "", ex=1)  # a ping would pass on a replica, or with memory full
    except ImportError as error:
        return Check(
            "broker", "error", f"Redis cannot be used: {error}.", "Install gpudeck again, with its dependencies."
        )
    except Exception as error:  # kombu's, redis-py's, and a TypeError for an option that they do not know
        fix = "Check REDIS_URL, and that Redis is running and takes connections from this host."
        if tls:
            fix += " If your own authority issued its certificate, add ?ssl_ca_certs=PATH."
        return Check("broker", "error", f"Redis cannot be used: {clean(str(error))}", fix)
    if tls and not tls["ssl_check_hostname"]:
        fix = "Take ssl_cert_reqs and ssl_check_hostname out of REDIS_URL. ssl_ca_certs=PATH names your own authority."
        return Check("broker", "warning", "Redis answers, but its identity is not checked.", fix)
    return Check("broker", "ok", "Redis answers.")


def _repeated_deaths(runs: list[processes.Run]) -> Iterator[Check]:
    for process in sorted({run.process for run in runs}):
        own = [run for run in runs if run.process == process]
        deaths = [run for run in own if not run.running and run.age <= processes.RECENT_SECONDS]
        if len(deaths) < processes.DEATHS:
            continue
        often = f"{len(deaths)} times in the last {duration(processes.RECENT_SECONDS)}"
        name, fix = PROCESS_NAMES.get(process, process), "Its log has the details. Correct the cause."
        if any(run.running and run.ready for run in own):
            yield Check(name, "warning", f"It runs now, but has died {often}. {_last_error(deaths[-1])}", fix)
        else:
            yield Check(name, "error", f"It keeps dying: {often}. {_last_error(deaths[-1])}", fix)


def _last_error(run: processes.Run) -> str:
    return f"Its last error: {run.error}" if run.error else "It left no error, as when it is killed for lack of memory."


def _process(status: heartbeats.Status, runs: list[processes.Run]) -> Check:
    seen = (
        "Never heard from." if status.age is None else f"Last heard from {duration(status.age)} ago, on {status.host}."
    )
    if status.alive:
        return Check(status.name, "ok", seen)
    if status.alive is None:
        return Check(status.name, "warning", "Not known: it answers only when beat asks.")
    own = [run for run in runs if run.process == status.process]
    died = f" It died on this host. {_last_error(own[-1])}" if own and not any(run.running for run in own) else ""
    if status.process == heartbeats.BEAT:
        return Check(status.name, "error", f"{seen} Nothing is polled.{died}", "Start 'gpudeck up', or 'gpudeck beat'.")
    fix = f"Start 'gpudeck worker --queue {status.process}', with the same REDIS_URL and DATABASE_URL as beat."
    return Check(status.name, "error", seen + died, fix)


def _clocks(statuses: list[heartbeats.Status]) -> Iterator[Check]:
    fix = "Keep every host's time with NTP. See: timedatectl status"
    ahead = {}
    if dialect().is_server:  # with SQLite there is one host, and so one clock
        ahead = {status.host: status.clock_ahead for status in statuses if status.alive}
        theirs = dialect().clock()
        ahead["this host"] = (timezone.now() - theirs).total_seconds()
    for host, seconds in ahead.items():
        if abs(seconds) > MAX_HOST_CLOCK_SKEW:
            how = f"{duration(abs(seconds))} {'ahead of' if seconds > 0 else 'behind'}"
            yield Check("clock", "error", f"The clock of {host} is {how} the database's.", fix)
    newest = Feed.objects.aggregate(at=Max("succeeded_at"))["at"]
    if newest and (seconds := (newest - timezone.now()).total_seconds()) > MAX_HOST_CLOCK_SKEW:
        yield Check("clock", "error", f"The last poll is dated {duration(seconds)} in the future.", fix)
    early = Job.objects.filter(listed=True, submitted_at__gt=F("observed_at") + MAX_PROVIDER_CLOCK_LEAD)
    for name, lead in early.values_list("provider__name").annotate(lead=Max(F("submitted_at") - F("observed_at"))):
        yield Check("clock", "warning", f"The clock of {name} is {duration(lead.total_seconds())} or more ahead.", fix)


def _key() -> Check:
    if lost := keys.unreadable():
        fix = "Enter them again on their Edit pages, or set GPUDECK_OLD_ENCRYPTION_KEY to the key that encrypted them."
        return Check("key", "error", f"It does not open the credentials of: {', '.join(lost)}.", fix)
    if any(value.key != encryption.keys()[0] for value in keys.encrypted_values()):
        return Check("key", "warning", "Some credentials still need an earlier key.", "Run: gpudeck key rotate")
    if (path := encryption.key_file()) and path.stat().st_mode & 0o007:
        return Check("key", "warning", "Every user of this host may read it.", f"Run: chmod 600 {path}")
    return Check("key", "ok", "It opens all stored credentials.")


def _lapsing_tokens() -> Iterator[Check]:
    people = User.objects.filter(uses_sso=True, sso_refused=False, is_active=True).order_by("username")
    soon = timezone.now() + LAPSE_GRACE
    names = [
        person.username
        for person in people.prefetch_related("tokens")
        if why_unreachable(person)
        and any(
            token.status == "active" and token.lapses_at and token.lapses_at <= soon for token in person.tokens.all()
        )
    ]
    if names:
        text = f"Mail cannot reach these people, whose API tokens lapse within {LAPSE_GRACE.days} days: "
        yield Check("tokens", "warning", clean(f"{text}{', '.join(names)}.", 2000), "Ask them to sign in.")


def _provider_checks(source: Freshness) -> list[Check]:
    provider, subject = source.provider, f"provider {source.provider}"
    if provider.paused:
        return [Check(subject, "warning", "It is paused, so it was not tested.", "Resume it on /providers/.")]
    fix = "Correct it on /providers/, or in its file and then: gpudeck apply --test FILE"
    try:
        values = {**provider.settings, **encryption.decrypt(provider.secrets)}
        findings = config.test_connection(provider.adapter_class, values)
    except ProviderError as error:
        return [Check(subject, "error", clean(str(error), 1000), fix)]
    checks = [Check(subject, f.level, clean(f.text, 1000), fix if f.level == "error" else "") for f in findings]
    if any(check.level == "error" for check in checks):
        return checks
    for feed in source.feeds:
        if feed.failures:  # the workers may lack a variable, a file or a route that this process has
            text = f"Its feed '{feed.name}' fails: {clean(feed.error, 1000)}"
            again = f"If 'gpudeck poll {provider}' works here, compare this environment with the workers'."
            checks.append(Check(subject, "error" if feed.essential else "warning", text, again))
    if source.stale and not source.error:
        checks.append(Check(subject, "warning", source.why_stale))
    if provider.token_expiring and not provider.token_expired:
        text = f"Its token expires at {provider.token_expires_at:%Y-%m-%d %H:%M} UTC."
        checks.append(Check(subject, "warning", text, "Renew it."))
    return checks or [Check(subject, "ok", "It answers.")]
