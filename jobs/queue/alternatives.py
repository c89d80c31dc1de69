"""Other ways to submit a waiting job that would start it now: elsewhere, on another model, or with less."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from fleet import catalog
from fleet.providers.reports import JobKind, Waiting
from fleet.providers.utils.text import counted, exact_minutes
from jobs.models import Job
from jobs.queue.explanation import hosts_on
from jobs.queue.finder import MAX_GPUS, MAX_MINUTES, Need, Place, find
from jobs.queue.placement import has_room
from jobs.queue.standing import Names, standing_of


class Alternative(NamedTuple):
    text: str
    need: Need
    command: str  # what to submit, where the provider can say
    caution: str = ""


def alternatives(job: Job, names: Names, current_providers: Collection[int]) -> Iterator[Alternative]:
    """At most one of each sort. `names` are its owner's."""
    if (need := _need_of(job)) is None:
        return
    wait, standing = job.wait or Waiting(), standing_of(names)
    can = "may" if wait.constrained else "can"
    everywhere = find(need, current_providers, standing, instead_of=job)
    own = [place for place in everywhere if _is_its_own(job, place)]
    free = [place for place in everywhere if not _is_its_own(job, place) and _starts_now(place, need, wait)]
    asked_gb = min(map(_least_gb, own), default=0) if job.gpu_model else 0
    here = [place for place in free if place.provider.pk == job.provider_id]
    for places in (
        [place for place in here if _is_its_model(job, place)],
        [place for place in here if not _is_its_model(job, place)],
        [place for place in free if place.provider.pk != job.provider_id and names.get(place.provider.pk)],
    ):
        if places:
            yield _elsewhere(job, need, places, asked_gb, can)
    if any(place.fits_now for place in own):  # it is not for want of GPUs that it waits
        return
    for gpus in dict.fromkeys(filter(None, (need.gpus // 2, need.gpus // 4, need.gpus // 8))):
        fewer = replace(need, gpus=gpus)
        for place in find(fewer, current_providers, standing, instead_of=job):
            if _is_its_own(job, place) and _starts_now(place, fewer, wait):
                text = f"With {counted(gpus, 'GPU')} instead of {need.gpus:,}, it {can} start now."
                yield Alternative(text, fewer, _command(place), "It will then need more time.")
                return


def with_less_time(job: Job, names: Names, current_providers: Collection[int]) -> Alternative | None:
    """The longest limit with which it would start now where it is."""
    if (need := _need_of(job)) is None:
        return None
    wait, standing = job.wait or Waiting(), standing_of(names)

    def own_places(asked: Need) -> list[Place]:
        return [place for place in find(asked, current_providers, standing, instead_of=job) if _is_its_own(job, place)]

    minutes = max((place.for_minutes or 0 for place in own_places(need)), default=0)
    if not (wait.min_minutes or 1) <= minutes < (need.minutes or 0):
        return None
    shorter = replace(need, minutes=minutes)
    place = next((place for place in own_places(shorter) if _starts_now(place, shorter, wait)), None)
    can = "may" if wait.constrained or wait.required_nodes or wait.excluded_nodes else "can"
    text = f"With a time limit of {exact_minutes(minutes)}, it {can} start now."
    return Alternative(text, shorter, _command(place)) if place else None


def _need_of(job: Job) -> Need | None:
    if job.kind != JobKind.BATCH or not job.gpus or job.gpus > MAX_GPUS:
        return None
    one_node = job.wait is not None and job.wait.max_nodes == 1
    return Need(job.gpus, one_node=one_node, minutes=min(job.time_limit or MAX_MINUTES, MAX_MINUTES))


def _starts_now(place: Place, need: Need, wait: Waiting) -> bool:
    """The finder counts only GPUs, but the job also needs its CPUs and memory."""
    if not place.fits_now:
        return False
    hosts = hosts_on(place.provider.pk)
    roomy = (
        gpus
        for node, gpus in place.free_by_node.items()
        if node.name not in hosts or has_room(hosts[node.name], need.gpus, wait)
    )
    return (max(roomy, default=0) if need.one_node else sum(roomy)) >= need.gpus


def _is_its_model(job: Job, place: Place) -> bool:
    return job.gpu_model.lower() in ("", place.model.lower())


def _is_its_own(job: Job, place: Place) -> bool:
    in_partition = not (place.partition and job.partition) or place.partition in job.partition.split(",")
    return place.provider.pk == job.provider_id and in_partition and _is_its_model(job, place)


def _least_gb(place: Place) -> float:
    return place.memory_gb or min(place.gpu.sizes_gb, default=0)


def _elsewhere(job: Job, need: Need, places: list[Place], asked_gb: float, can: str) -> Alternative:
    """The smallest cards that are as large as those that it asks for, or else the largest."""
    large = [place for place in places if _least_gb(place) >= asked_gb]
    place = min(large, key=_least_gb) if large else max(places, key=_least_gb)
    where = f" in partition {place.partition}" if place.partition else ""
    where += "" if place.provider.pk == job.provider_id else f" on {place.provider.name}"
    cards = f"{need.gpus:,} \N{MULTIPLICATION SIGN} {catalog.current().label(place.model) or 'GPU'}"
    caution = ""
    if not large:
        caution = f"These cards {'have' if place.memory_gb else 'may have'} less memory."
    return Alternative(f"It {can} start now with {cards}{where}.", need, _command(place), caution)


def _command(place: Place) -> str:
    return place.snippet.text if place.snippet else ""
