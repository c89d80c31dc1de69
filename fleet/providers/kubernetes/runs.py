"""Dividing a Job's pods into runs. A run lasts while the Job has a pod; a pod that comes after a gap begins the next.

Pods get deleted, so what they said about the latest run is kept in the job's `ref`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from fleet.providers.kubernetes.pods import Pod
from fleet.providers.reports import JobReport

MAX_REMEMBERED = 20


class Notes(msgspec.Struct, omit_defaults=True):
    number: int = 0
    newest: datetime | None = None  # when its last pod was created
    began: datetime | None = None
    released: datetime | None = None
    holders: list[str] = []  # some of the pods that held GPUs
    exit_code: int | None = None
    vanished: bool = False  # `released` is only by when


def notes_of(job: JobReport | None) -> Notes:
    return msgspec.convert(job.ref.get("run", {}), Notes) if job else Notes()


@dataclass
class Run:
    submitted_at: datetime
    before: Notes
    pods: list[Pod] = field(default_factory=list)
    next_at: datetime | None = None  # when the following run was submitted

    @property
    def number(self) -> int:
        return self.before.number

    @property
    def live(self) -> list[Pod]:
        return [pod for pod in self.pods if not pod.ended]

    @property
    def holders(self) -> list[Pod]:
        return [pod for pod in self.live if pod.placed]

    @property
    def began(self) -> datetime | None:
        return min(filter(None, [self.before.began, *(pod.placed for pod in self.pods)]), default=None)

    @property
    def ready_at(self) -> datetime | None:
        return min(filter(None, (pod.running_since for pod in self.pods)), default=None)

    @property
    def last_ended(self) -> Pod | None:
        return max((pod for pod in self.pods if pod.ended), key=lambda pod: pod.ended or pod.created, default=None)

    @property
    def last_failed(self) -> Pod | None:
        failed = (pod for pod in self.pods if pod.status.phase == "Failed")
        return max(failed, key=lambda pod: pod.ended or pod.created, default=None)

    @property
    def has_vanished_pods(self) -> bool:
        return bool(set(self.before.holders) - {pod.meta.uid for pod in self.pods})

    @property
    def release_is_guessed(self) -> bool:
        return not self.holders and (self.before.vanished or self.has_vanished_pods)

    def exit_code(self, failed: bool) -> int | None:
        if failed:
            end = self.last_failed and self.last_failed.last_exit
            return end.exit_code if end else self.before.exit_code or None
        return 0 if self.pods or self.before.exit_code == 0 else None

    def released(self, at_latest: datetime | None = None) -> datetime | None:
        """When its last GPU was given back. For a pod that has vanished, the best that is known is by when."""
        if self.holders or not self.began:
            return None
        ends = [self.before.released, *(pod.ended for pod in self.pods if pod.placed)]
        if self.has_vanished_pods:
            ends.append(self.next_at or at_latest or datetime.now(UTC).replace(microsecond=0))
        return max(filter(None, [*ends, self.began]))

    def at_peak(self) -> list[Pod]:
        """The pods that ran together when most did."""
        placed = [pod for pod in self.pods if pod.placed]
        steps = [(pod.placed, 1) for pod in placed] + [(pod.ended, -1) for pod in placed if pod.ended]
        level, most, peak = 0, 0, None
        for at, step in sorted(steps):
            level += step
            if level > most:
                most, peak = level, at
        if peak is None:  # none lasted a second
            return placed[:1]
        return [pod for pod in placed if pod.placed and pod.placed <= peak and not (pod.ended and pod.ended <= peak)]

    def notes(self, released: datetime | None, exit_code: int | None) -> dict[str, Any]:
        newest = max(filter(None, [self.before.newest, *(pod.created for pod in self.pods)]), default=None)
        holders = [pod.meta.uid for pod in self.holders[-MAX_REMEMBERED:]]
        notes: dict[str, Any] = msgspec.to_builtins(
            Notes(self.number, newest, self.began, released, holders, exit_code, self.release_is_guessed)
        )
        return notes


def runs_of(created: datetime, pods: Sequence[Pod], known: JobReport | None) -> list[Run]:
    """From the run that is stored, or else the first, to the present one."""
    before = notes_of(known)
    run = Run((known and known.submitted_at) or created, before)
    runs = [run]
    has_run = before.began is not None
    busy_until: datetime | None = run.submitted_at  # None while a pod lasts
    for pod in sorted(pods, key=lambda pod: (pod.created, pod.meta.name)):
        if before.number and pod.created < runs[0].submitted_at:
            continue
        is_new = pod.created > max(run.submitted_at, before.newest or run.submitted_at)
        if has_run and is_new and busy_until and busy_until <= pod.created:
            run.next_at = pod.created
            run, has_run = Run(pod.created, Notes(run.number + 1)), False
            runs.append(run)
        run.pods.append(pod)
        has_run |= pod.placed is not None
        busy_until = busy_until and pod.ended and max(busy_until, pod.ended)
    return runs
