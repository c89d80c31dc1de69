"""The routes for monitoring: /healthz, /readyz and /metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.db import Error
from django.db.models import BigIntegerField, Count, F, Sum
from django.db.models.functions import Cast, Coalesce
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.views.decorators.http import require_safe

from dashboard.api.auth import TokenAuth, token_notice, with_token_notice
from dashboard.ops import heartbeats, upgrades
from fleet import capacity
from fleet.models import Action, ActionState, Fault, Node, Severity
from fleet.polling.freshness import Freshness, freshness
from fleet.providers.reports import LIVE_STATES, GpuState
from jobs.actions import JobTargets
from jobs.filters import workloads
from jobs.models import Job

Samples = Mapping[Any, float | None]  # by label value, or by a tuple of them

READINESS = {True: "ok", False: "not answering", None: "unknown"}


def answer_liveness(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Middleware, ahead of those that would look a session cookie up in the database."""
    return lambda request: healthz(request) if request.path_info == "/healthz" else get_response(request)


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    return _lines(200, "ok")


@login_not_required
@require_safe
def readyz(request: HttpRequest) -> HttpResponse:
    """Open to anyone, so it names no host and no error."""
    try:
        processes = heartbeats.statuses()
    except Error:
        return _lines(503, f"database: {READINESS[False]}")
    status = 200 if all(item.alive for item in processes) else 503
    return _lines(status, "database: ok", *(f"{item.name}: {READINESS[item.alive]}" for item in processes))


@login_not_required
@require_safe
@with_token_notice
def metrics(request: HttpRequest) -> HttpResponse:
    if not TokenAuth()(request):
        how = "Send 'Authorization: Bearer TOKEN' with an API token. See: gpudeck token add --help"
        refusal = _lines(401, token_notice(request) or how)
        refusal["WWW-Authenticate"] = "Bearer"
        return refusal
    return HttpResponse(_exposition(), content_type="text/plain; version=0.0.4; charset=utf-8")


def _lines(status: int, *lines: str) -> HttpResponse:
    response = HttpResponse("".join(f"{line}\n" for line in lines), status=status, content_type="text/plain")
    response._has_been_logged = True  # type: ignore[attr-defined]  # or Django logs each 503 of a probe as an error
    return response


def _exposition() -> str:
    """gpudeck's own figures in Prometheus's text format. What is unknown has no sample. No label names a person."""
    sources = freshness()
    return "".join([*_fleet(sources), *_jobs(sources), *_feeds(sources), *_actions(), *_processes()])


def _gauge(name: str, meaning: str, labels: str, samples: Samples) -> str:
    lines = [f"# HELP gpudeck_{name} {meaning}", f"# TYPE gpudeck_{name} gauge"]
    for key, value in sorted(samples.items()):
        if value is not None:
            pairs = zip(labels.split(), key if isinstance(key, tuple) else (key,), strict=True)
            written = ",".join(f'{label}="{_escaped(text)}"' for label, text in pairs)
            lines.append(f"gpudeck_{name}{{{written}}} {round(value, 3) if isinstance(value, float) else int(value)}")
    return "".join(f"{line}\n" for line in lines)


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _fleet(sources: list[Freshness]) -> Iterator[str]:
    nodes = list(Node.objects.current().defer("details", "ref").prefetch_related("provider"))
    stale = {item.provider.pk for item in sources if item.stale}
    gpus = {
        (site, pool.model, state): pool.states[state]
        for site in {node.provider.site for node in nodes}
        for pool in capacity.pools([node for node in nodes if node.provider.site == site], stale, str.lower)
        for state in GpuState
    }
    yield _gauge("gpus", "GPUs. Those that were free when their data went stale are unknown.", "site model state", gpus)
    yield _gauge("nodes", "Nodes, as last seen.", "site state", Counter((n.provider.site, n.state) for n in nodes))
    faults = Fault.objects.filter(ended_at=None).values_list("severity").annotate(Count("pk"))
    measured = any(item.measures for item in sources)
    none = dict.fromkeys((Severity.FAULT, Severity.WARNING) if measured else (), 0)
    yield _gauge("gpu_faults", "Open GPU faults.", "severity", {**none, **dict(faults)})


def _jobs(sources: list[Freshness]) -> Iterator[str]:
    names = {item.provider.pk: item.provider.name for item in sources}
    polled = [item for item in sources if any(feed.name == "jobs" and feed.succeeded_at for feed in item.feeds)]
    counts: dict[tuple[str, str], int] = {(item.provider.name, state): 0 for item in polled for state in LIVE_STATES}
    gpus: dict[tuple[str, str], int | None] = dict(counts)
    tasks = Cast(Coalesce("tasks", 1), BigIntegerField())
    live = workloads(Job.objects.filter(state__in=LIVE_STATES, provider__in=names)).values_list("provider", "state")
    for provider, state, count, held in live.annotate(count=Sum(tasks), held=Sum(tasks * F("gpus"))):
        counts[names[provider], state], gpus[names[provider], state] = count, held
    yield _gauge(
        "jobs", "Jobs that have not ended, as last seen. Each task of an array is one.", "provider state", counts
    )
    yield _gauge("job_gpus", "GPUs that those jobs hold or wait for, where that is known.", "provider state", gpus)


def _feeds(sources: list[Freshness]) -> Iterator[str]:
    now = timezone.now()
    providers = {item.provider.name: item for item in sources}
    stale = {name: item.stale for name, item in providers.items()}
    yield _gauge("provider_stale", "1 if the provider's data is out of date.", "provider", stale)
    paused = {name: item.provider.paused for name, item in providers.items()}
    yield _gauge("provider_paused", "1 if an admin has paused the provider.", "provider", paused)
    expiry = {name: at.timestamp() for name, item in providers.items() if (at := item.provider.token_expires_at)}
    yield _gauge("provider_token_expiry_timestamp_seconds", "When its token expires.", "provider", expiry)
    feeds = {
        (name, feed.name): feed
        for name, item in providers.items()
        for feed in item.feeds
        if feed.offered and not feed.resting
    }
    ages = {key: max(0, (now - feed.succeeded_at).total_seconds()) for key, feed in feeds.items() if feed.succeeded_at}
    yield _gauge("feed_age_seconds", "The age of the feed's last good data.", "provider feed", ages)
    for name, field, meaning in (
        ("feed_duration_seconds", "duration", "How long its last poll took."),
        ("feed_interval_seconds", "interval", "How often it is polled."),
        ("feed_failures", "failures", "Polls that have failed in a row."),
        ("feed_stale", "stale", "1 if its data is out of date."),
    ):
        yield _gauge(name, meaning, "provider feed", {key: getattr(feed, field) for key, feed in feeds.items()})


def _actions() -> Iterator[str]:
    counted = {
        (verb, state): n for verb, state, n in Action.objects.values_list("verb", "state").annotate(n=Count("pk"))
    }
    # Zeros, so that the first failure shows as a rise.
    verbs = {verb for verb, _ in counted} | {verb.name for verb in JobTargets.verbs}
    zeros = {(verb, state): 0 for verb in verbs for state in ActionState.values}
    yield _gauge("actions", "Stored actions, by outcome.", "verb state", zeros | counted)


def _processes() -> Iterator[str]:
    processes = heartbeats.statuses()
    alive = {item.process: item.alive for item in processes}
    yield _gauge("process_up", "1 if beat, or a worker for the queue, is answering.", "process", alive)
    ages = {item.process: item.age for item in processes}
    yield _gauge("heartbeat_age_seconds", "The age of its last sign of life.", "process", ages)
    yield _gauge("build_info", "The release that is running.", "version", {upgrades.release(): 1})
