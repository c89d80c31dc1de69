"""Billed hours against simulated worlds whose truth is known, under outages and failed, repeated and late polls.

With an odd seed, each job is stored in a transaction of its own, and a poll can die or be overtaken between any two.

TRUTH_SEEDS=100 tries that many seeds in each world, and TRUTH_SEEDS=100-200 those in the range.
"""

import os
import random
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from itertools import pairwise
from types import SimpleNamespace

import pytest

from fleet import batches, config
from fleet.models import Feed, Provider
from fleet.polling import engine
from fleet.providers.errors import Cause, ProviderError
from jobs.models import Attempt
from tests.jobs.usage import simulation
from tests.jobs.usage.helpers import HOUR, usage
from tests.jobs.usage.simulation import ZERO, moment
from tests.standins.jupyterhub import JupyterHub
from tests.standins.kubernetes import Kubernetes
from tests.support.fake_slurm import FakeSlurm

SEEDS = range(*map(int, os.environ.get("TRUTH_SEEDS", "4").split("-")))
ROUNDING = 0.05  # GPU-seconds: the ledger counts in thousandths of one
NORMAL_POLLS = 100  # seconds apart at most

pytestmark = pytest.mark.parametrize("seed", SEEDS)


class Death(BaseException):
    """As a killed worker, the poll gets no chance to record its failure."""


class Observer:
    """gpudeck on a bad day. After each thing that it does, what it bills is compared with the truth so far."""

    def __init__(self, seed, monkeypatch, add_provider):
        self.chance = random.Random(seed)
        # The truth is by owner, and a world's people have one name at all its providers.
        self.add_provider = lambda settings, *more: add_provider(settings | {"same_usernames": True}, *more)
        self.now, self.world, self.hub, self.twin = ZERO, None, None, None
        self.looks = defaultdict(list)  # by provider: when each listing began and was read, or None for an archiving
        self.read_after, self.fails = 0, False
        self.between = []  # what happens before each of the next transactions of the poll that is under way
        self.in_pieces = seed % 2
        observer, online_adapter = self, engine.online_adapter

        class Clock(datetime):
            @classmethod
            def now(cls, tz=None):
                return moment(observer.now)

        def slow_adapter(*given):
            self.wait(self.read_after)
            self.read_at = self.now
            if self.fails:
                raise ProviderError(Cause.SERVER, "It is down.")
            return online_adapter(*given)

        def give_way(**given):
            between, self.between = self.between, []
            if between:
                between[0]()
            self.between = between[1:]

        monkeypatch.setattr("django.utils.timezone.now", Clock.now)
        monkeypatch.setattr("fleet.providers.slurm.jobs.history.time", SimpleNamespace(time=lambda: self.now))
        monkeypatch.setattr("fleet.providers.kubernetes.jobs.workloads.datetime", Clock)
        monkeypatch.setattr("fleet.providers.jupyterhub.jobs.SETTLE_SECONDS", 0)
        monkeypatch.setattr(engine, "online_adapter", slow_adapter)
        monkeypatch.setattr(batches, "give_way", give_way)
        if self.in_pieces:
            monkeypatch.setattr(batches, "LARGEST", 1)

    def wait(self, seconds):
        self.now = round(self.now + seconds, 3)
        self.world.show(self.now)
        if self.hub:
            simulation.show_hub(self.hub, self.world.servers, self.now)

    def watch(self, world, settings=None, kind=None, hub=None):
        """Looks in bursts around some of the world's events, with outages between. Then the world is over."""
        self.world, self.hub, chance = world, hub, self.chance
        print(*(f"{it.owner} {it.start - ZERO}-{it.end - ZERO} {it[-2:]}" for it in world.holds), sep="\n")
        if settings:
            self.add_provider(settings, "main", kind)
            self.poll("main", "nodes")
            self.twin = (settings, "twin", kind) if chance.random() < 0.4 else None
        if hub:
            self.add_provider(hub.settings(**chance.choice([{}, {"site": "main"}])), "hub", "jupyterhub")
        for at in sorted(chance.sample(sorted(world.moments), chance.choice([3, 6, 10]))):
            self.wait(max(0, at - chance.choice([0, 2, 20]) - self.now))
            for _ in range(chance.randint(1, 3)):
                self.act()
                self.wait(chance.choice([0, 1, 15, 60]))
        self.wait(max(0, max(world.moments) - self.now) + chance.choice([700, 5 * HOUR]))
        self.catch_up()

    def act(self):
        chance = self.chance
        provider = chance.choice(list(Provider.objects.order_by("pk")))
        if self.twin and chance.random() < 0.3:
            self.add_provider(*self.twin)
            self.twin = None
            self.poll("twin", "nodes")
        elif chance.random() < (0.6 if provider.archived_at else 0.07):
            self.set_archived(provider, not provider.archived_at)
        elif not provider.archived_at:
            feed = "jobs" if provider.name == "hub" else chance.choice(self.world.feeds)
            troubles = [
                *[""] * 6,
                "fails",
                "read late",
                "stored late",
                *["dies", "dies", "stored late"] * self.in_pieces,
            ]
            self.poll(provider.name, feed, chance.choice(troubles))

    def set_archived(self, provider, archived):
        print(f"{self.now - ZERO:.2f}", provider.name, "archived" if archived else "restored")
        config.set_archived(provider, archived)
        self.looks[provider.name].append(None)
        self.check()

    def poll(self, name, feed_name, trouble=""):
        def meanwhile():
            read_at = self.read_at
            self.wait(self.chance.choice([1, 20]))
            self.act()
            self.read_at = read_at

        def die():
            raise Death

        feed, began = Feed.objects.get(provider__name=name, name=feed_name), round(self.now + 0.01, 3)
        self.now, self.fails = began, trouble == "fails"
        self.read_after = self.chance.choice([1, 20]) if trouble == "read late" else 0
        if event := {"stored late": meanwhile, "dies": die}.get(trouble):
            self.between = [*[self.check] * (self.in_pieces and self.chance.randint(0, 4)), event]
        print(f"{began - ZERO:.2f}", name, feed_name, trouble, len(self.between) or "")
        with suppress(Death):
            engine.poll(feed.pk, force=True)
        self.between = []
        feed.refresh_from_db()
        assert feed.error in ("", "It is down.") or "list of jobs is empty" in feed.error
        if feed_name == "jobs" and feed.succeeded_at == moment(began):
            self.looks[name].append((began, self.read_at))
        self.check()

    def catch_up(self):
        """The outages are over. One provider of a cluster that was added twice may stay archived."""
        providers = list(Provider.objects.order_by("pk"))
        spare = self.chance.choice(["main", "twin"]) if providers[-1].name == "twin" else None
        for provider in providers:
            if provider.archived_at and provider.name != spare:
                self.set_archived(provider, False)
        feeds = Feed.objects.filter(provider__archived_at=None, name__in=self.world.feeds).order_by("pk")
        feeds = list(feeds.values_list("provider__name", "name"))
        for name, feed in self.chance.sample(feeds, len(feeds)):
            self.poll(name, feed)

    def check(self):
        self.lines = usage()
        billed, most = self.billed(), self.world.most(self.now)
        over = {owner: (time, most[owner]) for owner, time in billed.items() if time > most[owner] + ROUNDING}
        if over or billed.total() > self.world.truth(self.now).total() + ROUNDING:
            pytest.fail(f"Billed too much: {over or billed}")  # a poll that is under way would catch an AssertionError

    def billed(self):
        return Counter({owner: HOUR * line.billed_gpu_hours for owner, line in self.lines.items()})

    def check_the_end(self):
        world = self.world
        if world.history:
            truth = world.truth(self.now)
            assert {owner: self.billed()[owner] for owner in truth} == pytest.approx(truth, abs=ROUNDING)
        if "twin" in self.looks:  # a run is followed through one of the two, and the other may have seen more of it
            return
        runs, to_bill, to_show = defaultdict(list), Counter(), Counter()
        for hold in world.holds:
            runs[hold.run].append(hold)
        for holds in runs.values():
            seen = {name: self.witnessed(holds, looks) for name, looks in self.looks.items()}
            if self.hub and None in self.looks.get("main", ()):  # an archived scheduler's runs are given up
                seen.pop("hub", None)
            sources = [name for name in seen if name != "hub" or isinstance(world, simulation.Hub)]
            to_bill[holds[0].owner] += max((seen[name][0] for name in sources), default=0)
            to_show[holds[0].owner] += max((possible for _, possible in seen.values()), default=0)
        shown = {owner: HOUR * ((it.gpu_hours or 0) + it.uncertain_gpu_hours) for owner, it in self.lines.items()}
        for found, least in ((self.billed(), to_bill), (Counter(shown), to_show)):
            short = {owner: (found[owner], time) for owner, time in least.items() if found[owner] < time - ROUNDING}
            assert not short

    def witnessed(self, holds, looks):
        """The least that a run held between two looks that both saw it, and from a look that saw it to the next."""
        sure = possible = 0
        for first, second in pairwise(looks):
            if first and second and holds[0].start <= first[0] and first[1] < holds[-1].end:
                since, until = first[1], second[0]
                during = [hold for hold in holds if hold.start <= second[1] and first[0] < hold.end]
                time = min(hold.gpus for hold in during) * max(0, min(until, holds[-1].end) - since)
                possible += time * (not any(hold.suspended for hold in during))
                if second[1] < holds[-1].end and (self.world.dates_starts or until - first[0] <= NORMAL_POLLS):
                    sure += time * (not any(hold.suspended for hold in during))
        return sure, possible


@pytest.fixture
def observer(seed, monkeypatch, add_provider):
    return Observer(seed, monkeypatch, add_provider)


@pytest.fixture
def start():
    with ExitStack() as servers:
        yield lambda stand_in: servers.enter_context(closing(stand_in()))


def test_slurm_is_billed_exactly(observer, start, api):
    world = simulation.Slurm(observer.chance, slurm := start(FakeSlurm))
    observer.watch(world, slurm.settings(history_days=7), "slurm")
    outcomes = {"COMPLETED": "succeeded", "FAILED": "failed", "CANCELLED": "stopped"}
    # A job that gets the id of its owner's earlier one can look like a requeue of that.
    ids = Counter((job.id, job.owner) for job in world.jobs)
    told_apart = [job for job in world.jobs if ids[job.id, job.owner] == 1]
    for _ in range(2):
        observer.check_the_end()
        runs = Counter({owner: line.jobs + line.requeued for owner, line in observer.lines.items()})
        assert runs == Counter(job.owner for job in world.jobs for _ in job.runs)
        provider = Provider.objects.filter(archived_at=None).earliest("pk")
        attempts = Counter(Attempt.objects.filter(job__provider=provider).values_list("job__native_id", flat=True))
        assert attempts == Counter(str(job.id) for job in world.jobs for _ in job.runs)
        shown = api.items(f"jobs?limit=1000&provider={provider.name}")
        shown = {(item["native_id"], item["owner"]): HOUR * (item["gpu_hours"] or 0) for item in shown}
        for job in told_apart:
            own = [other for other in world.jobs if other.owner == job.owner]
            assert observer.lines[job.owner].outcomes == Counter(outcomes[it.runs[-1].state] for it in own), job.owner
            run = job.runs[-1]
            held = sum(hold.gpus * hold.within(0, run.dated_end) for hold in world.holds if hold.run is run)
            assert shown[str(job.id), job.owner] == pytest.approx(held, abs=ROUNDING), job.owner
        for provider in Provider.objects.all():  # so all of history is read again
            Provider.objects.filter(pk=provider.pk).update(facts=provider.facts | {"history_until": None})
        observer.catch_up()


def test_slurm_without_accounting(observer, start):
    slurm = start(FakeSlurm)
    observer.watch(simulation.Slurm(observer.chance, slurm, accounting=False), slurm.settings(), "slurm")
    observer.check_the_end()


@pytest.mark.parametrize("history", [True, False], ids=["pods-kept", "pods-deleted"])
def test_kubernetes(observer, start, history):
    kube = start(Kubernetes)
    observer.watch(simulation.Kubernetes(observer.chance, kube, history=history), kube.settings(), "kubernetes")
    observer.check_the_end()


@pytest.mark.parametrize("kind", ["slurm", "kubernetes"])
def test_a_hub_on_a_scheduler(observer, start, kind):
    server = start(FakeSlurm if kind == "slurm" else Kubernetes)
    world = (simulation.Slurm if kind == "slurm" else simulation.Kubernetes)(observer.chance, server, hub=True)
    observer.watch(world, server.settings(history_days=7), kind, start(JupyterHub))
    observer.check_the_end()
    looks = [look[1] for name, looks in observer.looks.items() if name != "hub" for look in looks if look]
    for owner in {run.owner for run in world.servers}:
        runs = [run for run in world.servers if run.owner == owner]
        seen = [run for run in runs if world.history or any(run.asked <= at < run.end for at in looks)]
        line = observer.lines.get(owner)
        assert len(seen) <= (line.jobs - line.untimed if line else 0) <= len(runs), owner


def test_a_hub_alone(observer, start):
    observer.watch(simulation.Hub(observer.chance), hub=start(JupyterHub))
    observer.check_the_end()


@pytest.mark.parametrize("dates_holds", [True, False], ids=["holds-dated", "starts-dated"])
def test_processes(observer, script, dates_holds):
    observer.watch(simulation.Processes(observer.chance, script, dates_holds=dates_holds))
    observer.check_the_end()


def test_a_provider_that_gives_no_times(observer, script):
    observer.watch(simulation.Platform(observer.chance, script))
    observer.check_the_end()
