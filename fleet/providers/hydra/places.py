"""The workspaces and clusters that the token reaches, and asking many of them at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.hydra import wire
from fleet.providers.hydra.api import ADMIN, USER, HydraApi, QuotingApi
from fleet.providers.json_api import ABSENT, read_in_parallel, suppress_absent
from fleet.providers.utils.deadline import Deadline

R = TypeVar("R")

UNREADY_SECONDS = 5  # for all the calls to clusters that are not ready, which may hang


@dataclass(frozen=True)
class Place:
    """Where a list is asked for. Without a workspace, that is under the admin routes."""

    cluster: str = ""
    workspace: int | None = None
    storage: str = ""
    ready: bool = True

    @classmethod
    def of(cls, ref: Mapping[str, Any]) -> "Place":
        return cls(ref["cluster"], ref["workspace"], ref["storage"])

    @property
    def ref(self) -> dict[str, Any]:
        return {"cluster": self.cluster, "workspace": self.workspace, "storage": self.storage}

    @property
    def prefix(self) -> str:
        return ADMIN if self.workspace is None else f"{USER}/workspaces/{self.workspace}"

    def __str__(self) -> str:
        parts = {"storage": self.storage, "workspace": self.workspace, "cluster": self.cluster}
        return ", ".join(f"{word} {name}" for word, name in parts.items() if name)


class Installation:
    """What one poll or action learns of it."""

    def __init__(self, config: Mapping[str, Any], deadline: Deadline) -> None:
        self.config = config
        self.deadline = deadline
        self.api = HydraApi(config, deadline)
        self.quoting_api = QuotingApi(config, deadline)
        self.skipped: dict[Place, ProviderError] = {}

    def chosen(self, setting: str) -> set[str]:
        return set((self.config.get(setting) or "").replace(",", " ").split())

    def wants(self, setting: str, name: object) -> bool:
        return not self.chosen(setting) or str(name) in self.chosen(setting)

    def covers(self, place: Place) -> bool:
        chosen_workspace = not place.workspace or self.wants("workspaces", place.workspace)
        return self.wants("clusters", place.cluster) and chosen_workspace

    def is_elsewhere(self, cluster: str, place: Place) -> bool:
        """Whether a record in this place's list is left to another cluster's. Raises if no list will have it."""
        if cluster in ("", place.cluster):
            return False
        if self.wants("clusters", cluster) and all(other.cluster != cluster for other in self.places):
            raise ValueError("no such cluster")
        return True

    def was_skipped(self, place: Place) -> bool:
        """Whether its list, or one that leads to it, was refused or did not come."""
        ways = (place, replace(place, storage=""), Place(workspace=place.workspace))
        return place.cluster in self.unreached or any(way in self.skipped for way in ways)

    @cached_property
    def workspaces(self) -> dict[int, str]:
        """Their names by id."""
        try:
            found = self.api.items(f"{USER}/workspaces", wire.Workspace)
        except ProviderError as error:
            if error.cause not in ABSENT:
                raise
            # Every installation has this route, so it must not pass for a feed that is not offered.
            hint = "Check that the address is the console's, and that the token is a DCE access key."
            raise ProviderError(Cause.SETTINGS, f"The workspaces cannot be listed. {error} {hint}") from None
        names = {item.workspace_id: item.alias or f"workspace {item.workspace_id}" for item in found}
        return {number: name for number, name in names.items() if self.wants("workspaces", number)}

    @cached_property
    def places(self) -> list[Place]:
        """Each workspace in each cluster, and each cluster by itself. `cluster` may be required, so lists name one."""
        spaces = [Place(workspace=number) for number in self.workspaces]
        try:
            clusters = self._clusters(self.api, Place())
            pairs = [replace(cluster, workspace=space.workspace) for space in spaces for cluster in clusters]
        except ProviderError as error:
            if error.cause not in ABSENT:
                raise
            pairs = self._clusters_by_workspace(spaces)
            clusters = list({place.cluster: replace(place, workspace=None) for place in pairs}.values())
        return clusters + pairs

    def _clusters_by_workspace(self, spaces: list[Place]) -> list[Place]:
        with suppress_absent():
            return [place for _, found in self.ask(spaces, self._clusters) for place in found]
        if named := sorted(self.chosen("clusters")):
            return [replace(space, cluster=name) for space in spaces for name in named]
        # Or every feed would pass for one that is not offered, and the provider for a healthy one with no jobs.
        raise ProviderError(
            Cause.SETTINGS, "The token may not list Hydra's clusters. Name them in the setting clusters."
        )

    def _clusters(self, api: HydraApi, space: Place) -> list[Place]:
        found = api.items(f"{space.prefix}/clusters", wire.Cluster)
        if not found and space.workspace is None:
            raise ProviderError(Cause.BAD_REPLY, "Hydra lists no clusters.")
        wanted = (item for item in found if self.wants("clusters", item.name))
        return [replace(space, cluster=item.name, ready=item.status != "STATUS_NOT_READY") for item in wanted]

    def ask(self, places: Sequence[Place], read: Callable[[HydraApi, Place], R]) -> list[tuple[Place, R]]:
        """Skips a place that is closed to the token, or whose cluster is not ready, provided that another answers."""
        impatient = HydraApi(self.config, Deadline(min(UNREADY_SECONDS, self.deadline.left())))
        places = sorted(places, key=lambda place: place.ready)
        results = read_in_parallel(lambda place: read(self.api if place.ready else impatient, place), places)
        answers, errors = [], {}
        for place, result in zip(places, results, strict=True):
            if not isinstance(result, ProviderError):
                answers.append((place, result))
            elif place.ready and result.cause not in ABSENT:
                raise result
            else:
                errors[place] = result
        if errors and not answers:
            raise next(reversed(errors.values()))
        self.skipped |= errors
        return answers

    @property
    def unreached(self) -> set[str]:
        """The clusters that are not ready and did not answer."""
        return {place.cluster for place in self.missed if not place.ready}

    @property
    def missed(self) -> dict[Place, ProviderError]:
        """Leaves out the admin routes that the token lacks, which is nothing to warn of at each poll."""
        skipped = self.skipped.items()
        return {at: error for at, error in skipped if at.workspace or at.storage or error.cause not in ABSENT}

    def notices(self) -> list[str]:
        notices = [f"Cluster {name} is not ready, and did not answer." for name in sorted(self.unreached)]
        return notices + [f"Skipped {place}. {error}" for place, error in self.missed.items() if place.ready]
