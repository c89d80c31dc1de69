"""The GPU finder: where a request would fit now, and for how long."""

from collections import defaultdict
from dataclasses import replace

from django import forms
from django.http import HttpResponse

from dashboard.accounts.permissions import SignedInRequest
from dashboard.live import Context, Fragment, latest_version, live_view, reader_of
from dashboard.pagination import flag
from fleet.capacity import ReservedSlots
from fleet.permissions import Actor
from fleet.polling.freshness import Freshness
from jobs.queue.finder import MAX_GPUS, MAX_MEMORY_GB, MAX_MINUTES, Need, Place, find
from jobs.queue.outlook import QUEUE_TOPIC
from jobs.queue.standing import names_of, reserved_slots, standing_of

PLACES_SHOWN = 25


def _whatever_is_wrong(message: str) -> dict[str, str]:
    return dict.fromkeys(("invalid", "min_value", "max_value"), message)


class NeedForm(forms.Form):
    gpus = forms.IntegerField(
        min_value=1,
        max_value=MAX_GPUS,
        required=False,
        label="GPUs",
        error_messages=_whatever_is_wrong(f"Enter a whole number from 1 to {MAX_GPUS:,}."),
    )
    memory_gb = forms.FloatField(
        min_value=0,
        max_value=MAX_MEMORY_GB,
        required=False,
        label="Memory",
        error_messages=_whatever_is_wrong(f"Enter a number of GB from 0 to {MAX_MEMORY_GB:,}, such as 80 or 79.5."),
    )
    hours = forms.FloatField(
        min_value=0.01,
        max_value=MAX_MINUTES // 60,
        required=False,
        label="Time",
        error_messages=_whatever_is_wrong(
            f"Enter a number of hours from 0.01 to {MAX_MINUTES // 60:,}, such as 12 or 0.5."
        ),
    )
    one_node = forms.BooleanField(required=False)


def own_slots(request: SignedInRequest) -> list[ReservedSlots]:
    """Few people have any, so most share one picture of what is free."""
    with latest_version(request):
        return reserved_slots(reader_of(request))


def _take_common_doubts(places: list[Place]) -> list[tuple[str, str]]:
    """What holds for all of a provider's places is said once, with its name, and not in each row."""
    by_provider, found = defaultdict(list), []
    for place in places:
        by_provider[place.provider.name].append(place)
    for name, (first, *others) in by_provider.items():
        common = [doubt for doubt in first.doubts if others and all(doubt in place.doubts for place in others)]
        for place in (first, *others):
            place.doubts = [doubt for doubt in place.doubts if doubt not in common]
        found += [(name, doubt) for doubt in common]
    return found


def find_gpus(request: SignedInRequest) -> HttpResponse:
    form = NeedForm(request.GET)
    with latest_version(request):
        standing = standing_of(names_of(reader_of(request)))

    def content(actor: Actor, sources: list[Freshness]) -> Context:
        if not form.is_valid():
            return {"form": form}
        given = form.cleaned_data
        minutes = round(60 * given["hours"]) if given["hours"] else None
        need = Need(given["gpus"] or 1, given["memory_gb"] or 0, given["one_node"], minutes)
        places = find(
            need, {item.provider.pk for item in sources if not item.stale}, standing, named=actor.sees_everyone
        )
        shorter = max((place.for_minutes or 0 for place in places if not place.fits_now), default=0)
        return {
            "notes": _take_common_doubts(places),
            "need": need,
            "places": places if flag(request, "all") else places[:PLACES_SHOWN],
            "count": len(places),
            "fitting": sum(place.fits_now and not place.contested for place in places),
            "shorter": replace(need, minutes=shorter) if shorter else None,
            "unchecked": sorted({place.provider.name for place in places if not place.limits_checked}),
        }

    topics = ["nodes", "jobs", QUEUE_TOPIC]
    return live_view(request, "find/find", Fragment(topics, content, common=True, variant=standing))
