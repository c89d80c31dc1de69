"""Makes a run and its intervals of each stored attempt, and of each entry whose job was pruned.

An ended attempt keeps the models and sizes of its entry, which later changes to its nodes have not touched. Each batch
is a transaction, so an upgrade that is killed goes on where it was. `ledger.catch_up` then drops the runs that were
counted twice, and makes the totals. Times are epoch milliseconds.
"""

import json
import sys
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib import import_module
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from django.db import migrations, transaction
from django.db.models import Max

from fleet.db import dialect, fingerprint, rewrite, write_rows

BATCH, PROGRESS_SECONDS = 500, 15
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SKEW, HUB_SKEW, SAME_TIME = 300_000, 30_000, 60_000
TEN_YEARS = 3660 * 86_400_000
NEVER = 221_845_392_000_000  # the year 9000, the end of a pause that still lasted
OF_JOB = "provider_id native_id label name owner project partition kind state gpu_model tasks ref details front_id"
COLUMNS = [
    *"pk job_id queued_at started_at ended_at outcome gpus cost currency covered gpu_model project".split(),  # noqa: SIM905
    *(f"job__{name}" for name in (*OF_JOB.split(), "observed_at", "last_seen_at", "front__owner")),
]

Span = tuple[int, int, str, int | None]  # a start, an end, a model and a count
Row = dict[str, Any]


class Old(NamedTuple):
    """A run as release 0.1.0 stored it in an entry."""

    attempt: int
    provider: int
    native_id: str
    label: str
    name: str
    owner: str
    project: str
    model: str
    outcome: str
    tasks: int
    queued: int | None
    started: int | None
    until: int
    wait: int | None
    spans: list[Span]
    cost: float | None = None
    currency: str = ""
    readings: list[float] | None = None
    doubtful: bool = False


def ms(moment: Any) -> Any:
    return (moment - EPOCH) // timedelta(milliseconds=1) if isinstance(moment, datetime) else moment


def moment_of(at: int | None) -> datetime | None:
    return None if at is None else EPOCH + timedelta(milliseconds=at)


def grouped(rows: Any, key: str, *columns: str) -> dict[int, list[Any]]:
    found = defaultdict(list)
    for first, *values in rows.values_list(key, *columns):
        found[first].append(tuple(map(ms, values)))
    return found


@cache
def share_of(name: str) -> float:
    """Of a card, for a MIG slice. A list of several models or resources does not say how many are of each."""
    return 1 if "," in name else float(import_module("fleet.migrations.0010_node_intervals")._share(name))


class Store:
    """The tables, and what all batches need of them."""

    def __init__(self, apps: Any) -> None:
        self.entries, self.resizes, self.runs, self.intervals = (
            apps.get_model("usage", name).objects for name in ("Entry", "Resize", "UsageRun", "UsageInterval")
        )
        self.attempts, self.allocations, self.events, self.uses = (
            apps.get_model("jobs", name).objects for name in ("Attempt", "Allocation", "JobEvent", "GpuUse")
        )
        self.nodes, providers, feeds = (apps.get_model("fleet", name).objects for name in ("Node", "Provider", "Feed"))
        polled = feeds.exclude(succeeded_at=None).order_by("succeeded_at")
        self.listed = {(feed.provider_id, kind): feed.succeeded_at for feed in polled for kind in feed.job_kinds}
        clusters = grouped(providers, "cluster", "pk").values()
        self.twins = {pk for members in clusters if len(members) > 1 for (pk,) in members}
        self.model_of, self.processes_on = cache(self._model_of), cache(self._processes_on)

    def ids_after(self, last: int) -> list[int]:
        tables = (rows.filter(pk__gt=last).order_by("pk") for rows in (self.entries, self.attempts))
        return sorted({pk for rows in tables for pk in rows.values_list("pk", flat=True)[:BATCH]})[:BATCH]

    def _model_of(self, provider: int, node: str) -> str:
        slots = self.nodes.filter(provider=provider, name=node).values_list("gpus", flat=True).first()
        models = {slot["model"] for slot in slots or ()}
        return models.pop() if len(models) == 1 else ""

    def _processes_on(self, provider: int, node: str, index: int | None) -> tuple[list[int], list[int]]:
        """The times at which the number of processes on a card changed, and that number from each on."""
        held = self.allocations.filter(node=node, gpu_index=index, attempt__job__provider=provider)
        steps: Counter[int] = Counter()
        for since, until in held.filter(attempt__job__kind="process").values_list("started_at", "ended_at"):
            steps[ms(since)] += 1
            steps[ms(until or NEVER)] -= 1
        times = sorted(steps)
        return times, list(accumulate(steps[at] for at in times))


class Batch:
    """All that is stored about some attempts, read with one query for each table."""

    def __init__(self, store: Store, ids: Collection[int]) -> None:
        self.store, self.ids = store, ids
        entries = store.entries.filter(pk__in=ids).values_list("pk", "run", "written_at")
        self.entries = {pk: (Old(*json.loads(bytes(run))), ms(written)) for pk, run, written in entries}
        self.rows = {row.pk: row for row in store.attempts.filter(pk__in=ids).values_list(*COLUMNS, named=True)}
        rows = self.rows.values()
        jobs, others = {row.job_id for row in rows}, [row for row in rows if row.pk not in self.entries]
        self.starts = grouped(store.attempts.filter(job__in=jobs).exclude(started_at=None), "job", "started_at")
        fronts = store.attempts.filter(job__in={row.job__front_id for row in rows} - {None}).exclude(queued_at=None)
        self.fronts = grouped(fronts.order_by("queued_at"), "job", "queued_at", "project")
        events = store.events.filter(job__in=jobs).exclude(state="").order_by("at", "pk")
        self.events = grouped(events, "job", "at", "state")
        self.sizes = grouped(store.resizes.filter(attempt__in=ids).order_by("until", "pk"), "attempt", "until", "gpus")
        held = store.allocations.filter(
            attempt__in=[it.pk for it in rows if it.job__kind == "process" or not it.ended_at]
        )
        self.held = grouped(held, "attempt", "started_at", "ended_at", "gpu_model", "gpus", "node", "gpu_index")
        self.uses = dict(store.uses.filter(attempt__in=[row.pk for row in others]).values_list("attempt", "gpus"))
        alike = store.entries.filter(
            identity__in={fingerprint((it.job__provider_id, it.job__native_id)) for it in others}
        )
        self.pruned = defaultdict(list)
        for run in alike.exclude(pk__in=store.attempts.filter(pk__in=alike.values("pk"))).values_list("run", flat=True):
            old = Old(*json.loads(bytes(run)))
            self.pruned[old.provider, old.native_id].append(old)

    def save(self) -> None:
        runs, intervals, facts = [], [], []
        for pk in self.ids:
            row, (old, written) = self.rows.get(pk), self.entries.get(pk, (None, None))
            # An end that lay in the future when its entry was written was no later than that.
            gone_by = written if written and old and ms(row.ended_at if row else old.until) > written + SKEW else None
            counted_as = None if old else self.pruned_run(row)
            if row:
                resized = max((at for at, _ in self.sizes[pk] if at < NEVER), default=None)
                facts.append((pk, row.queued_at, moment_of(resized), moment_of(gone_by), counted_as))
            if counted_as is None:
                runs.append(run := self.run(old := old or self.without_entry(row), row, gone_by))
                own = [] if run["covered"] else list(self.intervals(run, old, row))
                run["holding"] = any(item["until"] in (None, run["seen"]) for item in own)
                intervals += own
        rewrite(self.store.attempts.model, ("eligible_at", "resized_at", "gone_by", "counted_as"), facts)
        for table, rows in ((self.store.runs, runs), (self.store.intervals, intervals)):
            if rows:
                write_rows(table.model, list(rows[0]), [itemgetter(*rows[0])(row) for row in rows])

    def pruned_run(self, row: Any) -> int | None:
        """The entry that already counts this attempt, if its job was pruned and then reported again."""
        times = [ms(at) for at in (row.queued_at, row.started_at, row.ended_at)]
        same = [
            (abs(old.until - times[2]), old.attempt)
            for old in (self.pruned[row.job__provider_id, row.job__native_id] if row.ended_at else ())
            if any(
                a and b and abs(a - b) <= SAME_TIME
                for a, b in zip(times, (old.queued, old.started, old.until), strict=True)
            )
        ]
        return min(same)[1] if same else None

    def without_entry(self, row: Any) -> Old:
        """An attempt that is live, or that counted for nothing."""
        polled = max(self.store.listed.get((row.job__provider_id, row.job__kind), EPOCH), row.job__observed_at)
        until = ms(row.ended_at or row.job__last_seen_at or polled)
        until = until if abs(until - ms(polled)) <= TEN_YEARS else ms(row.job__observed_at)
        times = ms(row.queued_at), ms(row.started_at)
        queued, started = (at if at and abs(until - at) <= TEN_YEARS else None for at in times)
        waiting = row.job__state == "queued" or (row.job__state == "starting" and not started)
        outcome = row.outcome or ("waiting" if waiting else "running")
        model = "no GPU" if row.gpus == 0 else row.gpu_model or row.job__gpu_model
        names = row.job__native_id, row.job__label, row.job__name, row.job__owner, row.project or row.job__project
        # The last span reaches past the last poll, and so is what that poll saw.
        spans = self.spans(row, started, until + 1) if started and started <= until and not row.ended_at else []
        if row.job__kind == "service" and row.gpus == 0 and not spans:
            outcome = ""  # its own jobs count for it
        unseen_start = row.job__kind == "process" or (row.job__kind == "server" and started == queued)
        wait = None if unseen_start or (not started and outcome in ("succeeded", "running")) else 0
        about = model, outcome, 1 if started else row.job__tasks or 1, queued, started, until, wait, spans
        amounts = row.cost, row.currency, self.readings(row.pk)
        return Old._make((row.pk, row.job__provider_id, *names, *about, *amounts, False))

    def readings(self, pk: int) -> list[float]:
        def total(name: str, given: str = "") -> float:
            return sum(item.get(name) or 0 for item in self.uses.get(pk, ()) if item.get(given or name))

        use = [total("seconds"), total("util_seconds") / 100, total("idle_seconds")]
        return [*use, total("seconds", given="energy_wh"), total("energy_wh")]

    def spans(self, row: Any, start: int, end: int) -> list[Span]:
        """Allocations decide where they count GPUs. Otherwise the attempt's own count at the time does."""
        first = min((since for since, *_ in self.held[row.pk]), default=None)
        asked_for = row.gpu_model or row.job__gpu_model
        holds = [
            (start if since == first else since, until or end, name, gpus)
            for since, until, named, gpus, node, _ in self.held[row.pk]
            for name in [named or self.store.model_of(row.job__provider_id, node) or asked_for]
        ]
        sizes = [(until, gpus) for until, gpus in self.sizes[row.pk] if gpus is not None]
        changes = {at for hold in holds for at in hold[:2]} | {until for until, _ in sizes}
        spans: list[Span] = []
        for since, until in pairwise([start, *sorted(at for at in changes if start < at < end), end]):
            active = [(name, gpus) for a, b, name, gpus in holds if a <= since < b]
            models = sorted({name for name, _ in active})
            if any(gpus for _, gpus in active) and all(gpus is not None for _, gpus in active):
                spans += [(since, until, name, sum(n for other, n in active if other == name)) for name in models]
            elif active or not holds:
                count = next((earlier for at, earlier in sizes if since < at), row.gpus)
                spans.append((since, until, models[0] if len(models) == 1 else asked_for, count))
        return [span for span in spans if span[3] != 0]

    def run(self, old: Old, row: Any, gone_by: int | None) -> Row:
        kind, has_entry = row.job__kind if row else "batch", old.attempt in self.entries
        live = not has_entry and row.ended_at is None
        # An ended process with no entry ran inside a scheduler's job.
        covered = not has_entry and (row.covered or (kind == "process" and not live))
        servers = self.fronts[row.job__front_id] if row else []
        before = [project for queued, project in servers if queued - HUB_SKEW <= (old.queued or old.until)]
        hub_project = before[-1] if before else servers[0][1] if servers else ""
        measured, used, idle, metered, energy = old.readings or (0, 0, 0, 0, 0)
        until = min(old.until, gone_by or NEVER)
        return {
            **{name: getattr(old, name) for name in ("native_id", "label", "name", "model", "tasks", "queued")},
            "id": old.attempt,
            "provider": old.provider,
            "identity": fingerprint(old.native_id),
            "kind": kind,
            "owner": old.owner or (row and row.job__front__owner) or "",
            "project": hub_project or old.project,
            "hub_project": hub_project,
            "partition": row.job__partition if row else "",
            "qos": str(row.job__ref.get("qos") or "")[:255] if row else "",
            "outcome": "" if covered else old.outcome,
            "eligible": None if old.wait is None else old.queued,
            "started": None if old.doubtful else old.started,
            "until": None if live else until,
            "gone_by": gone_by,
            "seen": until,
            "covered": covered,
            "untimed": old.doubtful or (not old.started and old.outcome in ("succeeded", "running")),
            "cost": round(old.cost * 10**6) if old.cost is not None and abs(old.cost) < 9e9 else None,
            "currency": old.currency,
            "measured": round(1000 * measured),
            "used": round(1000 * used),
            "idle": round(1000 * idle),
            "metered": round(1000 * metered),
            "energy": round(10**6 * energy),
            "recorded": False,
            "unchecked": old.provider in self.store.twins or (kind in ("server", "process") and not covered),
            "zone": "",  # so it is in no total yet
            **dict.fromkeys(("read_at", "first_day", "last_day"), 0),
        }

    def intervals(self, run: Row, old: Old, row: Any) -> Iterator[Row]:
        live, seen = run["until"] is None, run["seen"]
        # The parts of a resized Slurm job could be stored as attempts that overlap.
        later = [at for (at,) in self.starts[row.job_id] if at > (old.started or at)] if row else []
        end = min([seen + live, *later])
        events = [item for item in self.events[row.job_id] if (old.started or 0) <= item[0] < end] if row else []
        # No event tells of a job that gave its GPUs back, waited and ran again.
        regained = {span[0] for span in old.spans} - {span[1] for span in old.spans}
        states = sorted([*((at, "running") for at in regained), *events], key=lambda item: item[0])
        asked = str(row.job__details.get("Each pod asks for", "")) if row else ""
        same = {name: run[name] for name in ("provider", "owner", "project", "partition", "qos", "kind", "seen")}
        same |= dict.fromkeys(("measured", "used", "idle", "metered", "energy", "day"), 0)
        same |= {"run": run["id"], "live": live, "currency": "", "source": "observed"}
        for start, stop, model, count in old.spans:
            if count == 0 or start >= (stop := min(stop, end)):
                continue
            share = share_of(model) if share_of(model) != 1 else share_of(asked)
            parts = self.process_shares(row, start, stop) if run["kind"] == "process" else {start: 1.0}
            edges = {*parts, *(at for at, _ in states if start < at < stop), stop}
            edges |= {seen} if live and stop > seen else set()
            part = 1.0
            for since, until in pairwise(sorted(edges)):
                part, lasts = parts.get(since, part), live and until > seen
                state = row.job__state if lasts else [state for at, state in states if at <= since][-1]
                condition = "suspended" if state == "suspended" else "held"
                yield same | {
                    "since": since,
                    "until": None if lasts else until,
                    "condition": "uncertain" if lasts and row.job__last_seen_at else condition,
                    "model": model,
                    "devices": count and max(0, count),
                    "gpus": count and max(0, count) * share * part,
                }

    def process_shares(self, row: Any, start: int, end: int) -> dict[int, float]:
        """From each time on, the part of its cards that was its own, as the processes on a card share it equally."""
        cards = [
            (since, until or NEVER, *self.store.processes_on(row.job__provider_id, node, index))
            for since, until, _, _, node, index in self.held[row.pk]
            if index is not None
        ]
        edges = {at for *_, times, _ in cards for at in times[bisect_right(times, start) : bisect_left(times, end)]}
        found = {}
        for at in {start, *edges}:
            counts = [users[bisect_right(times, at) - 1] for since, until, times, users in cards if since <= at < until]
            found[at] = sum(1 / max(1, count) for count in counts) / len(counts) if counts else 1
        return found


def fill(apps: Any, schema_editor: Any) -> None:
    store = Store(apps)
    # A restore has just filled these, and the query planner would take them to be empty.
    dialect().refresh_statistics(schema_editor.connection.introspection.table_names())
    last = store.runs.aggregate(last=Max("pk"))["last"] or 0
    told_at = time.monotonic()
    while ids := store.ids_after(last):
        with transaction.atomic():
            Batch(store, ids).save()
        last = ids[-1]
        if time.monotonic() - told_at > PROGRESS_SECONDS:
            told_at, left = time.monotonic(), store.attempts.filter(pk__gt=last).count()
            sys.stderr.write(f"gpudeck: filling the usage ledger, with {left:,} attempts to go.\n")
    dialect().refresh_statistics([table.model._meta.db_table for table in (store.runs, store.intervals)])


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("jobs", "0004_attempt_facts"), ("usage", "0005_ledger")]

    operations = [migrations.RunPython(fill)]
