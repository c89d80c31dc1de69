"""The jobs and history feeds, and the reports of jobs from the controller's records and from accounting's."""

import contextlib
import posixpath
import re
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import cache
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.reports import (
    ENDED_STATES,
    HOLDING_STATES,
    Holding,
    JobHistory,
    JobListing,
    JobReport,
    JobState,
    Stint,
)
from fleet.providers.slurm import schemas, sizes
from fleet.providers.slurm.client import Cluster, Source
from fleet.providers.slurm.client.replies import TooWide, convert_records
from fleet.providers.slurm.schemas import (
    NO_VALUE,
    Claim,
    count,
    epoch_time,
    number,
    words,
)
from fleet.providers.slurm.sizes import Units, gpu_tres, live_size, past_size
from fleet.providers.utils import hostlist
from fleet.providers.utils.downloads import Downloads

_FAILURES = "FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE OUT_OF_MEMORY LAUNCH_FAILED"
# Up to v0.0.39 a flag replaces the base state, so flags are here too.
_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"), JobState.QUEUED),
    **dict.fromkeys(("SPECIAL_EXIT", "RESV_DEL_HOLD"), JobState.QUEUED),
    **dict.fromkeys(("CONFIGURING", "POWER_UP_NODE"), JobState.STARTING),
    **dict.fromkeys(("RUNNING", "RESIZING", "SIGNALING"), JobState.RUNNING),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), JobState.SUSPENDED),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), JobState.STOPPING),
    **dict.fromkeys(("CANCELLED", "REVOKED"), JobState.STOPPED),
    **dict.fromkeys(_FAILURES.split(), JobState.FAILED),
    "COMPLETED": JobState.SUCCEEDED,
}
# Accounting stores these in place of a state. From v0.0.40 they follow the word for state 0, which is PENDING.
_ENDING_FLAGS = ("REQUEUED", "RESIZING", "REVOKED")
_NO_NODES = ("None assigned", "(null)")
# Something other than the queue keeps the job from starting.
_BLOCKING_REASONS = (
    *("JobHeldUser", "JobHeldAdmin", "JobHoldMaxRequeue", "ReservationDeleted"),
    *("BeginTime", "Dependency", "DependencyNeverSatisfied", "JobArrayTaskLimit"),
)

MAX_TASK_ID = 4_000_001  # Slurm's own ceiling

_TASK_SPAN = re.compile(r"([0-9]{1,7})(?:-([0-9]{1,7})(?::([1-9][0-9]{0,6}))?)?")

_WAIT_REASONS = {
    "None": "Waiting for the scheduler to look at it",
    "Resources": "Waiting for enough GPUs, CPUs or memory to come free",
    "Priority": "Jobs with a higher priority are ahead of it",
    "Dependency": "Waiting for another job that it depends on",
    "DependencyNeverSatisfied": "It depends on a job that did not end as required, so it will never start",
    "BeginTime": "Its earliest start time has not come yet",
    "JobHeldUser": "Held by its owner",
    "JobHeldAdmin": "Held by an administrator",
    "JobHoldMaxRequeue": "Held after being requeued too often",
    "JobArrayTaskLimit": "Its array already runs as many tasks at once as it allows",
    "ReqNodeNotAvail": "A node that it needs is down, draining or reserved",
    "Reservation": "Waiting for its reservation",
    "ReservationDeleted": "Held because its reservation was deleted",
    "Licenses": "Waiting for a software licence",
    "NodeDown": "A node that it needs is down",
    "PartitionDown": "Its partition is down",
    "PartitionInactive": "Its partition is inactive",
    "PartitionTimeLimit": "It asks for more time than its partition allows",
    "PartitionNodeLimit": "It asks for a number of nodes that its partition does not allow or cannot give now",
    "PartitionConfig": "It asks for more than its partition can ever give",
    "BadConstraints": "No node has the features that it asks for",
    "InvalidAccount": "Its account is not valid",
    "InvalidQOS": "Its QOS is not valid",
    "QOSNotAllowed": "Its QOS is not allowed in this partition",
    "AccountNotAllowed": "Its account is not allowed in this partition",
    "Cleaning": "Its previous run is still being cleaned up",
    "Prolog": "Its nodes are being prepared",
    "MaxMemPerLimit": "It asks for more memory for each CPU or node than its partition allows",
    "MaxPoweredUpNodes": "The cluster has as many nodes powered up as it allows",
    "QOSUsageThreshold": "Its account's fair-share is too low for its QOS",
    "Constraints": "No node with the features that it asks for is available",
    "ReservationInvalid": "Its reservation cannot be used",
    # In these two, the association is one person's.
    "AssocMaxJobsLimit": "Its owner is at their quota of jobs",
    "AssocMaxSubmitJobLimit": "Its owner is at their quota of jobs",
}
_LIMITED_RESOURCES = {
    "gres": ("GPUs", "GPU time"),
    "cpu": ("CPUs", "CPU time"),
    "memory": ("memory", "memory time"),
    "mem": ("memory", "memory time"),
    "node": ("nodes", "node time"),
    "billing": ("billing units", "billing time"),
    "license": ("licences", "licence time"),
    "energy": ("energy", "energy"),
    "bb": ("burst buffer space", "burst buffer time"),
    "unknown": ("resources", "resource time"),
    "resource": ("resources", "resource time"),
    "wall": ("run time", "run time"),
    "time": ("run time", "run time"),
    "job": ("jobs", "jobs"),
}
_LIMIT_REASON = re.compile(
    r"(?P<holder>Association|Assoc|QOS|(?=Max\w+Per(?:Account|User)$))(?P<bound>Grp|Max|Min|)(?:Submit)?"
    rf"(?P<resource>(?i:{'|'.join(_LIMITED_RESOURCES)}))(?:s|Duration)?(?P<minutes>(?:Run)?(?:Minutes|Mins))?"
    r"(?:Per(?P<per>Job|Node|User|Account))?(?:Limit|NotSatisfied)?"
)
_END_REASONS = {
    "TIMEOUT": "Reached its time limit",
    "OUT_OF_MEMORY": "Ran out of memory",
    "NODE_FAIL": "A node that it ran on failed",
    "BOOT_FAIL": "A node failed to boot for it",
    "PREEMPTED": "Preempted by another job",
    "DEADLINE": "Could not finish before its deadline",
    "LAUNCH_FAILED": "Could not be launched",
    "CANCELLED": "Cancelled",
    "REVOKED": "Taken over by another cluster of the federation",
    "REQUEUED": "Requeued",
    "RESIZING": "Resized",
}

CLAIMS = "claims"  # their name among the downloads
MAX_SIGNATURES = 500  # every page loads the facts

_GPU_LIMIT_REASON = re.compile(r"(Assoc|QOS|)((?:Grp|Max)GRES\w*)")

MAX_PATH = 4096
MAX_PADDING = 10

_FILENAME_SYMBOL = re.compile(r"%(?:%|([0-9]{0,9})([AabJjNnrSstux]))")

# For the history feed.
DAY = 86_400
OVERLAP = 900  # seconds read again, for records that reach accounting late and for clock skew
SMALLEST_WINDOW, WIDEST_WINDOW = 60, 16 * DAY
FEW_RECORDS, MANY_RECORDS = 1_000, 10_000
MAX_SUSPENDED = 500  # that are followed, since every page loads the facts


class Claims(NamedTuple):
    """What one list of jobs means for quotas."""

    counts: Counter[Claim]
    of_all: bool  # no record had to be skipped


def fetch_jobs(cluster: Cluster, stored_jobs: StoredJobs, downloads: Downloads) -> tuple[JobListing, bool]:
    """The listing, and whether it held no readable record at all.

    A record is dropped as soon as it has its report, or is found unchanged. It takes twice the memory of a report.
    """
    detector = cache(stored_jobs.change_detector)
    changed: list[JobReport] = []
    claims: Counter[Claim] = Counter()

    def read(job: schemas.Job) -> None:
        if report := detector().report(str(job.job_id), live_report, job, *_context(cluster.facts, job)):
            changed.append(report)

    def read_batch(jobs: list[schemas.Job]) -> list[schemas.Job]:
        """Returns those to read again at the end: with all their tasks, or to be skipped with a notice."""
        if downloads.shared:
            claims.update(map(Claim.of, jobs))
        later = []
        for job in jobs:
            try:
                if job.has_cut_tasks:
                    later.append(job)
                else:
                    read(job)
            except ValueError:
                later.append(job)
        return later

    records = cluster.live_jobs(read_batch)
    downloads.once(CLAIMS, lambda: Claims(claims, not records.notices))
    convert_records(records, read, lambda job: job.job_id)
    listing = JobListing(jobs=changed, unchanged=detector().unchanged, **records.caveats())
    return listing, not (changed or listing.unchanged or records.items)


def read_claims(cluster: Cluster, downloads: Downloads) -> Claims:
    """From the list that the jobs feed has just read, if this poll follows it."""
    counts: Counter[Claim] = Counter()

    def count_batch(jobs: list[schemas.Job]) -> list[schemas.Job]:
        counts.update(map(Claim.of, jobs))
        return []

    return downloads.once(CLAIMS, lambda: Claims(counts, not cluster.live_jobs(count_batch).notices))


def _context(facts: Mapping[str, Any], job: schemas.Job) -> tuple[str, Units]:
    """What a job's report needs from the other feeds."""
    return blocking_quota(facts, job), sizes.units_on(facts, _hosts(job.nodes)) if facts.get(sizes.FACT) else ()


def read_array(cluster: Cluster, job_id: str) -> list[JobReport]:
    """The controller's records of all the tasks of an array. With another id, the record of that job alone."""
    return _read_some(cluster, job_id, lambda job: job_id in (str(job.job_id), str(number(job.array_job_id))))


def read_job(cluster: Cluster, job_id: str) -> JobReport | None:
    return next(iter(_read_some(cluster, job_id, lambda job: str(job.job_id) == job_id)), None)


def _read_some(cluster: Cluster, job_id: str, wanted: Callable[[schemas.Job], bool]) -> list[JobReport]:
    try:
        records = cluster.live_jobs(lambda jobs: list(filter(wanted, jobs)), job_id)
    except ProviderError as error:
        if error.cause is Cause.NOT_FOUND:
            return []
        raise
    reports = convert_records(
        records, lambda job: live_report(job, *_context(cluster.facts, job)), lambda job: job.job_id
    )
    if job_id in records.unreadable:
        raise ProviderError(Cause.BAD_REPLY, f"Slurm's record of job {job_id} cannot be read.")
    return reports


# The history feed. Accounting has no paging, so it is read in windows that adapt to how busy the cluster is.


def fetch_history(cluster: Cluster) -> JobHistory:
    if sizes.FACT not in cluster.facts:  # a record is read once, so it cannot wait for the nodes feed
        with contextlib.suppress(ProviderError):  # accounting can answer while the controller is down
            cluster.facts[sizes.FACT] = sizes.divided_nodes(cluster.ask(lambda source: source.nodes()).items)
    now = int(time.time())
    position, again = _history_position(cluster, now)
    window = cluster.facts.get("history_window", DAY)
    widest = cluster.facts.get("history_widest", WIDEST_WINDOW)
    history = JobHistory(jobs=[], more=True)
    while history.more and len(history.jobs) < MANY_RECORDS and not cluster.deadline.half_spent():
        end = position + window
        try:
            records = cluster.ask(_between(position - OVERLAP, min(end, now + OVERLAP)))
        except ProviderError as error:
            if error.cause is Cause.NOT_OFFERED:
                raise ProviderError(error.cause, "This cluster offers no accounting.") from None
            if isinstance(error, TooWide) and (asked := min(window, now + OVERLAP - position)) > SMALLEST_WINDOW:
                window = widest = max(SMALLEST_WINDOW, asked // 2)
                continue
            # Too much for one reply. The next poll starts with a smaller window, even though this one failed.
            if error.cause in (Cause.TOO_LARGE, Cause.TIMEOUT):
                error.learned = {"history_window": max(SMALLEST_WINDOW, window // 4)}
            raise
        _follow_suspended(cluster, records)
        history.jobs += _ended_runs(cluster, records)
        history.notices += records.notices
        history.more, position = end < now, min(end, now)
        if len(records.items) < FEW_RECORDS:
            window = min(window * 4, widest)
        elif len(records.items) > MANY_RECORDS:
            window = max(SMALLEST_WINDOW, window // 2)
    cluster.facts.update(history_until=position, history_window=window, history_widest=widest)
    cluster.facts.update(history_read_at=now, history_again=again)
    return history


def _history_position(cluster: Cluster, now: int) -> tuple[int, list[int] | None]:
    """Where to read on, and from where and when to read again.

    When accounting is back from an outage, the controller has yet to send it what ended meanwhile. So the time of a
    long gap between two reads is read once more, after as long as any record may be late.
    """
    facts = cluster.facts
    position, again = (
        facts.get("history_until") or now - cluster.config["history_days"] * DAY,
        facts.get("history_again"),
    )
    due = again and again[1] <= now
    since = min(position, again[0]) if again else position
    if now - facts.get("history_read_at", now) > OVERLAP:
        return since if due else position, [position if due else since, now + OVERLAP]
    return (since, None) if due else (position, again)


def _follow_suspended(cluster: Cluster, records: Records[schemas.PastJob]) -> None:
    """A job that ends while suspended is dated at its suspension, which can lie before the window. This adds those."""
    shown = {(record.job_id, _submission(record)) for record in records.items}
    gone = [known for known in cluster.facts.get("history_suspended", ()) if tuple(known) not in shown]
    while gone and not cluster.deadline.half_spent():  # the rest wait for the next poll
        records.items += _records_of(cluster, str(gone.pop(0)[0]))
    suspended = [[it.job_id, _submission(it)] for it in records.items if "SUSPENDED" in words(it.state.current)]
    cluster.facts["history_suspended"] = (gone + suspended)[:MAX_SUSPENDED]


def _records_of(cluster: Cluster, job_id: str) -> list[schemas.PastJob]:
    try:
        return cluster.ask(lambda source: source.past_job(job_id)).items
    except ProviderError as error:
        if error.cause is Cause.NOT_FOUND:
            return []
        raise


def _between(start: int, end: int) -> Callable[[Source], Records[schemas.PastJob]]:
    return lambda source: source.past_jobs(start, end)


def outcome(cluster: Cluster, job: JobReport) -> list[JobReport]:
    """The job's ended runs, and the job itself if accounting has not seen its last run end."""
    records = cluster.ask(lambda source: source.past_job(job.native_id))
    records.items = [record for record in records.items if str(record.job_id) == job.native_id]
    runs = _ended_runs(cluster, records)
    last = max(records.items, key=_submission, default=None)
    since = job.submitted_at.timestamp() if job.submitted_at else 0  # an earlier record is of another run, or job
    if last and job.native_id not in records.unreadable and _submission(last) >= since and not past_report(last):
        runs.append(msgspec.structs.replace(job, listed=False))
    return runs


def _submission(record: schemas.PastJob) -> int:
    return number(record.time.submission) or 0


def _ended_runs(cluster: Cluster, records: Records[schemas.PastJob]) -> list[JobReport]:
    def read(job: schemas.PastJob) -> JobReport | None:
        return past_report(job, sizes.units_on(cluster.facts, _hosts(job.nodes)))

    return [report for report in convert_records(records, read, lambda job: job.job_id) if report]


# From the records of the controller and of accounting to reports.


def live_report(job: schemas.Job, waits_on: str = "", units: Units = ()) -> JobReport:
    """It must depend on its arguments alone, so that change detection can skip a record that has not changed."""
    word, *flags = words(job.job_state) or [""]
    if not word:
        raise ValueError("it has no state")
    state = _live_state(word, flags) if word in _STATES else JobState.RUNNING if _hosts(job.nodes) else JobState.QUEUED
    ended, queued = state in ENDED_STATES, state is JobState.QUEUED
    nodes = [] if queued else _hosts(job.nodes)
    size = live_size(job, nodes, units)
    limit = count(job.time_limit)
    start, end = epoch_time(job.start_time), epoch_time(job.end_time)
    ref = _ref(job.qos, job.array_job_id, job.array_task_id, job.array_task_string)
    ref.update(batch=job.batch_flag is not False, requeue=job.requeue is not False)
    ref.update(_het_ref(job.het_job_id, job.het_job_offset))
    if job.resv_name:
        ref["reservation"] = job.resv_name
    if queued and number(job.deadline) and not number(job.time_minimum):  # with a minimum, Slurm trims the limit
        ref["end_by"] = number(job.deadline)
    if state is JobState.SUSPENDED:
        ref["ran"] = number(job.pre_sus_time) or 0
    code, killed_by = _exit_status(job.exit_code, state) if ended else (None, None)
    native_reason = "" if job.state_reason in (None, "None") else job.state_reason or ""
    report = JobReport(
        native_id=str(job.job_id),
        name=job.name or "",
        owner=job.user_name or _uid(job.user_id),
        project=job.account or "",
        partition=job.partition or "",
        state=state,
        native_state=word,
        native_reason=native_reason,
        waits_on=waits_on,
        qos=job.qos or "",
        gpus=size.gpus,
        cards=size.cards,
        gpu_model=size.model,
        holdings=size.holdings,
        submitted_at=epoch_time(job.submit_time),
        # A job cancelled in the queue is given its end as a start time.
        started_at=start if state in HOLDING_STATES or (ended and (nodes or start != end)) else None,
        ended_at=end if ended else None,
        # An unlimited job is given an end a year away; a suspended job's end moves when it resumes.
        deadline=end if limit is not None and state in (JobState.STARTING, JobState.RUNNING) else None,
        estimated_start=start if queued else None,
        time_limit=limit,
        exit_code=code,
        restarts=count(job.restart_cnt),
        details=_details(
            ("QOS", job.qos),
            ("CPUs", number(job.cpus)),
            ("Memory", next((part[4:] for part in (job.tres_req_str or "").split(",") if part[:4] == "mem="), None)),
            ("Reservation", job.resv_name),
            ("Depends on", job.dependency),
        ),
        ref=ref,
    )
    if queued:
        report.reason = why_waiting(native_reason, job.state_description or "")
    elif ended:
        report.reason = _why_ended(word, code, killed_by)
    _set_eligibility(report, job.eligible_time, native_reason in _BLOCKING_REASONS)
    if report.started_at:
        ref.update(_live_log_paths(job, report))
        # Slurm does not count a job that was sent SIGSTOP as suspended, and forgets the figures as it requeues one.
        if state is not JobState.STOPPING and "STOPPED" not in (word, *flags):
            report.changed_at, report.suspended_seconds = _suspension(job, report.started_at, word == "SUSPENDED")
    return _with_identity(report, job.array_task_string)


def _set_eligibility(report: JobReport, eligible_time: schemas.Number, held_back: bool = False) -> None:
    at, until = epoch_time(eligible_time), report.started_at or report.ended_at
    if at and until and at > until:
        at = None
    report.blocked = not report.started_at and (held_back or (at is None and eligible_time is not None))
    stale = at and report.submitted_at and at < report.submitted_at  # 24.11 keeps a resize's time over a requeue
    report.eligible_at = None if report.blocked or stale else at


def _suspension(job: schemas.Job, started_at: datetime, suspended: bool) -> tuple[datetime | None, int | None]:
    """The last change, and the seconds suspended until then. A job that ends while suspended ends at the suspension."""
    start = int(started_at.timestamp())
    switched, ran = number(job.suspend_time), number(job.pre_sus_time)
    changed = max(switched or 0, number(job.resize_time) or 0)
    changed_at = epoch_time(changed) if changed >= start else None  # a resize outlives a requeue
    if switched is None or ran is None or (suspended and switched < start):
        return changed_at, None
    return changed_at, max(0, (changed if suspended else switched) - start - ran)


def past_report(job: schemas.PastJob, units: Units = ()) -> JobReport | None:
    """None for a run that accounting has not seen end: the controller is the authority on those."""
    base, *flags = words(job.state.current) or [""]
    word = next((flag for flag in flags if flag in _ENDING_FLAGS), base)
    start, end = epoch_time(job.time.start), epoch_time(job.time.end)
    # A requeued run is over, and its record does not say what came next.
    state = JobState.LOST if word in ("REQUEUED", "RESIZING") else _base_state(word)
    if state not in ENDED_STATES:
        return None
    if end is None and start is not None:
        end = start + timedelta(seconds=number(job.time.elapsed) or 0)
    submitted = epoch_time(job.time.submission)
    if start and submitted and end and start < submitted <= end:
        start = submitted  # the part after a resize is submitted then, but can carry the whole run's start
    nodes = _hosts(job.nodes)
    entries = gpu_tres(job.tres.allocated) or gpu_tres(job.tres.requested)
    size = past_size(job, nodes, units)
    code, killed_by = _exit_status(job.exit_code, state)
    reason = _why_ended(word, code, killed_by)
    report = JobReport(
        native_id=str(job.job_id),
        name=job.name or "",
        owner=job.user or "",
        project=job.account or "",
        partition=job.partition or "",
        state=state,
        native_state=word,
        reason=f"{reason} by {job.kill_request_user}" if word == "CANCELLED" and job.kill_request_user else reason,
        qos=job.qos or "",
        gpus=size.gpus,
        cards=size.cards,
        gpu_model=size.model,
        holdings=size.holdings,
        submitted_at=submitted,
        started_at=start if nodes else None,
        ended_at=end,
        goes_on=word == "RESIZING",
        time_limit=count(job.time.limit),
        exit_code=code,
        restarts=count(job.restart_cnt),
        listed=False,
        details=_details(("QOS", job.qos)),
        ref=_ref(job.qos, job.array.job_id, job.array.task_id, None)
        | _het_ref(job.het.job_id, job.het.job_offset)
        | _past_log_paths(job),
    )
    _set_eligibility(report, job.time.eligible)
    if report.started_at and end:
        report.accounted = True
        typed = [entry for entry in entries if entry.model and entry.amount]
        if len(typed) > 1 and sum(entry.amount for entry in typed) == report.gpus:  # each model has its own price
            by_model = [Holding(nodes[0] if len(nodes) == 1 else "", it.amount, None, it.model) for it in typed]
            if len(nodes) == 1:
                report.holdings = tuple(by_model)
            else:  # the record does not say which node had which
                report.stints = tuple(Stint(report.started_at, end, holding) for holding in by_model)
        if (suspended := number(job.time.suspended)) is not None:
            # After a resize during a suspension, Slurm stores a date here, and sacct gives that part no elapsed time.
            report.suspended_seconds = max(0, min(suspended, int((end - report.started_at).total_seconds())))
    return _with_identity(report, job.array.task)


def has_known_state(job: Claim) -> bool:
    return next(iter(words(job.job_state)), "") in _STATES


def _base_state(word: str) -> JobState:
    if word not in _STATES:
        raise ValueError(f"the state {word[:30]!r} is not known")
    return _STATES[word]


def _live_state(word: str, flags: list[str]) -> JobState:
    state = _base_state(word)
    if "COMPLETING" in flags:
        return JobState.STOPPING
    if state is JobState.RUNNING and ("CONFIGURING" in flags or "POWER_UP_NODE" in flags):
        return JobState.STARTING
    if state is JobState.RUNNING and "STOPPED" in flags:
        return JobState.SUSPENDED
    return state


def _uid(user_id: schemas.Number) -> str:
    return "" if number(user_id) is None else str(number(user_id))


def _hosts(text: str | None) -> list[str]:
    return hostlist.expand(text) if text and text not in _NO_NODES else []


def _ref(qos: str | None, array: schemas.Number, task: schemas.Number, waiting: str | None) -> dict[str, Any]:
    ref: dict[str, Any] = {"qos": qos or ""}
    if number(array):
        ref["array"] = number(array)
        if waiting:
            ref["waiting"] = waiting.partition("%")[0]
        elif number(task) is not None:
            ref["task"] = number(task)
    return ref


def _with_identity(report: JobReport, waiting: str | None) -> JobReport:
    submitted = int(report.submitted_at.timestamp()) if report.submitted_at else 0
    report.attempt = f"{submitted}.{report.restarts or 0}"
    report.group = str(report.ref.get("array", ""))
    if is_waiting_tasks(report):
        # The record of the waiting tasks later becomes the last task, which is another thing to act on.
        report.attempt += ".waiting"
        report.tasks = task_count(waiting) if waiting else None
        report.label = f"{report.ref['array']}_[{report.ref.get('waiting', '…')}]"
    elif "array" in report.ref:
        report.label = job_address(report)
    elif "part" in report.ref:
        report.label = f"{report.ref['het']}+{report.ref['part']}"
    return report


def _details(*pairs: tuple[str, object]) -> dict[str, str]:
    return {label: str(value) for label, value in pairs if value}


# Job arrays. Waiting tasks share one record, whose job id is also the id of the whole array.


def task_ranges(text: str) -> list[range] | None:
    """Reads `3,5-9:2%4`. None where Slurm has cut the list short, as it does at 64 characters."""
    text = text.partition("%")[0]
    if "..." in text:
        return None
    ranges = []
    for item in text.split(","):
        span = _TASK_SPAN.fullmatch(item)
        if not span or not int(span[1]) <= int(span[2] or span[1]) <= MAX_TASK_ID:
            raise ValueError(f"the array range {item[:30]!r} is impossible")
        ranges.append(range(int(span[1]), int(span[2] or span[1]) + 1, int(span[3] or 1)))
    return ranges


def task_count(text: str) -> int | None:
    if re.fullmatch(r"0x[0-9A-Fa-f]+", text):  # accounting gives a bitmap
        return int(text, 16).bit_count()
    ranges = task_ranges(text)
    total = None if ranges is None else sum(map(len, ranges))
    if total and total > MAX_TASK_ID:
        raise ValueError(f"{total:,} array tasks is impossible")
    return total


def is_waiting_tasks(job: JobReport) -> bool:
    return "array" in job.ref and "task" not in job.ref


def shares_array_id(job: JobReport) -> bool:
    """Whether this row's bare job id would address the whole array."""
    return str(job.ref.get("array")) == job.native_id


def waiting_ranges(job: JobReport) -> list[range] | None:
    return task_ranges(job.ref["waiting"]) if job.ref.get("waiting") else None


def job_address(job: JobReport) -> str:
    """The id that names this row's tasks and no others."""
    if "array" not in job.ref:
        return job.native_id
    if "task" in job.ref:
        return f"{job.ref['array']}_{job.ref['task']}"
    ranges = waiting_ranges(job)
    if not ranges:
        raise ValueError("the row's tasks are not known")
    # Not every Slurm command reads steps, so those are spelt out.
    spans = (f"{r.start}-{r[-1]}" if r.step == 1 and len(r) > 1 else ",".join(map(str, r)) for r in ranges)
    return f"{job.ref['array']}_[{','.join(spans)}]"


def task_ids(job: JobReport) -> set[int]:
    if "task" in job.ref:
        return {job.ref["task"]}
    return {task for span in waiting_ranges(job) or [] for task in span}


# Heterogeneous jobs. Each part has a job id, and that of the first, the leader, can also mean the whole job.


def _het_ref(leader: schemas.Number, offset: schemas.Number) -> dict[str, int]:
    if not (job_id := number(leader)):
        return {}
    part = number(offset)
    return {"het": job_id} if part is None else {"het": job_id, "part": part}


def is_het_leader(job: JobReport) -> bool:
    return str(job.ref.get("het")) == job.native_id


def is_het_follower(job: JobReport) -> bool:
    return "het" in job.ref and not is_het_leader(job)


def het_leader_address(job: JobReport) -> str:
    """The id that names the leader alone.

    A later part must go by its own job id: from v0.0.39, slurmrestd applies an update of `500+1` to the leader.
    """
    return f"{job.ref['het']}+0"


# Why a job waits or ended, in plain words.


def why_waiting(code: str, description: str) -> str:
    head = code.partition(",")[0] or "None"
    if head in _WAIT_REASONS:
        return _WAIT_REASONS[head]
    if limit := _LIMIT_REASON.fullmatch(head):
        return _describe_limit(limit)
    return f"Slurm says: {description or code}"


def _describe_limit(limit: re.Match[str]) -> str:
    whose = "QOS" if limit["holder"] == "QOS" else "account"
    what = _LIMITED_RESOURCES[limit["resource"].lower()][bool(limit["minutes"])]
    if limit["bound"] == "Min":
        return f"It asks for {'fewer' if what.endswith('s') else 'less'} {what} than its {whose} requires"
    if limit["per"] in ("Job", "Node"):
        where = " on one node" if limit["per"] == "Node" else ""
        return f"It asks for more {what} than its {whose} allows one job{where}"
    if limit["per"] == "User":
        return f"Its owner is at their quota of {what}"
    return f"Its {whose} is at its quota of {what}"


def _why_ended(word: str, code: int | None, killed_by: int | None) -> str:
    if word != "FAILED":
        return _END_REASONS.get(word, "")
    if killed_by:
        known = killed_by in list(signal.Signals)
        return f"Killed by signal {killed_by}" + (f" ({signal.Signals(killed_by).name})" if known else "")
    return f"Exit code {code}" if code else "Failed; Slurm gives no exit code"


def _exit_status(value: int | schemas.Exit | None, state: JobState) -> tuple[int | None, int | None]:
    """The exit code and the signal. Zero is believed only of a success: old accounting says 0 for any exit."""
    if isinstance(value, schemas.Exit) and value.status is not None:
        code = count(value.return_code)
        killed_by = number(value.signal.id or value.signal.signal_id) if value.signal else None
    else:
        status = number(value)
        code, killed_by = (None, None) if status is None else (status >> 8 & 0xFF, status & 0x7F)
    if killed_by:
        return None, killed_by
    return (code if code or state is JobState.SUCCEEDED else None), None


def gpu_limit_named(job: schemas.Job | Claim) -> tuple[bool, str] | None:
    """Whether the limit is an association's, and the `reason` of its measure."""
    found = _GPU_LIMIT_REASON.fullmatch(job.state_reason or "")
    return (found[1] == "Assoc", found[2]) if found and words(job.job_state)[:1] == ["PENDING"] else None


def request_signature(job: schemas.Job | Claim) -> str:
    request = (job.state_reason, job.user_name, job.account, job.partition, job.qos, job.tres_req_str)
    return blake2b(repr((*request, number(job.time_limit))).encode(), digest_size=6).hexdigest()


def blocking_quota(facts: Mapping[str, Any], job: schemas.Job) -> str:
    """The key of the quota that a job waits on. Slurm names only the kind of limit.

    The quotas feed works out which one it is, and stores that in the facts under a signature of the request, so that
    the jobs feed need not read accounting.
    """
    return str(facts.get("waits", {}).get(request_signature(job), "")) if gpu_limit_named(job) else ""


# Where a batch job writes its output: sbatch's filename patterns, filled in as slurmd does.


def _live_log_paths(job: schemas.Job, report: JobReport) -> dict[str, str]:
    if job.batch_flag is False or job.standard_output is None:
        return {}
    default = "slurm-%A_%a.out" if "array" in report.ref else "slurm-%j.out"
    folder, host = job.current_working_directory, job.batch_host
    return _log_paths(
        job.stdout_expanded or expand_filename_pattern(job.standard_output or default, folder, host, report),
        job.stderr_expanded or expand_filename_pattern(job.standard_error, folder, host, report),
    )


def _past_log_paths(job: schemas.PastJob) -> dict[str, str]:
    """Accounting keeps them from Slurm 24.05."""
    return _log_paths(job.stdout_expanded or "", job.stderr_expanded or "")


def _log_paths(stdout: str, stderr: str) -> dict[str, str]:
    both = {"stdout": stdout, "stderr": "" if stderr == stdout else stderr}
    return {part: path for part, path in both.items() if path[:1] == "/" and len(path) <= MAX_PATH and "\0" not in path}


def expand_filename_pattern(pattern: str | None, folder: str | None, host: str | None, job: JobReport) -> str:
    """Empty where a symbol's value is not known."""
    if not pattern or len(pattern) > MAX_PATH:
        return ""
    if "\\" in pattern:  # it turns all symbols off
        return posixpath.join(folder or "", re.sub(r"\\(\\?)", r"\1", pattern))
    task, job_id = job.ref.get("task", NO_VALUE), int(job.native_id)
    numbers = {"A": job.ref.get("array", job_id), "a": task, "b": task % 10, "J": job_id, "j": job_id}
    numbers |= {"n": 0, "t": 0, "r": job.restarts or 0}
    texts = {"N": host, "s": "batch", "u": job.owner, "x": job.name}

    def value(symbol: re.Match[str]) -> str:
        if symbol[2] in numbers:
            return str(numbers[symbol[2]]).zfill(min(int(symbol[1] or 0), MAX_PADDING))
        return (texts.get(symbol[2]) or "\0") if symbol[2] else "%"

    path = _FILENAME_SYMBOL.sub(value, pattern)
    if pattern[0] != "/":  # judged before the symbols, since a job's name may start with a slash
        path = f"{folder.rstrip('/')}/{path}" if folder else ""
    return "" if "\0" in path else path
