"""Model servings. A stopped one stays listed, and starting it begins a new attempt."""

from fleet.providers.hydra import wire
from fleet.providers.hydra.family import DELETING, Family, Found
from fleet.providers.hydra.places import Place
from fleet.providers.hydra.runs import Run
from fleet.providers.hydra.values import count, resource_details
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, JobState


class Servings(Family[wire.Serving]):
    kind = JobKind.SERVICE
    shape = wire.Serving
    states = {
        "DEPLOYING": JobState.STARTING,
        "RUNNING": JobState.RUNNING,
        "SCALING": JobState.RUNNING,
        "STOPPED": JobState.STOPPED,
        "FAILED": JobState.FAILED,
        DELETING: JobState.STOPPING,
    }

    def path(self, place: Place) -> str:
        return f"{place.prefix}/model-serving"

    def report(self, found: Found[wire.Serving]) -> JobReport:
        item, known = found.item, found.known
        run = Run.of(known, found.created_at)
        if known and found.had_ended and self.state(found, item.status) not in (known.state, JobState.STOPPED):
            run = Run.after(known)
        details = {
            "Model": item.model_name,
            "Replicas": str(item.replicas),
            "Nodes of each replica": item.node_size,
            **resource_details(item.resource_config),
        }
        job = self.basics(found, item.status, run, details)
        over = found.had_ended or job.state in ENDED_STATES
        if known and over and known.started_at and run.number == known.ref["run"]:
            return job  # an edit is for its next run
        # A stopped one may count no replicas, which says nothing of what it held or would take.
        if item.resource_config and (item.replicas or job.state not in ENDED_STATES):
            job.gpus = count(item.resource_config.gpu_count * item.replicas * (item.node_size or 1))
        return job
