"""The story of one start, put together from replays of the hub's progress stream."""

from collections.abc import Iterable

from msgspec import Struct

from fleet.providers.jupyterhub.wire import ProgressEvent
from fleet.providers.reports import Event, Stage
from fleet.providers.utils.progress import stage_of
from fleet.providers.utils.text import clean

MAX_MESSAGES = 60  # the newest
CANCELLED = "Spawn cancelled"


class Story(Struct, frozen=True):
    """Kept with the job while it starts: the hub forgets it at the end, and not every spawner replays it."""

    messages: tuple[str, ...] = ()
    percent: float | None = None

    def hearing(self, events: Iterable[ProgressEvent]) -> "Story":
        steps = [event for event in events if not (event.ready or event.failed)]
        heard = dict.fromkeys(filter(None, (clean(event.message or "", 500) for event in steps)))
        # Events have no ids, so their words tell them apart. What comes before the newest known one is a replay.
        new = list(heard)
        if len(self.messages) == MAX_MESSAGES and self.messages[-1] in heard:
            new = new[new.index(self.messages[-1]) :]
        messages = tuple(dict.fromkeys([*self.messages, *new]))[-MAX_MESSAGES:]
        figures = [self.percent, *(event.progress for event in steps)]
        return Story(messages, max((it for it in figures if it is not None and 0 <= it <= 100), default=None))

    @property
    def events(self) -> tuple[Event, ...]:
        return tuple(Event(text, stage=_step(text), warning="[Warning]" in text) for text in self.messages)

    @property
    def waiting(self) -> bool:
        """Whether it is known to hold nothing yet."""
        return next((event.stage for event in reversed(self.events) if event.stage), None) is Stage.WAITING


def _step(message: str) -> Stage | None:
    stage = stage_of(message)
    return None if stage in (Stage.READY, Stage.FAILED) else stage  # only the hub's own flags end a start


def failure_in(events: Iterable[ProgressEvent] | None) -> str:
    said = (clean(event.message or "", 1000) or "Spawn failed" for event in events or () if event.failed)
    return next((text for text in said if text != CANCELLED), "")
