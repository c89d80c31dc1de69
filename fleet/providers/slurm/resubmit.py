"""Running a job again as a new job, once the controller has forgotten it.

sbatch runs as the job's owner, so the script and its options can do nothing that the owner could not. The copy is
submitted held, and released only once Slurm shows that it has the same owner and the same number of GPUs.
"""

import re
from collections.abc import Mapping
from typing import Any

from fleet.providers.base import Evidence, Plan
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import JobReport
from fleet.providers.slurm import arrays, gres, wire
from fleet.providers.slurm.cli import OWNER_PATTERN
from fleet.providers.slurm.cluster import Cluster
from fleet.providers.slurm.jobs import gpu_tres

_WRAP_HEADER = "# This script was created by sbatch --wrap.\n\n"
_SHORT_FLAGS = set("HhIkOQsVvW")
_LONG_FLAGS = {
    *("contiguous", "exclusive", "get-user-env", "hold", "ignore-pbs", "nice", "no-kill", "no-requeue", "overcommit"),
    *("oversubscribe", "parsable", "propagate", "quiet", "reboot", "requeue", "spread-job", "use-min-nodes"),
    *("verbose", "wait"),
}
# Options that belonged to the first submission only, or that are set anew.
_DROPPED = {"array", "a", "begin", "b", "deadline", "dependency", "d", "quiet", "Q", "wait", "W", "chdir", "D"}


def plan(cluster: Cluster, job: JobReport) -> Plan:
    if not re.fullmatch(OWNER_PATTERN, job.owner, re.ASCII):
        raise _refusal("its owner's name cannot be passed to a command safely")
    records = [past for past in cluster.commands.past_job(job.native_id).items if str(past.job_id) == job.native_id]
    past = records[-1] if records else None
    submitted = job.submitted_at and int(job.submitted_at.timestamp())
    if past is None or past.user != job.owner or submitted != wire.number(past.time.submission):
        raise _refusal("accounting no longer has it as the last job with this id")
    address = arrays.address(job)
    script = cluster.commands.script(address)
    if not script:
        raise _refusal(
            "accounting does not have its script. AccountingStoreFlags=job_script keeps those of future jobs"
        )
    options = submitted_options(cluster.commands.submit_line(address), script.decode(errors="replace"))
    options += ["--hold", f"--job-name={past.name}", f"--chdir={past.working_directory}"]
    # These can have come from the first submission's environment, which the copy does not have.
    recorded = {"time": job.time_limit, "account": past.account, "partition": past.partition, "qos": past.qos}
    options += [f"--{name}={value}" for name, value in recorded.items() if value]
    model = gres.tres_total(gpu_tres(past.tres.requested)).model
    if "task" in job.ref:
        options.append(f"--array={job.ref['task']}")
    expect: dict[str, Any] = {"copy": None}

    def send() -> str:
        copy_id = cluster.commands.submit(job.owner, options, script)
        try:
            copy = cluster.job(copy_id)
            faithful = copy is not None and (copy.owner, copy.gpus, copy.tasks) == (job.owner, job.gpus, 1)
            faithful = faithful and copy is not None and model in ("", copy.gpu_model)
            if faithful:
                cluster.commands.release(copy_id)
            else:
                cluster.commands.cancel(copy_id)
        except ProviderError as error:
            raise ProviderError(Cause.SERVER, f"Job {copy_id} was submitted, and may still be held. {error}") from None
        if not faithful:
            raise _refusal(f"the copy, job {copy_id}, got another owner or GPU request, and was cancelled unstarted")
        expect["copy"] = copy_id
        return f"Submitted batch job {copy_id}"

    return Plan(send, expect)


def check(cluster: Cluster, expect: Mapping[str, Any]) -> Evidence:
    copy = cluster.job(expect["copy"]) if expect["copy"] else None
    if copy is None:
        return Evidence(None, "Look for a held copy among the owner's jobs.")
    return Evidence(True, f"Submitted again as job {copy.native_id}.", [copy])


def submitted_options(line: str, script: str) -> list[str]:
    """sbatch's options from the recorded command line. Slurm records it without quotes, so any doubt is a refusal."""
    if _WRAP_HEADER in script:
        command = script.partition(_WRAP_HEADER)[2].rstrip("\n")
        line = line.replace(f" --wrap={command}", "", 1).replace(f" --wrap {command}", "", 1)
    program, *rest = line.split() or [""]
    if not program.endswith("sbatch"):
        raise _refusal("it was not submitted with sbatch")
    options: list[str] = []
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word.startswith("--"):
            name = word[2:].partition("=")[0]
            takes_next = "=" not in word and name not in _LONG_FLAGS
        else:
            name = word[1:2]
            takes_next = len(word) == 2 and name not in _SHORT_FLAGS
        if name in ("", "wrap") or (takes_next and not rest):
            raise _refusal("its command line cannot be read back with certainty")
        option = [word, rest.pop(0)] if takes_next else [word]
        if name not in _DROPPED:
            options += option
    if len(rest) > (0 if _WRAP_HEADER in script else 1):
        raise _refusal("its command line has script arguments or spaces, and Slurm does not record their quoting")
    return options


def _refusal(why: str) -> ProviderError:
    return ProviderError(Cause.REFUSED, f"The job cannot be copied faithfully: {why}.")
