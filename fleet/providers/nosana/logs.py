"""The log of an ended job, which its node uploads with the results."""

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nosana import schemas
from fleet.providers.nosana.client import NosanaClient
from fleet.providers.nosana.jobs import JobLookup, read_record
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, LogTail
from fleet.providers.utils.text import clean


def why_no_log(job: JobReport) -> str:
    if job.kind is JobKind.SERVICE:
        return "A deployment has no log of its own. Open one of its jobs."
    if job.state not in ENDED_STATES and job.native_state not in schemas.ENDED:
        return "Nosana shows a job's log only once the job has ended."
    return "" if job.started_at else "It never started, so it has no log."


def read_log(client: NosanaClient, job: JobReport, part: str, max_bytes: int) -> LogTail:
    record = read_record(client, JobLookup.of(job))
    result = record.result if record else None
    if not (record and result):
        raise ProviderError(Cause.NOT_FOUND, "Nosana has no results for this job, so it has no log.")
    operations: dict[str, schemas.Operation] = {}
    for number, operation in enumerate(result.op_states, 1):
        name = clean(operation.operation_id or "", 100) or "operation"
        operations[f"{name} {number}" if name in operations else name] = operation
    if part not in operations:
        failed = (name for name, operation in operations.items() if operation.exit_code or operation.error)
        part = next(failed, list(operations)[-1])
    try:
        lines = msgspec.json.decode(operations[part].logs, type=list[schemas.LogLine] | None) or []
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise ProviderError(Cause.BAD_REPLY, "The job's node handed in a log that cannot be read.") from None
    texts = (line.log for line in lines if line.log and line.type != "stdin")
    # Redacted before it is cut, or the cut could leave half a secret.
    data = record.redact("".join(text if text.endswith(("\n", "\r")) else f"{text}\n" for text in texts)).encode()
    return LogTail(
        text=data[-max_bytes:].decode(errors="ignore"),
        cut=len(data) > max_bytes,
        part=part,
        parts=tuple(operations),
    )
