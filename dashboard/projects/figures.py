"""What each project runs, waits for and has used, with all below it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from dashboard.projects.access import Access
from fleet.cache import shared
from fleet.projects import TOPIC, Project, Tree, project_tree
from fleet.providers.reports import HOLDING_STATES, JobState
from jobs.live_sizes import Alike, all_live_sizes, live_sizes
from jobs.permissions import EVERYONE, Visibility, visible_jobs
from jobs.usage.lines import Line
from jobs.usage.people import People, everyone
from jobs.usage.reports import Report, report
from jobs.usage.selections import Selection


@dataclass(slots=True)
class Load:
    """Tasks of arrays count one by one."""

    jobs: int = 0
    gpus: int = 0
    unsized: bool = False  # the size of some is not known, so these are lower bounds


@dataclass(slots=True)
class Loads:
    running: Load = field(default_factory=Load)
    waiting: Load = field(default_factory=Load)


@dataclass(slots=True)
class Use:
    gpu_hours: float | None = None  # None if no job's size and times are known
    partial: bool = False  # some are not
    idle_gpu_hours: float | None = None
    cost: dict[str, float] = field(default_factory=dict)
    unpriced: bool = False  # the cost lacks some hours


NO_LOADS, NO_USE = Loads(), Use(0)


def recent_report(days: Selection, *groupings: str, visibility: Visibility = EVERYONE) -> Report:
    """Up to a minute old, since every poll would outdate it."""
    return _kept_report(days, groupings, visibility, everyone() if "owner" in groupings else None)


@shared(TOPIC)
def _kept_report(days: Selection, groupings: tuple[str, ...], visibility: Visibility, people: People | None) -> Report:
    """It is kept for one directory of `people`, since those of two are never equal."""
    return report(days, *groupings, visibility=visibility)


def loads_for(access: Access) -> dict[Project, Loads]:
    if access.private:
        return _loads(access.tree, live_sizes(visible_jobs(access.reader)))
    return _all_loads()


@shared("jobs", TOPIC)
def _all_loads() -> dict[Project, Loads]:
    return _loads(project_tree(), all_live_sizes())


def _loads(tree: Tree, sizes: list[Alike]) -> dict[Project, Loads]:
    found: dict[Project, Loads] = defaultdict(Loads)
    for place, at_hub, state, tasks, gpus, rows in sizes:
        # As in the ledger, a hub's project replaces that of the job which its server runs as.
        name = (at_hub and at_hub[1]) or place[1]
        if (state in HOLDING_STATES or state == JobState.QUEUED) and (project := tree.get(name)):
            count = rows * (1 if tasks is None else tasks)
            for above in project.line():
                load = found[above].waiting if state == JobState.QUEUED else found[above].running
                load.jobs += count
                load.gpus += count * (gpus or 0)
                load.unsized |= None in (tasks, gpus)
    return dict(found)


def uses_for(access: Access, days: Selection) -> dict[Project, Use]:
    return rolled_up(access.tree, recent_report(days, "project", visibility=access.visibility).lines["project"])


def rolled_up(tree: Tree, lines: Iterable[Line]) -> dict[Project, Use]:
    found: dict[Project, Use] = defaultdict(Use)
    for line in lines:
        for above in project.line() if (project := tree.get(line.key)) else ():
            use = found[above]
            use.gpu_hours = _sum(use.gpu_hours, line.gpu_hours)
            use.idle_gpu_hours = _sum(use.idle_gpu_hours, line.idle_gpu_hours)
            use.partial |= bool(line.unknown_size_hours or line.untimed)
            use.unpriced |= bool(line.unpriced_gpu_hours)
            for currency, cost in line.cost.items():
                use.cost[currency] = use.cost.get(currency, 0) + cost
    return dict(found)


def _sum(known: float | None, more: float | None) -> float | None:
    return known if more is None else (known or 0) + more
