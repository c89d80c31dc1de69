"""How a job really ended. Nosana has no failed state: COMPLETED only means that it is over."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from fleet.providers.nosana import wire
from fleet.providers.nosana.records import JobRecord
from fleet.providers.reports import JobState, Panel

RESULT_PATIENCE = timedelta(minutes=5)


@dataclass(frozen=True)
class Outcome:
    state: JobState
    reason: str = ""
    native_reason: str = ""
    exit_code: int | None = None


# The first that any operation shows decides. A stopped container exits with 137, so causes come before codes.
_CAUSES = {
    "hostShutDown": (JobState.FAILED, "Its host shut down"),
    "OOMKilled": (JobState.FAILED, "It ran out of memory"),
    "jobStopped": (JobState.STOPPED, "It was stopped"),
    "jobExpired": (JobState.FAILED, "It reached its time limit"),
}


def outcome_of(record: JobRecord) -> Outcome:
    """Of a job that has ended."""
    result, known = record.result, record.wanted.known
    if not result and known and known.state in (JobState.SUCCEEDED, JobState.FAILED, JobState.STOPPED):
        # Results that have gone since do not undo what they said.
        return Outcome(known.state, known.reason, known.ref.get("cause", ""), known.ref.get("exit_code"))
    operations = result.op_states if result else []
    codes = [_exit_code(operation) for operation in operations]
    code = next(filter(None, codes), 0 if codes and None not in codes else None)
    flags = {flag for operation in operations for flag in _flags(operation)}
    for flag, (state, reason) in _CAUSES.items():
        if flag in flags:
            return Outcome(state, reason, flag, code)
    if record.state == "STOPPED":
        started = wire.from_epoch(record.latest.time_start)
        return Outcome(JobState.STOPPED, "It was stopped" if started else "It was stopped before it started", "", code)
    if error := next((operation.error for operation in operations if operation.error), None):
        reason = record.masked(error.message or error.event) or "Its node reported an error"
        return Outcome(JobState.FAILED, reason, record.masked(error.event), code)
    if code:
        return Outcome(JobState.FAILED, f"It exited with code {code}", "", code)
    if result and "failed" in (result.status, *(operation.status for operation in operations)):
        return Outcome(JobState.FAILED, "Its node reported a failure", "", code)
    if code == 0:
        return Outcome(JobState.SUCCEEDED, exit_code=0)
    if result:
        return Outcome(JobState.LOST, "It ended, and its results do not say how")
    if record.ended_at and abs(datetime.now(UTC) - record.ended_at) < RESULT_PATIENCE:
        return Outcome(JobState.STOPPING, "It has ended, and its node has not yet handed in the results")
    return Outcome(JobState.LOST, "It ended, and Nosana has no readable results that say how")


def operations_panel(record: JobRecord) -> tuple[Panel, ...]:
    result = record.result
    if not result:
        return ()

    def row(operation: wire.Operation) -> tuple[str, ...]:
        notes = [_CAUSES[flag][1] for flag in _flags(operation)]
        notes += [record.masked(operation.error.message)] if operation.error else []
        code = _exit_code(operation)
        return operation.operation_id or "", operation.status or "", "" if code is None else str(code), ". ".join(notes)

    return (Panel("Operations", ("Operation", "Status", "Exit code", "Diagnosis"), tuple(map(row, result.op_states))),)


def _exit_code(operation: wire.Operation) -> int | None:
    container = operation.diagnostics.state if operation.diagnostics else None
    return container.exit_code if operation.exit_code is None and container else operation.exit_code


def _flags(operation: wire.Operation) -> list[str]:
    diagnostics = operation.diagnostics or wire.Diagnostics()
    reason, container = diagnostics.reason or wire.StopReason(), diagnostics.state or wire.ContainerState()
    raised = {
        "hostShutDown": reason.host_shut_down,
        "OOMKilled": container.oom_killed,
        "jobStopped": reason.job_stopped,
        "jobExpired": reason.job_expired,
    }
    return [flag for flag, value in raised.items() if value]
