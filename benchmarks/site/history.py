"""A year of ended jobs, written in bulk SQL: the store would take half an hour over a million."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from django.core.management.color import no_style
from django.db import connection

from benchmarks.simulated_slurm.records import LAB_SIZE, MODELS, PEOPLE
from fleet.db import chunks
from fleet.models import Action, AuditEntry
from jobs.models import Allocation, Attempt, GpuUse, Job, Sweep
from jobs.sync.sweeps.counting import recount

YEAR = 365 * 86_400
WORDS = ("train", "finetune", "eval", "sweep", "render", "distill", "embed")
NEEDLE = "needle-in-the-history"  # the name of one old job
SERVER_EVERY = 50
ACTION_EVERY = 20
ARRAY_SIZE, ARRAY_EVERY = 200, 3  # one stretch of so many jobs in three is an array


def _pick(number, choices):
    cases = " ".join(f"WHEN {position} THEN {choice!r}" for position, choice in enumerate(choices))
    return f"CASE ({number}) %% {len(choices)} {cases} END"


def _of_task(of_task, otherwise):
    is_task = f"n / {ARRAY_SIZE} %% {ARRAY_EVERY} = 0 AND n %% {SERVER_EVERY} <> 1"
    return f"(CASE WHEN {is_task} THEN {of_task} ELSE {otherwise} END)"


def _padded(number, digits):
    short = f"substr(CAST({10**digits} + {number} AS text), 2)"
    return f"CASE WHEN {number} < {10**digits} THEN {short} ELSE CAST({number} AS text) END"


def _moment(epoch):
    return f"to_timestamp({epoch})" if connection.vendor == "postgresql" else f"datetime({epoch}, 'unixepoch')"


def _json(text):
    return f"CAST({text} AS jsonb)" if connection.vendor == "postgresql" else text


def _insert(model, count, **columns):
    """Rows 1 to `count`. Columns are SQL over `n` and its scrambled `r`; those not given take their defaults."""
    rest = [field for field in model._meta.fields if field.column not in {"id", *columns} and not field.null]
    names = ", ".join(map(connection.ops.quote_name, ["id", *columns, *(field.column for field in rest)]))
    values = ", ".join(["n", *map(str, columns.values()), *["%s"] * len(rest)])
    numbers = f"numbers(n) AS (SELECT CAST(1 AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})"
    scrambled = "(SELECT n, n * 2654435761 %% 4294967291 / 7 AS r FROM numbers) AS scrambled"
    with connection.cursor() as cursor:
        cursor.execute(
            f"WITH RECURSIVE {numbers} INSERT INTO {model._meta.db_table} ({names}) SELECT {values} FROM {scrambled}",
            [field.get_db_prep_save(field.get_default(), connection) for field in rest],
        )


def _run(*statements):
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


@contextlib.contextmanager
def _in_bulk(models):
    """On PostgreSQL: with no checks of keys, and with the indexes built afterwards."""
    if connection.vendor != "postgresql":
        yield
        return
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = ANY(%s) "
            "AND indexname NOT IN (SELECT conname FROM pg_constraint) ORDER BY indexdef NOT LIKE '%%USING gin%%'",
            [[model._meta.db_table for model in models]],
        )
        indexes = dict(cursor.fetchall())
    _run("SET session_replication_role = replica", *(f'DROP INDEX "{name}"' for name in indexes))
    yield
    _run("RESET session_replication_role", *connection.ops.sequence_reset_sql(no_style(), models))

    def build(definition):
        with contextlib.closing(connection):
            _run("SET maintenance_work_mem = '512MB'", "SET max_parallel_maintenance_workers = 0", definition)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(build, indexes.values()))


def add_history(provider, count, nodes, people=PEOPLE):
    """Each job has one attempt, one allocation and a summary of its readings. The tables must be empty."""
    first, array = int(time.time()) - YEAR - 20_000, f"(n / {ARRAY_SIZE} * {ARRAY_SIZE} + 2)"
    submitted = f"{first} + {_of_task(array, 'n')} * {YEAR} / {count}"
    started, ended = f"{submitted} + r %% 1800", f"{submitted} + 1800 + r %% 14000"
    times = {"started_at": _moment(started), "ended_at": _moment(ended)}
    node, model = "'gpu' || " + _padded(f"1 + r %% {nodes}", 4), _pick(f"r %% {nodes}", MODELS)
    gpus, person = (
        _pick("r / 11", (1, 1, 1, 1, 2, 4, 8)),
        f"({_of_task(f'{array} / {ARRAY_SIZE} * 7', 'r / 13')} %% {people})",
    )
    state = _pick("r / 17", ("succeeded",) * 7 + ("failed", "failed", "stopped"))
    owner = f"'user' || {_padded(person, 3)}"
    name = f"CASE n WHEN {count // 10} THEN '{NEEDLE}' ELSE {_pick('r / 3', WORDS)} || '-' || r %% 99991 END"
    summary = '"index": 0, "machine": 1, "samples": 200, "seconds": 6000, "util_seconds": 400000, "was_busy": true'
    with _in_bulk([Sweep, Job, Attempt, Allocation, GpuUse, Action, AuditEntry]):
        key = f"((n - 1) * {ARRAY_SIZE * ARRAY_EVERY} + 2)"
        _insert(
            Sweep,
            count // (ARRAY_SIZE * ARRAY_EVERY) + 1,
            provider_id=provider.pk,
            kind="'array'",
            key=f"CAST({key} AS text)",
            owner=f"'user' || {_padded(f'{key} / {ARRAY_SIZE} * 7 %% {people}', 3)}",
            **dict.fromkeys(("submitted_at", "last_submitted_at"), _moment(f"{first} + {key} * {YEAR} / {count}")),
        )
        _insert(
            Job,
            count,
            provider_id=provider.pk,
            native_id="CAST(n AS text)",
            label=_of_task(f"{array} || '_' || n %% {ARRAY_SIZE}", "CAST(n AS text)"),
            group=_of_task(f"CAST({array} AS text)", "''"),
            sweep_id=_of_task(f"n / {ARRAY_SIZE * ARRAY_EVERY} + 1", "NULL"),
            kind=f"CASE n %% {SERVER_EVERY} WHEN 1 THEN 'server' ELSE 'batch' END",
            name=_of_task(f"'search-' || {array}", name),
            owner=owner,
            project=f"'lab' || {_padded(f'{person} %% {people // LAB_SIZE}', 2)}",
            **dict.fromkeys(("partition", "gpu_model"), model),
            state=state,
            gpus=gpus,
            tasks=1,
            time_limit=480,
            exit_code=0,
            nodes=_json(f"""'["' || {node} || '"]'"""),
            details=_json("""'{"QOS": "normal", "Directory": "/scratch/experiments/run-' || r || '"}'"""),
            **dict.fromkeys(("submitted_at", "queued_at", "observed_at"), _moment(submitted)),
            **times,
        )
        _insert(Attempt, count, job_id="n", queued_at=_moment(submitted), outcome=state, gpus=gpus, **times)
        _insert(Allocation, count, attempt_id="n", node=node, gpu_model=model, gpus=gpus, **times)
        _insert(
            GpuUse,
            count,
            attempt_id="n",
            gpus=_json(f"""'[{{"node": "' || {node} || '", {summary}}}]'"""),
            read_until=_moment(ended),
            lapsed="true",
            idle_gpus="CASE r %% 10 WHEN 0 THEN 1 ELSE 0 END",
        )
        _insert(
            Action,
            count // ACTION_EVERY,
            provider_id=provider.pk,
            target_type="'job'",
            target_id=f"n * {ACTION_EVERY}",
            target_label=f"n * {ACTION_EVERY} || ' train'",
            verb="'stop'",
            actor=owner,
            privileged="false",
            source="'page'",
            state="'confirmed'",
            requested_at=_moment(f"{first} + n * {ACTION_EVERY} * {YEAR} / {count}"),
        )
        shared = "actor, source, verb, target_type, target_id, target_label, provider_id, reason"
        _run(
            f"INSERT INTO fleet_auditentry (action_id, at, changes, {shared}) "
            f"SELECT id, requested_at, '[]', {shared} FROM fleet_action ORDER BY id"
        )
    if connection.vendor == "postgresql":
        _run("ANALYZE jobs_job (sweep_id, state)")
    for some in chunks(list(Sweep.objects.all())):
        recount(some)
