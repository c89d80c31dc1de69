"""The tree of projects as rows: in the list, and below a department."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.urls import reverse

from dashboard.projects.access import Access
from dashboard.projects.allocations import Allocation, allocations_of
from dashboard.projects.figures import NO_LOADS, NO_USE, Loads, Use
from fleet.polling.freshness import Freshness
from fleet.projects import Project

SORTS = ("name", "running", "waiting", "gpu_hours")


class Place(NamedTuple):
    project: Project
    depth: int = 0


@dataclass(frozen=True)
class Row:
    project: Project
    depth: int
    extent: str  # see `Access.extent`
    below: int  # projects
    members: int | None  # None if they may not know
    leads: list[str]  # its own
    loads: Loads
    use: Use | None  # None while usage is being counted
    allocation: Allocation | None  # the most pressing

    @property
    def address(self) -> str:
        return reverse("project", args=[self.project.name])


class Listing:
    def __init__(
        self, access: Access, loads: dict[Project, Loads], uses: dict[Project, Use] | None, sources: list[Freshness]
    ) -> None:
        self.access, self.uses, self.sources, self.loads = access, uses, sources, loads

    def places(self, projects: Iterable[Project], sort: str = "name") -> list[Place]:
        """Each below its parent, if that is among them. Siblings are in the order of `sort`."""
        below: dict[Project | None, list[Project]] = {project: [] for project in projects}
        ordered = sorted(filter(None, below), key=lambda project: project.key, reverse=sort == "-name")
        if value := self._values.get(sort.removeprefix("-")):
            ordered.sort(key=value, reverse=sort.startswith("-"))
        below[None] = []
        for project in ordered:
            below[project.parent if project.parent in below else None].append(project)
        found, waiting = [], [Place(project) for project in reversed(below[None])]
        while waiting:
            found.append(place := waiting.pop())
            waiting += [Place(child, place.depth + 1) for child in reversed(below[place.project])]
        return found

    @property
    def _values(self) -> dict[str, Callable[[Project], Any]]:
        return {
            "running": lambda project: self.loads.get(project, NO_LOADS).running.gpus,
            "waiting": lambda project: self.loads.get(project, NO_LOADS).waiting.gpus,
            "gpu_hours": lambda project: (self.uses or {}).get(project, NO_USE).gpu_hours or 0,
        }

    def rows(self, places: Sequence[Place]) -> list[Row]:
        access, rows = self.access, []
        projects = [place.project for place in places]
        allocations = allocations_of(access, projects, self.sources, recent=True) if places else {}
        for project, depth in places:
            extent, leads = access.extent(project), [lead.person for lead in access.leads(project) if lead.direct]
            row = Row(
                project,
                depth,
                extent,
                sum(map(access.sees, project.subtree())) - 1,
                None if extent == "own" else len(access.members(project)),
                sorted(access.labels(leads).values(), key=str.casefold),
                self.loads.get(project, NO_LOADS),
                None if self.uses is None else self.uses.get(project, NO_USE),
                next(iter(allocations.get(project, ())), None),
            )
            rows.append(row)
        return rows


def matching(access: Access, q: str) -> list[Project]:
    """Those with every word in a name, the description or the cost centre, by name."""
    words, found = q.casefold().split(), []
    for project in access.all():
        centre = project.cost_centre if access.sees_whole(project) else ""
        names = access.names_of(project) if len(project.keys) > 1 else [project.name]
        text = "\n".join([*names, project.description, centre]).casefold()
        if all(word in text for word in words):
            found.append(project)
    return found
