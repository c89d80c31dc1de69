"""What can be done to each job and node now, or why not."""

from fleet.providers.base import Ability, Param
from fleet.providers.hydra.family import DELETING
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, JobState, NodeReport

NO_EXTEND = Ability("Nothing on Hydra has a time limit to extend.")


def job_abilities(job: JobReport) -> dict[str, Ability]:
    by_kind = {JobKind.BATCH: _fine_tune, JobKind.SERVICE: _serving, JobKind.TRANSFER: _pre_pull}
    leaving = "It is being deleted." if job.native_state == DELETING else ""
    gone = leaving if job.listed else "Hydra no longer lists it."
    return {"extend": NO_EXTEND, **by_kind[job.kind](job, gone)}


def _fine_tune(job: JobReport, gone: str) -> dict[str, Ability]:
    name = job.name or job.native_id
    return {
        "stop": Ability("Hydra cannot stop a fine-tune job. Deleting it is the only way to end it."),
        "rerun": Ability("Hydra cannot rerun a fine-tune job, and does not give back what it was created with."),
        "delete": Ability(
            gone,
            "This removes the job and its runtime resources from Hydra for good. Training that is under way ends.",
            params=(Param("name", "typed", "The job's name", expected=name),),
        ),
    }


def _serving(job: JobReport, gone: str) -> dict[str, Ability]:
    stopped = job.state is JobState.STOPPED
    not_stopped = "It has failed: stop it first." if job.state is JobState.FAILED else "It is not stopped."
    takes = f"takes {job.gpus} GPU{'s' * (job.gpus != 1)}" if job.gpus else "takes its resources"
    return {
        "stop": Ability(
            gone or ("It is already stopped." if stopped else ""),
            "The model stops answering requests. Its settings are kept, so it can be started again.",
        ),
        "rerun": Ability(
            gone or ("" if stopped else not_stopped),
            f"The model is deployed again, and {takes} until it is stopped. "
            "That costs money where the installation bills for it; Hydra gives no rate.",
            label="Start",
            spends=True,
        ),
    }


def _pre_pull(job: JobReport, gone: str) -> dict[str, Ability]:
    return {
        "stop": Ability("Hydra cannot stop a pre-pull."),
        "rerun": Ability(
            gone or ("" if job.state in ENDED_STATES else "It has not ended yet."),
            "The source is downloaded again, and may replace the files at its path in the storage.",
        ),
    }


def node_abilities(node: NodeReport) -> dict[str, Ability]:
    cordoned = node.ref["cordoned"]
    return {
        "drain": Ability(
            "It is already cordoned." if cordoned else "",
            "No new pod is placed on it. What runs there goes on. The reason is kept only in gpudeck.",
            label="Cordon",
        ),
        "resume": Ability("" if cordoned else "It is not cordoned.", "It takes new pods again.", label="Uncordon"),
    }
