"""Other ways to submit a waiting job that would start it now: elsewhere, on another model, or with fewer GPUs."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from fleet import catalog
from fleet.providers.reports import JobKind, Waiting
from fleet.providers.utils.text import counted
from jobs.models import Job
from jobs.queue.blockers import Blocker
from jobs.queue.finder import MAX_GPUS, MAX_MINUTES, Answer, Need, Place, find
from jobs.queue.standing import Names, standing_of


class Alternative(NamedTuple):
    text: str
    need: Need
    command: str  # what to submit, where the provider can say
    caution: str = ""


def alternatives(job: Job, blocker: Blocker, names: Names, current_providers: Collection[int]) -> Iterator[Alternative]:
    """At most one of each sort. `names` are its owner's."""
    if job.kind != JobKind.BATCH or not job.gpus or job.gpus > MAX_GPUS:
        return
    wait, standing = job.wait or Waiting(), standing_of(names)
    need = Need(job.gpus, one_node=wait.max_nodes == 1, minutes=min(job.time_limit or MAX_MINUTES, MAX_MINUTES))
    everywhere = find(need, current_providers, standing)
    free = [place for place in everywhere if place.fits_now and not _is_its_own(job, place)]
    asked_gb = min(map(_least_gb, (it for it in everywhere if _is_its_own(job, it))), default=0) if job.gpu_model else 0
    here = [place for place in free if place.provider.pk == job.provider_id]
    for places in (
        [place for place in here if _is_its_model(job, place)],
        [place for place in here if not _is_its_model(job, place)],
        [place for place in free if place.provider.pk != job.provider_id and names.get(place.provider.pk)],
    ):
        if places:
            yield _elsewhere(job, need, places, asked_gb)
    for gpus in dict.fromkeys(filter(None, (job.gpus // 2, job.gpus // 4, job.gpus // 8))):
        fewer = replace(need, gpus=gpus)
        for place in find(fewer, current_providers, standing):
            # The finder counts this job among those for which free GPUs may be kept.
            only_itself = place.answer is Answer.MAY_WAIT and blocker.competes and not blocker.rivals
            if _is_its_own(job, place) and (place.fits_now or only_itself):
                text = f"With {counted(gpus, 'GPU')} instead of {job.gpus:,}, it {'can' if place.fits_now else 'may'}"
                yield Alternative(f"{text} start now.", fewer, _command(place), "It will then need more time.")
                return


def _is_its_model(job: Job, place: Place) -> bool:
    return job.gpu_model.lower() in ("", place.model.lower())


def _is_its_own(job: Job, place: Place) -> bool:
    in_partition = not (place.partition and job.partition) or place.partition in job.partition.split(",")
    return place.provider.pk == job.provider_id and in_partition and _is_its_model(job, place)


def _least_gb(place: Place) -> float:
    return place.memory_gb or min(place.gpu.sizes_gb, default=0)


def _elsewhere(job: Job, need: Need, places: list[Place], asked_gb: float) -> Alternative:
    """The smallest cards that are as large as those that it asks for, or else the largest."""
    large = [place for place in places if _least_gb(place) >= asked_gb]
    place = min(large, key=_least_gb) if large else max(places, key=_least_gb)
    where = f" in partition {place.partition}" if place.partition else ""
    where += "" if place.provider.pk == job.provider_id else f" on {place.provider.name}"
    cards = f"{need.gpus:,} \N{MULTIPLICATION SIGN} {catalog.current().label(place.model) or 'GPU'}"
    caution = ""
    if not large:
        caution = f"They have only {place.memory_gb:,.0f} GB each." if place.memory_gb else "They may have less memory."
    return Alternative(f"It can start now with {cards}{where}.", need, _command(place), caution)


def _command(place: Place) -> str:
    return place.snippet.text if place.snippet else ""
