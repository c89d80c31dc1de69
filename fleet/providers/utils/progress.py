"""The progress feed: following jobs while they start."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import JobReport, JobUpdates, Stage

MAX_WATCHED = 48
AT_ONCE = 16

# The first match wins. These are the words of JupyterHub, KubeSpawner, batchspawner and the kubelet.
_STAGES = (
    (Stage.FAILED, r"spawn failed"),
    (Stage.READY, r"server ready"),
    (Stage.REQUESTED, r"server requested"),
    (Stage.ASSIGNED, r"successfully assigned|assigned to"),
    (Stage.STARTING, r"pulled|already present|(creat|start)\w* container|job running"),
    (Stage.PULLING, r"pull(ing)?\b.*image|image.?pull"),
    (Stage.WAITING, r"nodes are available|insufficient|unschedul|schedul|scale.?up|queue|waiting for|pending|quota"),
    (Stage.STARTING, r"\bstart|launch|mount|attach"),
)


def stage_of(message: str) -> Stage | None:
    text = message[:1000].lower()
    return next((stage for stage, words in _STAGES if re.search(words, text)), None)


def read_progress(starting: Sequence[JobReport], read: Callable[[JobReport], JobReport | None]) -> JobUpdates:
    """Reads the starting jobs in parallel. A job that has gone is left for the jobs feed to end."""

    def attempt(job: JobReport) -> JobReport | ProviderError | None:
        try:
            return read(job)
        except ProviderError as error:
            return None if error.cause is Cause.NOT_FOUND else error

    with ThreadPoolExecutor(AT_ONCE) as pool:
        results = list(pool.map(attempt, starting[:MAX_WATCHED]))
    jobs = [result for result in results if isinstance(result, JobReport)]
    errors = [result for result in results if isinstance(result, ProviderError)]
    for error in errors:
        if not jobs or error.cause is Cause.RATE_LIMITED:
            raise error
    return JobUpdates(jobs=jobs, notices=list(dict.fromkeys(map(str, errors))))
