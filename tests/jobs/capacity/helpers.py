"""A cluster whose polls and jobs come at chosen hours of March 2026."""

from datetime import date

from fleet.providers.reports import JobKind
from jobs.capacity.report import report
from jobs.capacity.scope import Scope
from jobs.sync.ingest import store_jobs
from tests.support.node_polls import at, node, ran, see


def days(first=1, last=5, **names):
    return Scope(date(2026, 3, first), date(2026, 3, last), **names)


def total(*period, **names):
    return report(days(*period, **names), "model").total.figures


def column(name, by="model", *period, **names):
    return {line.key: getattr(line.figures, name) for line in report(days(*period, **names), by).lines}


def steady(provider, *nodes, since=0):
    for hour in (since, 100):
        see(provider, hour, *nodes or [node()])


def job(number, since, until, *, model="a100", partition="", **gpus_by_node):
    record = ran(number, since, until, "succeeded", **gpus_by_node)
    record.gpu_model, record.partition = model, partition
    return record


def list_jobs(provider, *jobs, hour=100):
    """A good poll of the jobs feed."""
    store_jobs(provider, list(jobs), at(hour))
    provider.feeds.filter(name="jobs").update(succeeded_at=at(hour), job_kinds=[JobKind.BATCH])
