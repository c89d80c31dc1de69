"""A lead's projects on the overview, with what runs and waits in each."""

from collections import Counter
from typing import NamedTuple

from dashboard.live import Context, Fragment
from fleet.permissions import Actor, Leadership
from fleet.polling.freshness import Freshness
from fleet.projects import TOPIC, Project, Reach
from fleet.providers.reports import HOLDING_STATES, JobState
from jobs.live_sizes import Alike, all_live_sizes

SHOWN = 5


class Led(NamedTuple):
    project: Project
    whole: bool
    load: Counter[str]


def led_projects_fragment(reader: Actor) -> Fragment:
    """Those who lead nothing share one that is empty."""
    return Fragment(["jobs", TOPIC], _content) if reader.led_projects else Fragment([], lambda *_: {}, common=True)


def _content(actor: Actor, sources: list[Freshness]) -> Context:
    sizes = all_live_sizes()
    rows = [
        Led(project, actor.leadership(project) is Leadership.WHOLE, _load_of(project.reach & actor.reach, sizes))
        for project in actor.led_projects
    ]
    rows.sort(key=lambda row: (-row.load["gpus"], -row.load["running"], -row.load["waiting"]))
    return {"rows": rows[:SHOWN], "more": len(rows[SHOWN:])}


def _load_of(reach: Reach, sizes: list[Alike]) -> Counter[str]:
    """`unsized` jobs make `gpus` a lower bound."""
    load: Counter[str] = Counter()
    for place, servers_place, state, tasks, gpus, rows in sizes:
        if place in reach or servers_place in reach:
            count = rows * (1 if tasks is None else tasks)
            if state == JobState.QUEUED:
                load.update(waiting=count)
            elif state in HOLDING_STATES:
                load.update(running=count, gpus=count * (gpus or 0), unsized=rows * (None in (tasks, gpus)))
    return load
