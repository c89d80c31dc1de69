"""What a waiting job's priority is made of."""

import msgspec

from fleet.models import ChangeCounter
from fleet.polling.engine import Poll, Writer
from fleet.providers.reports import Priorities
from jobs.queue.models import StoredPriorities


def prepare_priorities(poll: Poll, report: Priorities) -> Writer:
    text = msgspec.json.encode(Priorities(parts=report.parts, weights=report.weights)).decode()

    def write() -> None:
        if not StoredPriorities.objects.filter(provider=poll.provider, text=text).exists():
            StoredPriorities.objects.update_or_create(provider=poll.provider, defaults={"text": text})
            ChangeCounter.bump("priorities")

    return write
