"""What a waiting job's priority is made of."""

from typing import NamedTuple

import msgspec

from fleet.cache import shared
from fleet.models import ChangeCounter
from fleet.polling.engine import Poll, Writer
from fleet.providers.reports import Priorities
from jobs.models import Job
from jobs.queue.models import StoredPriorities

PRIORITIES_TOPIC = "priorities"
MOST_POINTS = 2**32  # Slurm counts in 32 bits
_PARTS = {
    "age": ("Time in the queue", "It grows while the job waits."),
    "fair_share": ("Fair-share", "It is higher the less its owner and account have used lately."),
    "size": ("Size", "It goes by the share of the cluster that the job asks for."),
    "qos": ("QOS", "It is the same for all jobs of its quality of service."),
    "partition": ("Partition", "It is the same for all jobs of its partition."),
    "association": ("Account", "An admin has set it for its owner or account."),
    "resources": ("Kinds of resources", "It goes by the GPUs, CPUs and memory that the job asks for."),
    "site": ("Site", "The site's own rules have set it."),
    "nice": ("Nice", "Its owner or an admin has moved the job by so much."),
}


class Part(NamedTuple):
    name: str
    title: str
    meaning: str
    points: float
    most: float | None


def _believable(points: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in points.items() if name in _PARTS and value and abs(value) <= MOST_POINTS}


def prepare_priorities(poll: Poll, report: Priorities) -> Writer:
    parts = {native_id: _believable(points) for native_id, points in report.parts.items()}
    text = msgspec.json.encode(Priorities(parts=parts, weights=_believable(report.weights))).decode()

    def write() -> None:
        if not StoredPriorities.objects.filter(provider=poll.provider, text=text).exists():
            StoredPriorities.objects.update_or_create(provider=poll.provider, defaults={"text": text})
            ChangeCounter.bump(PRIORITIES_TOPIC)

    return write


@shared(PRIORITIES_TOPIC)
def _stored(provider_id: int) -> Priorities:
    text = StoredPriorities.objects.filter(provider=provider_id).values_list("text", flat=True).first()
    return msgspec.json.decode(text, type=Priorities) if text else Priorities(parts={})


def priority_parts(job: Job) -> list[Part]:
    """The largest first. A part that the site gives no weight is left out."""
    stored = _stored(job.provider_id)
    points = stored.parts.get(job.native_id)
    if points is None:
        return []
    found = [
        Part(name, *words, points.get(name, 0), stored.weights.get(name) or None)
        for name, words in _PARTS.items()
        if points.get(name) or stored.weights.get(name)
    ]
    return sorted(found, key=lambda part: -part.points)
