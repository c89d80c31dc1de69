"""Fine-tune jobs and their training metrics."""

from collections.abc import Sequence

import msgspec

from fleet.providers.hydra import wire
from fleet.providers.hydra.family import DELETING, Family, Found
from fleet.providers.hydra.places import Place
from fleet.providers.hydra.runs import Run
from fleet.providers.hydra.values import count, percent, resource_details, seconds
from fleet.providers.json_api import suppress_absent
from fleet.providers.reports import ENDED_STATES, JobKind, JobReport, JobState, TrainingPoint
from fleet.providers.utils.text import parse_time


class FineTunes(Family[wire.FineTune]):
    kind = JobKind.BATCH
    shape = wire.FineTune
    runs_again = False
    states = {
        "PENDING": JobState.QUEUED,
        "RUNNING": JobState.RUNNING,
        "COMPLETED": JobState.SUCCEEDED,
        "FAILED": JobState.FAILED,
        DELETING: JobState.STOPPING,
    }

    def path(self, place: Place) -> str:
        return f"{place.prefix}/finetune/jobs"

    def report(self, found: Found[wire.FineTune]) -> JobReport:
        item, notes = found.item, found.known.ref if found.known else {}
        details = {"Configuration": item.config_name, **resource_details(item.resource_config)}
        job = self.basics(found, item.status, Run.of(found.known, found.created_at), details)
        job.gpus = count(item.resource_config.gpu_count) if item.resource_config else None
        job.progress = job.ref["progress"] = notes.get("progress")
        if job.state in ENDED_STATES:
            job.ended_at = parse_time(item.completion_timestamp)
        job.ref["final"] = job.state in ENDED_STATES and notes.get("final", False)
        return job if job.ref["final"] else _with_metrics(job, item.metrics or ())

    def wants_more(self, job: JobReport) -> bool:
        return job.native_state not in ("PENDING", DELETING) and not job.ref["final"]

    def with_more(self, found: Found[wire.FineTune], job: JobReport) -> JobReport:
        """The list may not fill `metrics`."""
        with suppress_absent():
            job = _with_metrics(job, self.api.get(self.path_of(job), wire.FineTune).metrics or ())
        return msgspec.structs.replace(job, ref={**job.ref, "final": job.state in ENDED_STATES})


def _with_metrics(job: JobReport, metrics: Sequence[wire.MetricPoint]) -> JobReport:
    points = sorted((item for item in metrics if count(item.current_steps) is not None), key=lambda p: p.current_steps)
    if not points:
        return job
    shares = (percent(point.percentage) for point in reversed(points))
    progress = next((share for share in shares if share is not None), None)
    training = tuple(map(_training_point, points))
    return msgspec.structs.replace(job, training=training, progress=progress, ref={**job.ref, "progress": progress})


def _training_point(point: wire.MetricPoint) -> TrainingPoint:
    return TrainingPoint(
        step=point.current_steps,
        total_steps=count(point.total_steps) or None,
        epoch=point.epoch,
        loss=point.loss,
        eval_loss=point.eval_loss,
        learning_rate=point.lr,
        accuracy=point.accuracy,
        reward=point.reward,
        elapsed_seconds=seconds(point.elapsed_time),
        remaining_seconds=seconds(point.remaining_time),
    )
