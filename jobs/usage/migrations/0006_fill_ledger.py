"""Makes a run and its intervals of each stored attempt, and of each entry whose job was pruned.

An ended attempt keeps the models and sizes of its entry, which later changes to its nodes have not touched. Each batch
is a transaction, so an upgrade that is killed goes on where it was. `ledger.catch_up` then drops the runs that were
counted twice, and makes the totals.
"""

import hashlib
import json
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
from django.db import migrations, transaction
from django.db.models import F, Max, Q

BATCH = 500
SKEW = 300_000  # milliseconds, as are all times here
TEN_YEARS = 3660 * 86_400_000
NEVER = datetime(9000, 1, 1, tzinfo=UTC)  # the end of a pause that still lasted

Span = tuple[int, int, str, int | None]  # a start, an end, a model and a count
share_of = import_module("fleet.migrations.0010_node_intervals")._share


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
    return moment and (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(milliseconds=1)


def hashed(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=8).digest(), signed=True)


class Filler:
    def __init__(self, apps: Any) -> None:
        self.entries, self.runs = (apps.get_model("usage", name).objects for name in ("Entry", "UsageRun"))
        self.resizes = apps.get_model("usage", "Resize").objects
        self.attempts, self.allocations = (apps.get_model("jobs", name).objects for name in ("Attempt", "Allocation"))
        self.nodes = apps.get_model("fleet", "Node").objects
        feeds = apps.get_model("fleet", "Feed").objects.exclude(succeeded_at=None).order_by("succeeded_at")
        self.listed = {(feed.provider_id, kind): feed.succeeded_at for feed in feeds for kind in feed.job_kinds}

    def batch(self, after: int) -> tuple[int, list[dict[str, Any]], list[dict[str, Any]]]:
        """The last id that it has read, and the rows of the runs and of their intervals."""
        ids = [
            pk
            for rows in (self.entries, self.attempts)
            for pk in rows.filter(pk__gt=after).order_by("pk").values_list("pk", flat=True)[:BATCH]
        ]
        if not (ids := sorted(set(ids))[:BATCH]):
            return 0, [], []
        entries = {pk: rest for pk, *rest in self.entries.filter(pk__in=ids).values_list("pk", "run", "written_at")}
        own = "pk job_id queued_at started_at ended_at outcome gpus cost currency covered gpu_model project"
        of_job = "provider_id native_id label name owner project partition kind state gpu_model tasks ref details"
        of_job += " observed_at last_seen_at queued_at front__owner front__project"
        columns = [*own.split(), *(f"job__{name}" for name in of_job.split())]
        attempts = {row.pk: row for row in self.attempts.filter(pk__in=ids).values_list(*columns, named=True)}
        starts = defaultdict(list)
        for job, at in self.attempts.filter(job__in={row.job_id for row in attempts.values()}).values_list(
            "job", "started_at"
        ):
            starts[job] += [ms(at)] if at else []
        self.attempts.filter(pk__in=ids).update(eligible_at=F("queued_at"))
        for pk, at in (
            self.resizes.filter(attempt__in=ids, until__lt=NEVER).values_list("attempt").annotate(Max("until"))
        ):
            self.attempts.filter(pk=pk).update(resized_at=at)
        runs, intervals = [], []
        for pk in ids:
            row = attempts.get(pk)
            if pk in entries:
                old, written = Old(*json.loads(bytes(entries[pk][0]))), ms(entries[pk][1])
            elif old := self.from_attempt(row):  # type: ignore[assignment]
                written = old.until
            else:
                continue
            run = self.run(old, row, written, has_entry=pk in entries)
            later = [at for at in starts[row.job_id] if at > (old.started or at)] if row else []
            end = min([run["gone_by"] or old.until, *later])  # the parts of a resized Slurm job could overlap
            runs.append(run)
            intervals += [] if run["covered"] else self.intervals(run, old, row, end)
            run["holding"] = any(item["until"] in (None, old.until) for item in intervals[-1:] if item["run_id"] == pk)
        return ids[-1], runs, intervals

    def from_attempt(self, row: Any) -> Old | None:
        """One that has no entry: it is live, or it counted for nothing. None if it is a pruned job's, reported again."""
        times = [ms(at) for at in (row.queued_at, row.started_at, row.ended_at)]
        for entry in (
            self.entries.filter(identity=hashed((row.job__provider_id, row.job__native_id))) if row.ended_at else ()
        ):
            old = Old(*json.loads(bytes(entry.run)))
            pairs = zip(times, (old.queued, old.started, old.until), strict=True)
            if (
                any(a and b and abs(a - b) <= 60_000 for a, b in pairs)
                and not self.attempts.filter(pk=entry.pk).exists()
            ):
                self.attempts.filter(pk=row.pk).update(counted_as=entry.pk)
                return None
        polled = self.listed.get((row.job__provider_id, row.job__kind), row.job__observed_at)
        until = ms(row.ended_at or row.job__last_seen_at or max(polled, row.job__observed_at))
        until = until if abs(until - ms(polled)) <= TEN_YEARS else ms(row.job__observed_at)
        queued, started = (at if at and abs(until - at) <= TEN_YEARS else None for at in times[:2])
        waiting = row.job__state == "queued" or (row.job__state == "starting" and not started)
        outcome = row.outcome or ("waiting" if waiting else "running")
        model = "no GPU" if row.gpus == 0 else row.gpu_model or row.job__gpu_model
        names = (row.job__native_id, row.job__label, row.job__name, row.job__owner, row.project or row.job__project)
        spans = self.spans(row, started, until, model) if started and not row.covered else []
        if row.job__kind == "service" and row.gpus == 0 and not spans:
            outcome = ""  # its own jobs count for it
        unseen_start = row.job__kind == "process" or (row.job__kind == "server" and started == queued)
        wait = None if unseen_start or (not started and outcome in ("succeeded", "running")) else 0
        tasks = 1 if started else row.job__tasks or 1
        about = (outcome, tasks, queued, started, until, wait, spans, row.cost, row.currency)
        return Old(row.pk, row.job__provider_id, *names, model, *about)

    def spans(self, row: Any, start: int, end: int, model: str) -> list[Span]:
        """Allocations decide where they count GPUs. Otherwise the attempt's own count at the time does."""
        held = list(
            self.allocations.filter(attempt=row.pk).values_list("started_at", "ended_at", "gpu_model", "gpus", "node")
        )
        first = min((since for since, *_ in held), default=None)
        holds = [
            (start if since == first else ms(since), ms(until) or end, name or model or self.model_of(row, node), gpus)
            for since, until, name, gpus, node in held
        ]
        resized = self.resizes.filter(attempt=row.pk).exclude(gpus=None).order_by("until", "pk")
        sizes = [(ms(until), gpus) for until, gpus in resized.values_list("until", "gpus")]
        changes = {at for hold in holds for at in hold[:2]} | {until for until, _ in sizes}
        spans: list[Span] = []
        for since, until in pairwise([start, *sorted(at for at in changes if start < at < end), end]):
            active = [(name, gpus) for a, b, name, gpus in holds if a <= since < b]
            models = sorted({name for name, _ in active})
            if any(gpus for _, gpus in active) and all(gpus is not None for _, gpus in active):
                spans += [(since, until, name, sum(n for other, n in active if other == name)) for name in models]
            elif active or not holds:
                count = next((earlier for at, earlier in sizes if since < at), row.gpus)
                spans.append((since, until, models[0] if len(models) == 1 else model, count))
        return [span for span in spans if span[3] != 0]

    def model_of(self, row: Any, node: str) -> str:
        slots = self.nodes.filter(provider=row.job__provider_id, name=node).values_list("gpus", flat=True).first()
        models = {slot["model"] for slot in slots or ()}
        return models.pop() if len(models) == 1 else ""

    def run(self, old: Old, row: Any, written: int, *, has_entry: bool) -> dict[str, Any]:
        live = bool(row) and row.ended_at is None and not has_entry
        # An ended process with no entry ran inside a scheduler's job.
        covered = bool(row) and not has_entry and (row.covered or (row.job__kind == "process" and not live))
        hub_project = (row and row.job__front__project) or ""
        gone_by = written if old.until > written + SKEW else None
        if gone_by and row:
            self.attempts.filter(pk=row.pk).update(gone_by=datetime.fromtimestamp(gone_by / 1000, UTC))
        measured, used, idle, metered, energy = old.readings or (0, 0, 0, 0, 0)
        untimed = old.doubtful if old.started else old.outcome in ("succeeded", "running") or old.doubtful
        return {
            "id": old.attempt,
            "provider_id": old.provider,
            "identity": hashed(old.native_id),
            **{
                name: getattr(old, name)
                for name in ("native_id", "label", "name", "model", "tasks", "queued", "currency")
            },
            "kind": row.job__kind if row else "batch",
            "owner": old.owner or (row and row.job__front__owner) or "",
            "project": hub_project or old.project,
            "hub_project": hub_project,
            "partition": row.job__partition if row else "",
            "qos": str(row.job__ref.get("qos") or "")[:255] if row else "",
            "outcome": "" if covered else old.outcome,
            "eligible": None if old.wait is None else old.queued,
            "started": None if old.doubtful else old.started,
            "until": None if live else gone_by or old.until,
            "gone_by": gone_by,
            "seen": gone_by or old.until,
            "covered": covered,
            "untimed": untimed,
            "cost": round(old.cost * 10**9) if old.cost is not None and abs(old.cost) < 9e9 else None,
            "measured": round(1000 * measured),
            "used": round(1000 * used),
            "idle": round(1000 * idle),
            "metered": round(1000 * metered),
            "energy": round(10**6 * energy),
            "recorded": False,
            "unchecked": True,
            "zone": "",
            "read_at": 0,
            "first_day": 0,
            "last_day": 0,
        }

    def intervals(self, run: dict[str, Any], old: Old, row: Any, end: int) -> list[dict[str, Any]]:
        asked = str(row.job__details.get("Each pod asks for", "")) if row else ""
        lasts = run["until"] is None and not row.job__last_seen_at
        suspended = lasts and row.job__state == "suspended"  # the next poll says since when
        found = []
        for start, stop, model, count in old.spans:
            share = share_of(model) if share_of(model) != 1 or "," in asked else share_of(asked)
            pieces = self.process_shares(row, start, min(stop, end)) if run["kind"] == "process" else None
            for since, until, part in pieces or [(start, min(stop, end), 1)]:
                if since < until and count != 0:
                    found.append(
                        {
                            **{
                                name: run[name]
                                for name in ("provider_id", "owner", "project", "partition", "qos", "kind", "seen")
                            },
                            **dict.fromkeys(("measured", "used", "idle", "metered", "energy", "day"), 0),
                            "run_id": run["id"],
                            "live": False,
                            "currency": "",
                            "source": "observed",
                            "since": since,
                            "until": None if lasts and until == old.until else until,
                            "condition": "held",
                            "model": model,
                            "devices": count,
                            "gpus": count and max(0, count) * share * part,
                        }
                    )
        if suspended:
            going = [item for item in found if item["until"] is None]
            found += [item | {"since": old.until, "condition": "suspended"} for item in going]
            for item in going:
                item["until"] = old.until
        return found

    def process_shares(self, row: Any, start: int, end: int) -> list[tuple[int, int, float]]:
        """The part of its cards that was its own, as they were shared equally among the processes on them."""
        own = list(self.allocations.filter(attempt=row.pk).values_list("node", "gpu_index", "started_at", "ended_at"))
        cards = []
        for node, index, since, until in own:
            others = self.allocations.filter(node=node, gpu_index=index, attempt__job__provider=row.job__provider_id)
            others = others.filter(Q(ended_at=None) | Q(ended_at__gt=since), started_at__lt=until or NEVER)
            users = [(ms(a), ms(b or NEVER)) for a, b in others.values_list("started_at", "ended_at")]
            cards.append((ms(since), ms(until or NEVER), users))
        edges = sorted({start, end, *(at for *_, users in cards for user in users for at in user if start < at < end)})
        found = []
        for since, until in pairwise(edges):
            counts = [
                max(1, sum(a <= since < b for a, b in users)) for first, last, users in cards if first <= since < last
            ]
            found.append((since, until, sum(1 / count for count in counts) / len(counts) if counts else 1))
        return found


def fill(apps: Any, schema_editor: Any) -> None:
    filler, connection = Filler(apps), schema_editor.connection
    last = filler.runs.aggregate(last=Max("pk"))["last"] or 0
    while True:
        with transaction.atomic(), connection.cursor() as cursor:
            last, runs, intervals = filler.batch(last)
            for table, rows in (("usage_usagerun", runs), ("usage_usageinterval", intervals)):
                if rows:
                    columns = ", ".join(map(connection.ops.quote_name, rows[0]))
                    statement = f"INSERT INTO {table} ({columns}) VALUES ({', '.join(['%s'] * len(rows[0]))})"
                    cursor.executemany(statement, [[row[name] for name in rows[0]] for row in rows])
        if not last:
            return


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("jobs", "0004_attempt_facts"), ("usage", "0005_ledger")]

    operations = [migrations.RunPython(fill)]
