"""Which panels share a screen, and where each stands on it."""

from collections.abc import Sequence

from dashboard.wall.models import Panel

MOST_ON_A_SCREEN = 3
SHORT_LIST = 2
_GROUPS = ((Panel.FREE, Panel.GRID, Panel.USE), (Panel.JOBS,), (Panel.SERVERS, Panel.QUOTAS, Panel.ALERTS))
_COLUMNS = ((Panel.FREE,), (Panel.GRID, Panel.USE, Panel.JOBS), (Panel.SERVERS, Panel.QUOTAS), (Panel.ALERTS,))
_BESIDE_JOBS = ((Panel.FREE,), (Panel.GRID, Panel.USE, Panel.JOBS), (Panel.SERVERS, Panel.QUOTAS, Panel.ALERTS))
_CROWDED = ((Panel.FREE, Panel.QUOTAS), (Panel.GRID, Panel.JOBS), (Panel.USE, Panel.SERVERS, Panel.ALERTS))

Screen = list[list[Panel]]  # its columns


def screens(panels: Sequence[str], *, rotating: bool, short_lists: bool) -> list[Screen]:
    """With `short_lists`, servers, quotas and alerts are too few to fill a screen."""
    if len(panels) <= MOST_ON_A_SCREEN:
        return [_screen(panels)]
    if not rotating:
        return [_screen(panels, crowded=True)]
    fleet, jobs, lists = ([panel for panel in group if panel in panels] for group in _GROUPS)
    groups = [fleet, jobs + lists] if short_lists else [fleet, jobs, lists]
    return [_screen(group) for group in groups if group]


def _screen(panels: Sequence[str], *, crowded: bool = False) -> Screen:
    wide = Panel.JOBS in panels or Panel.GRID in panels
    plan = _CROWDED if crowded else _BESIDE_JOBS if wide else _COLUMNS
    columns = ([panel for panel in column if panel in panels] for column in plan)
    return [column for column in columns if column]
