"""Stopping and rerunning batch jobs."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from fleet.providers.base import Ability, Evidence, Order, Plan, StoredJobs
from fleet.providers.dhbw import batch, wire
from fleet.providers.dhbw.api import DhbwApi, refusal, same_person
from fleet.providers.dhbw.batch_reading import PATH, SHORT_PAGE, read_one
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records, segment
from fleet.providers.reports import ENDED_STATES, JobReport, JobState

GONE = "The platform no longer has the job, or the token may not see it."
DELETED = "It ended just before a stop arrived, so the platform deleted its record. How it ended is not known"


def abilities(job: JobReport, facts: Mapping[str, Any]) -> dict[str, Ability]:
    what = "Cancels the job. Its command gets time to save, 120 seconds by default, and is then killed."
    if job.state is JobState.QUEUED:
        what = "Cancels the job, which loses its place in the queue."
    what += " If it ends just before the stop arrives, the platform deletes its record and its log instead."
    return {
        "stop": Ability("It has ended." if job.state in ENDED_STATES else "", what),
        "extend": Ability("DHBW Cloud cannot extend a job."),
        "rerun": _rerun_ability(job, facts.get("owner")),
    }


def _rerun_ability(job: JobReport, owner: str | None) -> Ability:
    if not same_person(job.owner, owner):
        return Ability("A rerun would run as the token's owner, in their home, so only their own jobs can be rerun.")
    if job.state is JobState.LOST:
        return Ability(GONE)
    if job.state not in ENDED_STATES:
        return Ability("Stop it first: a second copy would run beside it and write to the same files.")
    amount = f"up to {job.gpus * job.time_limit / 60:g} GPU-hours" if job.gpus and job.time_limit else "GPU-hours"
    named = job.name not in ("", job.native_id)
    folder = f" It keeps its name, and may overwrite the output and checkpoints in ~/jobs/{job.name}." if named else ""
    return Ability(
        consequence=f"Submits it again as a new job, which uses {amount} of the budget of {job.project}. "
        f"It runs in the project's present environment.{folder}",
        spends=True,
    )


def plan(api: DhbwApi, order: Order, job: JobReport) -> Plan:
    if order.verb == "stop":
        return _plan_stop(api, job)
    request = _request(_original(api, job))
    expect: dict[str, Any] = {"before": [copy.id for copy in _copies(api, request)]}

    def submit() -> str:
        try:
            reply = api.call("POST", PATH, json=request)
        except ProviderError as error:
            if "command" in request and request["command"][:24] in str(error):
                said = "Its answer quotes the command, so it is not kept."
                raise ProviderError(error.cause, f"{api.title} answered HTTP {error.status}. {said}") from None
            raise
        expect["id"] = api.decode(reply, wire.Job).id
        return f"Accepted as {expect['id']}."

    return Plan(submit, expect)


def _plan_stop(api: DhbwApi, job: JobReport) -> Plan:
    expect: dict[str, Any] = {}

    def stop() -> str:
        # One route cancels a live job, and deletes an ended one.
        expect["deleted"] = api.call("DELETE", f"{PATH}/{segment(job.native_id)}").status == 204
        return "Deleted the record of the ended job." if expect["deleted"] else "Accepted the stop."

    return Plan(stop, expect)


def _original(api: DhbwApi, job: JobReport) -> wire.JobWithCommand:
    original = read_one(api, job.native_id, wire.JobWithCommand)
    if original is None:
        raise refusal(GONE)
    if not (original.command or original.notebook):
        raise refusal("The platform does not tell what the job ran.")
    return original


def _request(job: wire.JobWithCommand) -> dict[str, Any]:
    request = {
        "project": job.project,
        "name": job.name if job.name != job.id else "",  # one that had no name goes by its id
        "gpu_class": job.gpu_class,
        **({"notebook": job.notebook} if job.notebook else {"command": job.command}),
        "working_dir": job.working_dir,
        "max_hours": job.max_hours,
        "llm_project": job.llm_project or "none",  # left out, it would get a key that the original did not have
        "preemptible": job.guaranteed is False,
    }
    return {name: value for name, value in request.items() if value}


def _copies(api: DhbwApi, request: Mapping[str, Any]) -> list[wire.JobWithCommand]:
    """Those of the owner's newest jobs that such a request would make."""
    raws = api.pages(PATH, limit=SHORT_PAGE, enough=lambda page: True)
    records = Records[wire.JobWithCommand]().read(raws, wire.JobWithCommand, lambda job: job, lambda plain: plain["id"])
    if not records.complete:
        raise ProviderError(Cause.BAD_REPLY, f"The list of jobs is not complete. {records.notices[0]}")
    # The platform may grant another priority than was asked for.
    wanted = {**request, "preemptible": None}
    return [job for job in records.items if {**_request(job), "preemptible": None} == wanted]


def check(api: DhbwApi, stored_jobs: StoredJobs, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
    if expect.get("deleted"):
        message = (
            "The job had already ended, so the platform deleted its record and its log instead of stopping it. "
            "Its output and files are still in the owner's home, under ~/jobs."
        )
        return Evidence(False, message, [replace(job, state=JobState.LOST, reason=DELETED, listed=False)])
    job_id = job.native_id if order.verb == "stop" else expect.get("id") or _only_new_copy(api, job, expect["before"])
    if not job_id:
        return Evidence(None, "No job is listed that is certainly the rerun.")
    if (found := read_one(api, job_id, wire.Job)) is None:
        return Evidence(None, GONE)
    jobs = batch.reports(found, stored_jobs.jobs([job_id]).get(job_id))
    state = jobs[-1].state
    if order.verb == "rerun":
        if found.reason == "CreateFailed":
            return Evidence(False, f"The platform could not create the new job {job_id} in its cluster.", jobs)
        return Evidence(True, f"Submitted again as {job_id}.", jobs)
    if state not in ENDED_STATES:
        return Evidence(None, f"The job is still {found.state}.", jobs)
    if state is JobState.STOPPED:
        return Evidence(True, "The job is cancelled.", jobs)
    return Evidence(False, f"The job had {found.state} before the stop reached it.", jobs)


def _only_new_copy(api: DhbwApi, job: JobReport, before: list[str]) -> str:
    copies = _copies(api, _request(_original(api, job)))
    new = [copy.id for copy in copies if copy.id not in (*before, job.native_id)]
    return new[0] if len(new) == 1 else ""
