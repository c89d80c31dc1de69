"""A scripted scheduler with nodes, reservations and a queue, for tests of what holds a job."""

from dataclasses import dataclass, field
from datetime import timedelta

from django.utils import timezone

from fleet.models import Provider
from fleet.polling import engine
from fleet.providers.base import Ability, FeedSpec
from fleet.providers.reports import (
    GpuReport,
    GpuState,
    Holding,
    NodeListing,
    NodeReport,
    NodeState,
    Priorities,
    ReservationReport,
    WaitCause,
    Waiting,
)
from jobs.models import Job
from jobs.queue.worker import update_outlook
from tests.support.scripted import Script, batch, scripted_kind


def hours(count):
    return timezone.now().replace(microsecond=0) + timedelta(hours=count)


@dataclass
class PlannedCluster(Script):
    nodes: dict = field(default_factory=dict)
    reservations: list = field(default_factory=list)
    priorities: Priorities = field(default_factory=lambda: Priorities(parts={}))
    ceiling: object = None

    def kind(self, interval):
        cluster = self

        class Planned(scripted_kind({interval: self})):
            feeds = tuple(map(FeedSpec, ("nodes", "jobs", "quotas", "priorities")))

            def fetch(self, feed):
                if feed == "nodes":
                    return NodeListing(
                        nodes=list(map(cluster._report, cluster.nodes)), reservations=cluster.reservations
                    )
                return cluster.priorities if feed == "priorities" else super().fetch(feed)

            def time_ceiling(self, job):
                return cluster.ceiling

        self.abilities = dict.fromkeys(("stop", "hold", "unhold", "shorten"), Ability())
        return Planned

    def node(self, *names, model="a100", gpus=4, partition="gpu", **fields):
        self.nodes |= dict.fromkeys(names, (model, gpus, partition, fields))

    def _report(self, name):
        model, gpus, partition, fields = self.nodes[name]
        taken = sum(it.gpus for job in self.jobs if job.state == "running" for it in job.holdings if it.node == name)
        spare = GpuState.UNAVAILABLE if fields.get("state") in ("down", "drained") else GpuState.FREE
        slots = tuple(GpuReport(index, model, GpuState.ALLOCATED if index < taken else spare) for index in range(gpus))
        return NodeReport(name=name, partitions=(partition,), gpus=slots, **{"state": NodeState.MIXED} | fields)

    def reserve(self, name, nodes, start, end, *, maintenance=True, **fields):
        self.reservations.append(
            ReservationReport(name, hours(start), end and hours(end), nodes, maintenance, **fields)
        )
        return self.reservations[-1]

    def run(self, label, node, gpus, ends=None, **fields):
        model = self.nodes[node][0]
        usual = {"owner": "bob", "partition": "gpu", "gpu_model": model, "deadline": ends and hours(ends)}
        self.jobs.append(batch(label, gpus=gpus, holdings=(Holding(node, gpus, model=model),), **usual | fields))

    def queue(self, label, cause="resources", gpus=4, limit=12, wait=(), **fields):
        """Each gets a lower priority than those before it."""
        waiting = Waiting(**{"cause": WaitCause(cause), "priority": 1000 - len(self.jobs), "max_nodes": 1} | dict(wait))
        usual = {"partition": "gpu", "gpu_model": "a100", "reason": f"The provider says {cause}"}
        self.jobs.append(
            batch(label, "queued", gpus=gpus, time_limit=limit and limit * 60, waiting=waiting, **usual | fields)
        )

    def poll(self, *, look_ahead=True):
        provider = Provider.objects.get(kind="scripted")
        for feed in provider.feeds.all():
            engine.poll(feed.pk, force=True)
        assert not any(feed.error for feed in provider.feeds.all())
        if look_ahead:
            update_outlook(provider)

    def page(self, label):
        return f"/jobs/{Job.objects.get(label=label).pk}/"

    def detail(self, api, label):
        return api.get(f"jobs/{Job.objects.get(label=label).pk}")
