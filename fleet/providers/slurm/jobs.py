"""From the controller's job records, and accounting's, to reports."""

from datetime import timedelta
from typing import Any

from fleet.providers.reports import ENDED_STATES, HOLDING_STATES, Holding, JobReport, JobState
from fleet.providers.slurm import arrays, gres, heterogeneous, output, reasons, wire
from fleet.providers.slurm.wire import count, moment, number, words
from fleet.providers.utils import hostlist

_FAILURES = "FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE OUT_OF_MEMORY LAUNCH_FAILED"
# Up to v0.0.39 a flag stands in place of the base state, so flags are here too.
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


def live_report(job: wire.Job, waits_on: str = "") -> JobReport:
    """It depends on its arguments alone, which lets a listing skip the records that it has seen."""
    word, *flags = words(job.job_state) or [""]
    if not word:
        raise ValueError("it has no state")
    state = _live_state(word, flags) if word in _STATES else JobState.RUNNING if _hosts(job.nodes) else JobState.QUEUED
    ended, queued = state in ENDED_STATES, state is JobState.QUEUED
    nodes = [] if queued else _hosts(job.nodes)
    gpus = _live_gpus(job)
    limit = count(job.time_limit)
    start, end = moment(job.start_time), moment(job.end_time)
    ref = _ref(job.qos, job.array_job_id, job.array_task_id, job.array_task_string)
    ref.update(batch=job.batch_flag is not False, requeue=job.requeue is not False)
    ref.update(heterogeneous.ref(job.het_job_id, job.het_job_offset))
    if job.resv_name:
        ref["reservation"] = job.resv_name
    if queued and number(job.deadline) and not number(job.time_minimum):  # with a minimum, Slurm trims the limit
        ref["end_by"] = number(job.deadline)
    if state is JobState.SUSPENDED:
        ref["ran"] = number(job.pre_sus_time) or 0
    code, killed_by = reasons.exit_of(job.exit_code, state) if ended else (None, None)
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
        gpus=gpus.total,
        gpu_model=gpus.model,
        holdings=_holdings(nodes, job.gres_detail or [], gpus),
        submitted_at=moment(job.submit_time),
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
        report.reason = reasons.why_waiting(native_reason, job.state_description or "")
    elif ended:
        report.reason = reasons.why_ended(word, code, killed_by)
    if report.started_at:
        ref.update(output.live_paths(job, report))
    return _identified(report, job.array_task_string)


def past_report(job: wire.PastJob) -> JobReport | None:
    """None for a run that accounting has not seen end: the controller is the authority on those."""
    base, *flags = words(job.state.current) or [""]
    word = next((flag for flag in flags if flag in _ENDING_FLAGS), base)
    start, end = moment(job.time.start), moment(job.time.end)
    # A requeued run is over, and its record does not say what came next.
    state = JobState.LOST if word in ("REQUEUED", "RESIZING") else _base_state(word)
    if state not in ENDED_STATES:
        return None
    if end is None and start is not None:
        end = start + timedelta(seconds=number(job.time.elapsed) or 0)
    submitted = moment(job.time.submission)
    if start and submitted and end and start < submitted <= end:
        start = submitted  # the part after a resize is submitted then, but can carry the whole run's start
    nodes = _hosts(job.nodes)
    entries = gpu_tres(job.tres.allocated) or gpu_tres(job.tres.requested)
    gpus = gres.tres_total(entries) if entries else None
    code, killed_by = reasons.exit_of(job.exit_code, state)
    reason = reasons.why_ended(word, code, killed_by)
    report = JobReport(
        native_id=str(job.job_id),
        name=job.name or "",
        owner=job.user or "",
        project=job.account or "",
        partition=job.partition or "",
        state=state,
        native_state=word,
        reason=f"{reason} by {job.kill_request_user}" if word == "CANCELLED" and job.kill_request_user else reason,
        gpus=gpus.total if gpus else None,
        gpu_model=gpus.model if gpus else "",
        holdings=_holdings(nodes, [], gpus),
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
        | heterogeneous.ref(job.het.job_id, job.het.job_offset)
        | output.past_paths(job),
    )
    return _identified(report, job.array.task)


def has_known_state(job: wire.Job) -> bool:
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


def _uid(user_id: wire.Number) -> str:
    return "" if number(user_id) is None else str(number(user_id))


def _hosts(text: str | None) -> list[str]:
    return hostlist.expand(text) if text and text not in _NO_NODES else []


def _live_gpus(job: wire.Job) -> gres.Gpus:
    held = gres.summed(entry for detail in job.gres_detail or [] for entry in gres.gpu_entries(detail))
    if held.total:
        return held
    for tres in (job.tres_alloc_str, job.tres_req_str):
        if entries := gres.gpu_entries(tres):
            return gres.tres_total(entries)
    # Sites that do not track GPUs in accounting leave only the request.
    nodes = number(job.node_count) or 1
    for request, times in (
        (job.tres_per_job, 1),
        (job.tres_per_node, nodes),
        (job.tres_per_task, number(job.tasks) or 1),
        (job.tres_per_socket, nodes * (number(job.sockets_per_node) or 1)),
    ):
        if entries := gres.gpu_entries(request):
            return gres.summed(entries, times)
    return held


def gpu_tres(listed: list[wire.Tres] | None) -> list[gres.Resource]:
    named = (((tres.name or "").partition(":"), tres) for tres in listed or [] if tres.type == "gres")
    return [
        gres.Resource(name, model, number(tres.count) or 0, "") for (name, _, model), tres in named if name == "gpu"
    ]


def _holdings(nodes: list[str], details: list[str], gpus: gres.Gpus | None) -> tuple[Holding, ...]:
    if len(details) != len(nodes):  # then which string is whose cannot be told
        each = gpus.total if gpus and (len(nodes) == 1 or not gpus.total) else None
        return tuple(Holding(node, each, None, gpus.model if gpus else "") for node in nodes)
    holdings: list[Holding] = []
    for node, detail in zip(nodes, details, strict=True):
        entries = [entry for entry in gres.gpu_entries(detail) if entry.amount]
        for entry in entries:
            slots = [Holding(node, 1, index, entry.model) for index in entry.indices()]
            holdings += slots or [Holding(node, entry.amount, None, entry.model)]
        if not entries:
            holdings.append(Holding(node, 0))
    return tuple(holdings)


def _ref(qos: str | None, array: wire.Number, task: wire.Number, waiting: str | None) -> dict[str, Any]:
    ref: dict[str, Any] = {"qos": qos or ""}
    if number(array):
        ref["array"] = number(array)
        if waiting:
            ref["waiting"] = waiting.partition("%")[0]
        elif number(task) is not None:
            ref["task"] = number(task)
    return ref


def _identified(report: JobReport, waiting: str | None) -> JobReport:
    submitted = int(report.submitted_at.timestamp()) if report.submitted_at else 0
    report.attempt = f"{submitted}.{report.restarts or 0}"
    report.group = str(report.ref.get("array", ""))
    if arrays.is_waiting_tasks(report):
        # The record of the waiting tasks later becomes the last task, which is another thing to act on.
        report.attempt += ".waiting"
        report.tasks = arrays.task_count(waiting) if waiting else None
        report.label = f"{report.ref['array']}_[{report.ref.get('waiting', '…')}]"
    elif "array" in report.ref:
        report.label = arrays.address(report)
    elif "part" in report.ref:
        report.label = f"{report.ref['het']}+{report.ref['part']}"
    return report


def _details(*pairs: tuple[str, object]) -> dict[str, str]:
    return {label: str(value) for label, value in pairs if value}
