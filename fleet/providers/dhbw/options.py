"""What the token's owner can start."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fleet.providers.dhbw import wire
from fleet.providers.dhbw.api import DhbwApi
from fleet.providers.errors import ProviderError
from fleet.providers.json_api import ABSENT
from fleet.providers.utils.text import clean


class Start(msgspec.Struct, frozen=True, array_like=True):
    """One combination that the platform allows."""

    project: str
    profile: str
    gpu_class: str  # empty for a profile without a GPU
    available: bool  # its class has GPUs at present
    words: str

    @property
    def value(self) -> str:
        return "/".join(filter(None, (self.project, self.profile, self.gpu_class)))

    @property
    def request(self) -> dict[str, str]:
        return {"project": self.project, "profile": self.profile} | (
            {"gpu_class": self.gpu_class} if self.gpu_class else {}
        )


def known_starts(facts: Mapping[str, Any]) -> list[Start]:
    return msgspec.convert(facts.get("starts", []), list[Start])


def starts_of(starts: list[Start], project: str, profile: str) -> list[Start]:
    return [start for start in starts if (start.project, start.profile) == (project, profile)]


def learn_starts(api: DhbwApi) -> list[Start]:
    try:
        options = api.get("/v1/gpu/start-options", wire.StartOptions)
    except ProviderError as error:
        if error.cause not in ABSENT:
            raise
        options = wire.StartOptions([], [])
    profiles = {profile.slug: profile for profile in options.profiles or ()}
    starts = [
        start
        for project in options.projects or ()
        for slug in project.profiles or ()
        if slug in profiles
        for start in _combinations(project, profiles[slug])
    ]
    classes = {item.id: item for project in options.projects or () for item in project.gpu_classes or ()}
    api.facts["starts"] = [list(msgspec.structs.astuple(start)) for start in starts]
    api.facts["gpuless_profiles"] = sorted(slug for slug, profile in profiles.items() if not profile.gpu)
    api.facts["offered_classes"] = [
        [clean(item.name or item.id), clean(item.hardware), "yes" if item.available else "no"]
        for item in classes.values()
    ]
    return starts


def _combinations(project: wire.OfferedProject, profile: wire.Profile) -> list[Start]:
    words = f"{project.name or project.slug}: {profile.name or profile.slug}"
    if not profile.gpu:
        return [Start(project.slug, profile.slug, "", True, clean(words))]
    return [
        Start(project.slug, profile.slug, item.id, item.available, clean(f"{words}, on {_class_words(item)}"))
        for item in project.gpu_classes or ()
    ]


def _class_words(item: wire.OfferedClass) -> str:
    return (item.name or item.id) + (item.hardware and f" ({item.hardware})")
