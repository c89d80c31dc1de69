"""Where a batch job writes its output: sbatch's filename patterns, filled in as slurmd does."""

import posixpath
import re

from fleet.providers.reports import JobReport
from fleet.providers.slurm import schemas
from fleet.providers.slurm.schemas import NO_VALUE

MAX_PATH = 4096
MAX_PADDING = 10

_FILENAME_SYMBOL = re.compile(r"%(?:%|([0-9]{0,9})([AabJjNnrSstux]))")


def live_log_paths(job: schemas.Job, report: JobReport) -> dict[str, str]:
    if job.batch_flag is False or job.standard_output is None:
        return {}
    default = "slurm-%A_%a.out" if "array" in report.ref else "slurm-%j.out"
    folder, host = job.current_working_directory, job.batch_host
    return _log_paths(
        job.stdout_expanded or expand_filename_pattern(job.standard_output or default, folder, host, report),
        job.stderr_expanded or expand_filename_pattern(job.standard_error, folder, host, report),
    )


def past_log_paths(job: schemas.PastJob) -> dict[str, str]:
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
