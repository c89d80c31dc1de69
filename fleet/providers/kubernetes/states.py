"""The state of a Job or a pod."""

from dataclasses import dataclass
from datetime import datetime

from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.pods import Pod
from fleet.providers.kubernetes.reasons import Why, why_failed
from fleet.providers.kubernetes.runs import Run
from fleet.providers.reports import JobState

STOPPED = "gpudeck/stopped"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
DELETED = Why("It was deleted")
_UNCOUNTED = "batch.kubernetes.io/job-tracking"  # on a pod until its Job has taken note of its end


@dataclass(frozen=True)
class Standing:
    state: JobState
    native: str
    why: Why | None = None  # None: its pods, or their absence, must explain it
    at: datetime | None = None  # when it was declared over


def pod_standing(pod: Pod, known_state: JobState | None = None) -> Standing:
    deleted = pod.meta.deletion_timestamp
    succeeded = pod.status.phase == "Succeeded"
    # A pod may answer the signal to stop by exiting with 0, and one that had ended may be tidied away.
    ended_first = known_state in (JobState.SUCCEEDED, JobState.FAILED) or (known_state is None and succeeded)
    if pod.ended and deleted and not ended_first:
        return Standing(JobState.STOPPED, pod.native_state, DELETED, pod.ended)
    if succeeded:
        return Standing(JobState.SUCCEEDED, pod.native_state, Why(), pod.ended)
    if pod.ended:
        return Standing(JobState.FAILED, pod.native_state, why_failed(pod), pod.ended)
    if deleted:
        return Standing(JobState.STOPPING, pod.native_state, DELETED)
    if not pod.node:
        return Standing(JobState.QUEUED, pod.native_state)
    return Standing(JobState.STARTING if pod.status.phase == "Pending" else JobState.RUNNING, pod.native_state)


def earlier_standing(run: Run) -> Standing:
    """Of a run that another has followed."""
    last = run.last_ended
    if last is None or run.has_vanished_pods:
        return Standing(JobState.STOPPED, "Deleted", Why("Its pods were deleted"), run.next_at)
    return pod_standing(last)


def job_standing(job: wire.Job, run: Run) -> Standing:
    if end := _end(job, run):
        # Until its last pod has gone, it holds GPUs.
        return Standing(JobState.STOPPING, end.native, end.why) if run.live else end
    for name in ("FailureTarget", "SuccessCriteriaMet"):
        if target := job.status.condition(name):
            why = why_failed(run.last_failed, target.reason) if name == "FailureTarget" else Why()
            return Standing(JobState.STOPPING, name, why)
    if job.spec.suspend:
        queue = job.metadata.labels.get(QUEUE_LABEL)
        why = Why(f"Waiting for admission to the queue {queue}" if queue else "Suspended until someone resumes it")
        # It keeps no GPU and starts afresh, as a held job does.
        stopping = run.live or STOPPED in job.metadata.annotations
        return Standing(JobState.STOPPING if stopping else JobState.QUEUED, "Suspended", Why() if stopping else why)
    standings = [pod_standing(pod) for pod in run.live]
    for state in (JobState.RUNNING, JobState.STARTING, JobState.QUEUED):
        if found := next((item for item in standings if item.state is state), None):
            return found
    if standings:
        return Standing(
            JobState.RUNNING if run.holders else JobState.QUEUED, "Terminating", Why("Its pod is being replaced")
        )
    if run.pods and (not pods_wanted(job) or any(_UNCOUNTED in pod.meta.finalizers for pod in run.pods)):
        return Standing(JobState.STOPPING, "Finishing", Why())
    return Standing(JobState.QUEUED, "NoPods")


def _end(job: wire.Job, run: Run) -> Standing | None:
    if done := job.status.condition("Complete"):
        return Standing(JobState.SUCCEEDED, "Complete", Why(), done.at)
    if failed := job.status.condition("Failed"):
        return Standing(JobState.FAILED, "Failed", why_failed(run.last_failed, failed.reason), failed.at)
    if job.metadata.deletion_timestamp:
        return Standing(JobState.STOPPED, "Deleted", DELETED)
    # The condition shows that the controller has seen it, and will create no more pods.
    if job.spec.suspend and STOPPED in job.metadata.annotations and (suspended := job.status.condition("Suspended")):
        return Standing(JobState.STOPPED, "Suspended", Why("It was stopped"), None if run.began else suspended.at)
    return None


def pods_wanted(job: wire.Job) -> int:
    """How many the Job should have now."""
    spec, done = job.spec, job.status.succeeded
    left = (0 if done else spec.parallelism) if spec.completions is None else spec.completions - done
    return max(0, min(spec.parallelism, left))
