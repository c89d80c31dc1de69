"""What can be done to a job or a deployment, and what it will cost."""

from fleet.providers.base import Ability, Param
from fleet.providers.nosana import wire
from fleet.providers.nosana.deployments import Notes, notes_of
from fleet.providers.nosana.jobs import dollars
from fleet.providers.nosana.records import origin_of
from fleet.providers.reports import ENDED_STATES, JobReport
from fleet.providers.utils.text import exact_minutes

SHORTEST_LIMIT, LONGEST_LIMIT = 60, 525_600  # minutes; the first is Nosana's
STOPPABLE = ("RUNNING", "ERROR", "INSUFFICIENT_FUNDS")
STARTABLE = ("DRAFT", "STOPPED", "ERROR")
_ARCHIVED = "It is archived, and Nosana lets nothing change it."


def job_abilities(job: JobReport) -> dict[str, Ability]:
    return {"stop": _stop(job), "extend": _extend(job), "rerun": _rerun(job)}


def _is_over(job: JobReport) -> bool:
    return job.state in ENDED_STATES or job.native_state in wire.ENDED


def _spending(rate: float | None, each: str = "") -> str:
    price = "a rate that Nosana has not given" if rate is None else f"about {dollars(rate)} an hour{each}"
    return f"Credits are used at {price}."


def _stop(job: JobReport) -> Ability:
    if _is_over(job):
        return Ability("It has already ended.")
    if origin_of(job).replaced:
        return Ability("Its deployment would replace it with another paid job. Stop the deployment instead.")
    if job.native_state == "QUEUED":
        return Ability(consequence="It is taken off its market's queue.")
    return Ability(consequence="Its containers are stopped, and whatever they have not saved elsewhere is lost.")


def _extend(job: JobReport) -> Ability:
    if _is_over(job):
        return Ability("It has already ended.")
    if origin_of(job).rotated:
        return Ability(
            "Its deployment replaces it at a set time, so added time would be paid for and never used. "
            "Change the deployment's time limit instead."
        )
    if not job.ref.get("seconds"):
        return Ability("Nosana does not show its time limit yet, so an extension could not be checked.")
    return Ability(consequence=_spending(job.ref.get("rate")), spends=True)


def _rerun(job: JobReport) -> Ability:
    if origin_of(job).confidential:
        return Ability("Its definition is confidential, so only its deployment can post it. Start the deployment.")
    if not _is_over(job):
        return Ability("Stop it first: a rerun would be a second paid job beside it.")
    if not (job.time_limit and all(job.ref.get(name) for name in ("ipfs", "market", "seconds"))):
        return Ability("Nosana no longer has its definition and time limit.")
    rate = job.ref.get("rate")
    total = "" if rate is None else f" That is about {dollars(rate * job.ref['seconds'] / 3600)} if it runs to the end."
    what = f"A new job of up to {exact_minutes(job.time_limit)} is posted to the same market, outside any deployment."
    return Ability(consequence=f"{what} {_spending(rate)}{total}", spends=True)


def deployment_abilities(deployment: JobReport) -> dict[str, Ability]:
    status, notes = deployment.native_state, notes_of(deployment)
    spending = _spending(notes.rate, " for each job")
    stop = Ability(consequence="All its jobs are stopped, and it posts no more until it is started again.")
    start = Ability(consequence=f"{_posting(deployment, notes)} {spending}", label="Start", spends=True)
    minutes = Param(
        "minutes",
        "integer",
        "Minutes for each job",
        "The new total, not the time to add. Only operators can raise it.",
        initial=deployment.time_limit,
        minimum=SHORTEST_LIMIT,
        maximum=LONGEST_LIMIT,
    )
    reach = "It applies to later jobs only."
    if notes.strategy in ("SIMPLE-EXTEND", "INFINITE") and status == "RUNNING":
        reach = "Running jobs are lengthened to it, and never shortened."
    limit = Ability(consequence=f"{reach} {spending}", spends=True, params=(minutes,))
    return {
        "stop": stop if status in STOPPABLE else Ability(_why_not(status, "stop")),
        "extend": Ability("A deployment has no end to put off. Change its time limit instead."),
        "rerun": start if status in STARTABLE else Ability(_why_not(status, "start"), label="Start"),
        "set_limit": Ability(_ARCHIVED) if status == "ARCHIVED" else limit,
    }


def _posting(deployment: JobReport, notes: Notes) -> str:
    jobs = "its jobs" if notes.replicas is None else f"{notes.replicas} job{'' if notes.replicas == 1 else 's'}"
    length = f" of {exact_minutes(deployment.time_limit)}" if deployment.time_limit else ""
    after = {
        "SIMPLE-EXTEND": ", and keeps extending until it is stopped",
        "INFINITE": ", and posts replacements until it is stopped",
        "SCHEDULED": " at each scheduled time, until it is stopped",
    }.get(notes.strategy, "")
    return f"It posts {jobs}{length}{after}."


def _why_not(status: str, verb: str) -> str:
    if status == "ARCHIVED":
        return _ARCHIVED
    if status == "INSUFFICIENT_FUNDS":  # Nosana would accept it, and queue a second task to post the jobs
        return (
            "Nosana is still trying to post its jobs, so a start could post them twice and double the bill. "
            "Add credits, and it goes on by itself."
        )
    words = "a draft" if status == "DRAFT" else status.lower()
    return f"Nosana cannot {verb} a deployment that is {words}."
