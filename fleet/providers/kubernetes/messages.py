"""Kubernetes' own messages, and a start's steps.

Messages about a refused pod, a probe or a container that cannot start may quote environment values. So text is kept
only where it is known to be of another sort; elsewhere the reason's name stands alone.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from fleet.providers.kubernetes import wire
from fleet.providers.kubernetes.pods import Pod
from fleet.providers.kubernetes.runs import Run
from fleet.providers.reports import Event, Stage

MAX_PODS_TOLD = 8
PULL_TROUBLES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")

_HARMLESS_REASONS: dict[str, Stage | None] = {
    **dict.fromkeys(("FailedScheduling", "Unschedulable", "TriggeredScaleUp", "NotTriggerScaleUp"), Stage.WAITING),
    **dict.fromkeys(("Pulling", *PULL_TROUBLES), Stage.PULLING),
    "Scheduled": Stage.ASSIGNED,
    **dict.fromkeys(("Pulled", "Created", "Started", "FailedMount", "FailedAttachVolume"), Stage.STARTING),
    **dict.fromkeys(("SuccessfulCreate", "SuccessfulDelete", "Suspended", "Resumed", "Completed", "BackOff")),
    **dict.fromkeys(("BackoffLimitExceeded", "DeadlineExceeded", "Killing", "Preempted", "Evicted", "NodeNotReady")),
}
_HARMLESS_PARTS = re.compile(
    r"(?<=is forbidden: )(exceeded quota: [\w.-]+(, \w+: [\w./=,-]+\w){3}|failed quota: [\w.-]+: must specify [\w./-]+)"
    r'|^Failed to pull image .*|^Error: (ErrImagePull|ImagePullBackOff)$|violates PodSecurity "[\w.:]+"'
    r'|(secret|configmap|serviceaccount) "[\w.-]+" not found|admission webhook "[\w.-]+" denied the request'
)
_ABOUT_PULLING = re.compile(r"pull(ing)? image|ErrImagePull|ImagePullBackOff")


def harmless(reason: str, message: str) -> str:
    if reason in _HARMLESS_REASONS:
        return message
    part = _HARMLESS_PARTS.search(message[:4000])
    return part[0] if part else ""


@dataclass(frozen=True)
class Message:
    about: str  # an object's uid
    reason: str
    text: str
    first: datetime | None
    last: datetime | None
    warning: bool


def read_message(event: wire.Event) -> Message:
    times = [
        at for text in (event.first_timestamp, event.event_time, event.last_timestamp) if (at := wire.moment(text))
    ]
    text = harmless(event.reason, event.message)
    first, last = min(times, default=None), max(times, default=None)
    return Message(event.involved_object.uid, event.reason, text, first, last, event.type == "Warning")


def told_pods(run: Run) -> list[Pod]:
    """A large Job's messages repeat for every pod, so those of its slowest stand for all."""
    return sorted(run.pods, key=lambda pod: (bool(pod.ended), bool(pod.running_since)))[:MAX_PODS_TOLD]


def steps(run: Run, messages: Iterable[Message]) -> tuple[Event, ...]:
    """Events last an hour and may be forbidden, so the pods' conditions fill in for them."""
    ours = [item for item in messages if not (item.last and item.last < run.submitted_at)]
    events = [Event("Created", run.submitted_at, Stage.REQUESTED), *map(_event, ours)]
    stuck: list[Event] = []
    for pod in told_pods(run):
        events += _from_conditions(pod, [item for item in ours if item.about == pod.meta.uid])
        if pod.waiting and not pod.ended and pod.waiting.reason in PULL_TROUBLES:
            stuck.append(Event(f"{pod.waiting.reason}: {pod.waiting.message}".rstrip(": "), None, Stage.PULLING, True))
    events.sort(key=lambda event: (int((event.at or run.submitted_at).timestamp()), _rank(event)))
    first_of_each: dict[str, Event] = {}
    for event in events + stuck:
        first_of_each.setdefault(event.message, event)
    return tuple(first_of_each.values())


def _rank(event: Event) -> int:
    """Most times are in whole seconds, so within one the order of the stages decides."""
    return list(Stage).index(event.stage or Stage.REQUESTED)


def _event(message: Message) -> Event:
    stage = _HARMLESS_REASONS.get(message.reason)
    if message.reason == "FailedCreate":
        stage = Stage.WAITING
    elif _ABOUT_PULLING.search(message.text):
        stage = Stage.PULLING
    text = message.text if message.reason in _HARMLESS_REASONS else f"{message.reason}: {message.text}"
    return Event(text.removesuffix(": ") or message.reason, message.first, stage, message.warning)


def _from_conditions(pod: Pod, messages: Sequence[Message]) -> list[Event]:
    events, said = [], {message.reason for message in messages}
    refused = pod.status.condition("PodScheduled", "False")
    if refused and "FailedScheduling" not in said:
        events.append(
            Event(harmless(refused.reason, refused.message) or refused.reason, refused.at, Stage.WAITING, True)
        )
    if pod.placed and "Scheduled" not in said:
        events.append(Event(f"Placed on {pod.node}", pod.placed, Stage.ASSIGNED))
    if pod.running_since and pod.status.phase != "Pending":
        events.append(Event(f"{pod.meta.name} is running", pod.running_since, Stage.READY))
    elif pod.status.phase == "Failed":
        events.append(Event(f"{pod.meta.name} ended before it ran", pod.ended, Stage.FAILED, True))
    return events
