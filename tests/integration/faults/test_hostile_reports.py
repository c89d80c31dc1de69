"""Each hostile value in every field of every kind of report, one field to a record, beside a sound record."""

from datetime import datetime
from enum import Enum
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
import pytest

from fleet.models import Feed, Machine, Node, ProjectSource, Quota
from fleet.polling import engine
from fleet.providers import reports
from fleet.providers.base import Ability, Evidence
from fleet.providers.registry import kinds
from jobs.models import Attempt, GpuUse, Job
from jobs.queue.worker import update_outlook
from tests.integration.faults.hostile import DATES, FRACTIONS, TEXTS, WHOLE_NUMBERS, assert_everything_shows
from tests.support.scripted import ago, batch

pytestmark = pytest.mark.both_databases  # each refuses other values

VALUES = TEXTS | WHOLE_NUMBERS | FRACTIONS | DATES
FEEDS = {
    reports.JobListing: "jobs",
    reports.JobUpdates: "jobs",
    reports.JobHistory: "jobs",
    reports.NodeListing: "nodes",
    reports.QuotaListing: "quotas",
    reports.ProjectListing: "projects",
    reports.MetricsHistory: "metrics",
    reports.Metrics: "metrics",
    reports.JobMetrics: "metrics",
}
NAMES = ("native_id", "name", "key", "node", "source")


def plain(hint):
    return get_args(hint)[0] if get_origin(hint) is UnionType else hint


def is_struct(kind):
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def places(kind, suits):
    """The path of each field below `kind` whose type suits the value."""
    kind = plain(kind)
    if is_struct(kind):
        return [(name, *rest) for name, hint in get_type_hints(kind).items() for rest in places(hint, suits)]
    if get_origin(kind) is Literal:
        return []
    if get_origin(kind):
        return places(get_args(kind)[-1 if get_origin(kind) is dict else 0], suits)
    return [()] if kind is suits or (kind is Any and suits is not datetime) else []


def build(kind, name, path=None, value=None, field=""):
    """A value of that type with every field filled, and with `value` at the path."""
    kind = plain(kind)
    if is_struct(kind):
        fields = get_type_hints(kind).items()
        return kind(**{f: build(h, name, path[1:] if path and path[0] == f else None, value, f) for f, h in fields})
    if get_origin(kind) is Literal:
        return get_args(kind)[0]
    if get_origin(kind) is dict:
        key, item = get_args(kind)
        return {value if path == () and type(value) is key else build(key, name): build(item, name, path, value)}
    if get_origin(kind):
        return get_origin(kind)([build(get_args(kind)[0], name, path, value)])
    if path == ():
        return value
    if kind is reports.JobState:
        return kind.RUNNING
    if isinstance(kind, type) and issubclass(kind, Enum):
        return next(iter(kind))
    if kind is datetime:
        return ago(5 if field == "at" else 60).replace(microsecond=0)
    return {int: 1, float: 2.0, bool: field in ("listed", "complete")}.get(kind, name if field in NAMES else "text")


def hostile_report(kind, value, prefix):
    """Each list holds a sound item, then one for each field that can hold the value."""
    lists = {}
    for field, hint in get_type_hints(kind).items():
        if get_origin(hint) in (list, set):
            [item] = get_args(hint)
            spoiled = [build(item, f"{prefix}{n}", path, value) for n, path in enumerate(places(item, type(value)))]
            lists[field] = get_origin(hint)([build(item, f"{prefix}-sound"), *spoiled])
    return kind(**lists)


@pytest.fixture
def deliver(script, monkeypatch):
    feed = Feed.objects.get(name="jobs")
    for name in ("nodes", "projects"):
        Feed.objects.create(provider=feed.provider, name=name, interval=100, due_at=feed.due_at)

    def run(report):
        monkeypatch.setattr(kinds()["scripted"], "fetch", lambda adapter, name: report)
        polled = Feed.objects.get(name=FEEDS.get(type(report), "jobs"))
        engine.poll(polled.pk, force=True)
        polled.refresh_from_db()
        assert polled.error == "", type(report)
        return polled.notices

    return run


def test_every_kind_of_report_is_covered():
    from fleet.polling.engine import _stores

    assert set(_stores) == {*FEEDS, reports.Priorities, reports.Report}


@pytest.mark.parametrize("case", VALUES)
def test_no_value_fails_a_feed_or_a_page(case, deliver, api, browse):
    value = VALUES[case]
    for kind in FEEDS:
        report = hostile_report(kind, value, "j" if kind is reports.JobMetrics else kind.__name__.lower())
        if kind is reports.JobHistory:
            report.jobs = [msgspec.structs.replace(job, state=job.state.FAILED, listed=False) for job in report.jobs]
        if kind is reports.JobMetrics:
            deliver(reports.JobUpdates(jobs=[batch(reading.native_id) for reading in report.readings]))
        notices = deliver(report)
        dated = case in DATES and kind is not reports.ProjectListing  # which has no dates
        assert not dated or any("cannot be right" in notice for notice in notices), kind
    assert Job.objects.filter(native_id__endswith="-sound").count() == 4
    assert Node.objects.filter(name="nodelisting-sound", cpus_total=1).exists()
    assert Quota.objects.filter(key="quotalisting-sound", used=2).exists()
    assert ProjectSource.objects.get(name="projectlisting-sound").members == ["text"]
    assert Machine.objects.get(key="metrics-sound").util_now == 2
    assert GpuUse.objects.filter(attempt__job__native_id="j-sound").exists()
    assert_everything_shows(api, browse("admin"))


@pytest.mark.parametrize("case", ["nul", "surrogate", "megabyte", "giant", "nan", "first"])
def test_the_page_of_a_job_and_a_node_with_it_in_every_field(case, deliver, api, browse):
    def spoiled(item):
        record = build(item, "one")
        for field in {path[0] for path in places(item, type(VALUES[case]))}:
            path = next(path for path in places(item, type(VALUES[case])) if path[0] == field)
            setattr(record, field, getattr(build(item, "one", path, VALUES[case]), field))
        return record

    deliver(reports.JobListing(jobs=[spoiled(reports.JobReport)]))
    deliver(reports.NodeListing(nodes=[spoiled(reports.NodeReport)]))
    deliver(reports.Metrics(readings=[spoiled(reports.NodeReading)]))
    assert Job.objects.get().state == "running"
    assert_everything_shows(api, browse("admin"))


@pytest.mark.parametrize("case", VALUES)
def test_no_value_fails_the_queue(case, deliver, api, browse):
    value, cause = VALUES[case], reports.WaitCause.PRIORITY
    nodes = hostile_report(reports.NodeListing, value, "n")
    spoiled = [build(reports.Waiting, "w", path, value) for path in places(reports.Waiting, type(value))]
    waits = [reports.Waiting(cause=cause), *(msgspec.structs.replace(wait, cause=cause) for wait in spoiled)]
    jobs = [batch(f"w{n}", "queued", gpus=1, time_limit=60, waiting=wait) for n, wait in enumerate(waits)]
    deliver(nodes)
    deliver(reports.JobListing(jobs=jobs, order=["w0", value if isinstance(value, str) else "w1"]))
    if not isinstance(value, datetime):
        name, points = (value, 1.0) if isinstance(value, str) else ("age", value)
        deliver(reports.Priorities(parts={"w0": {name: points}, name: {}}, weights={name: points}))
    update_outlook(Job.objects.first().provider)
    assert api.get(f"jobs/{api.job('w0')['id']}")["blocker"]["place"] == 1
    assert_everything_shows(api, browse("admin"), each=len(jobs))


def test_an_impossible_value_becomes_unknown_and_is_named(deliver, api):
    notices = deliver(reports.JobListing(jobs=[batch("b1", gpus=2**40, deadline=DATES["last"], time_limit=60)]))
    assert notices == ["Left out values that cannot be right: gpus of b1, deadline of b1."]
    assert [api.job("b1")[name] for name in ("gpus", "deadline", "time_limit_minutes")] == [None, None, 60]


def test_such_a_job_can_be_stopped_and_its_outcome_stored(script, poll, api, work, monkeypatch):
    odd = {"owner": TEXTS["surrogate"], "gpus": 2**70, "deadline": DATES["last"], "submitted_at": ago(900)}
    script.jobs, script.abilities = [batch("b1", **odd), batch("b2", **odd)], {"stop": Ability()}
    script.evidence = lambda expect: Evidence(True, TEXTS["nul"], jobs=[batch("b1", "stopped", **odd)])
    poll("jobs")
    assert work(api.ask("b1", "stop")).state == "confirmed"
    monkeypatch.setattr(kinds()["scripted"], "outcome", lambda *_: [batch("b2", "failed", listed=False, **odd)])
    script.jobs = []
    poll("jobs")
    assert list(Attempt.objects.order_by("pk").values_list("outcome", flat=True)) == ["stopped", "failed"]
