"""A wall's picture: its panels arranged on screens, drawn once for all the displays that show the same things."""

import hashlib
import re
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from cachetools import TTLCache
from django.template.loader import render_to_string

from dashboard.live import Context, html_digest
from dashboard.wall import panels
from dashboard.wall.models import MAX_DISPLAYS, Display, Panel
from dashboard.wall.panels import Scope
from fleet.cache import version_of
from fleet.polling.freshness import freshness

MAX_PANELS_ON_A_SCREEN = 3
SHORT_LIST = 2
_GROUPS = ((Panel.FREE, Panel.GRID, Panel.USE), (Panel.JOBS,), (Panel.SERVERS, Panel.QUOTAS, Panel.ALERTS))
_COLUMNS = ((Panel.FREE,), (Panel.GRID, Panel.USE, Panel.JOBS), (Panel.SERVERS, Panel.QUOTAS), (Panel.ALERTS,))
_BESIDE_JOBS = ((Panel.FREE,), (Panel.GRID, Panel.USE, Panel.JOBS), (Panel.SERVERS, Panel.QUOTAS, Panel.ALERTS))
_CROWDED = ((Panel.FREE, Panel.QUOTAS), (Panel.GRID, Panel.JOBS), (Panel.USE, Panel.SERVERS, Panel.ALERTS))

Screen = list[list[Panel]]  # its columns

REUSE_FACTOR = 20  # a picture is kept for this many times as long as it took to draw, however much has changed
MAX_REUSE = 20  # seconds
REDRAW_EVERY = 30  # seconds, for what changes with time alone, such as a start that becomes slow
TOPICS = ("nodes", "jobs", "metrics", "quotas", "alerts")
_PANELS: dict[str, Callable[[Scope], Context]] = {
    Panel.FREE: panels.free_panel,
    Panel.GRID: panels.grid_panel,
    Panel.USE: panels.use_panel,
    Panel.JOBS: panels.jobs_panel,
    Panel.SERVERS: panels.servers_panel,
    Panel.QUOTAS: panels.quotas_panel,
    Panel.ALERTS: panels.alerts_panel,
}

_pictures: "TTLCache[str, Picture]" = TTLCache(MAX_DISPLAYS, REDRAW_EVERY + 10)
_pictures_lock = threading.Lock()
_drawing = threading.Lock()


def screens(shown: Sequence[str], *, rotating: bool, short_lists: bool) -> list[Screen]:
    """Which panels share each screen. With `short_lists`, servers, quotas and alerts are too few to fill one."""
    if len(shown) <= MAX_PANELS_ON_A_SCREEN:
        return [_screen(shown)]
    if not rotating:
        return [_screen(shown, crowded=True)]
    fleet, jobs, lists = ([panel for panel in group if panel in shown] for group in _GROUPS)
    groups = [fleet, jobs + lists] if short_lists else [fleet, jobs, lists]
    return [_screen(group) for group in groups if group]


def _screen(shown: Sequence[str], *, crowded: bool = False) -> Screen:
    wide = Panel.JOBS in shown or Panel.GRID in shown
    plan = _CROWDED if crowded else _BESIDE_JOBS if wide else _COLUMNS
    columns = ([panel for panel in column if panel in shown] for column in plan)
    return [column for column in columns if column]


@dataclass(frozen=True)
class Picture:
    html: str
    digest: str
    as_of: datetime | None
    counters: tuple[int | None, ...]
    drawn_at: float
    took: float

    @property
    def age(self) -> float:
        return time.monotonic() - self.drawn_at


def short_hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def picture_of(display: Display) -> Picture:
    sources = freshness()
    if not display.all_providers:
        provider_ids = set(display.providers.values_list("pk", flat=True))
        sources = [item for item in sources if item.provider.pk in provider_ids]
    scope = Scope(sources, display.all_providers, display.hides_names)
    chosen, rotating = [panel for panel in Panel.values if panel in display.panels], display.rotate_seconds > 0
    # What is in the key takes effect at once: the display's choices, and a provider that goes stale.
    statuses = [(item.provider.pk, item.status, [feed.stale for feed in item.feeds]) for item in sources]
    key = short_hash(statuses, scope.everything, scope.hide_names, chosen, rotating)
    counters = version_of(TOPICS)
    as_of = min((item.as_of for item in sources if item.as_of), default=None)

    def reusable_picture() -> Picture | None:
        kept = _cached_picture(key)
        if kept and kept.counters == counters and kept.age < REDRAW_EVERY:
            return replace(kept, as_of=as_of)
        return kept if kept and kept.age < min(MAX_REUSE, REUSE_FACTOR * kept.took) else None

    if picture := reusable_picture():
        return picture
    previous = _cached_picture(key)
    # While another thread draws, the previous picture will do: waiting for it would tie up the web threads.
    if not _drawing.acquire(blocking=previous is None):
        assert previous
        return previous
    try:
        if not (picture := reusable_picture()):
            began = time.thread_time()
            html = _draw(scope, chosen, rotating)
            picture = Picture(html, html_digest(html), as_of, counters, time.monotonic(), time.thread_time() - began)
            with _pictures_lock:
                _pictures[key] = picture
        return picture
    finally:
        _drawing.release()


def _cached_picture(key: str) -> Picture | None:
    with _pictures_lock:
        return _pictures.get(key)


def _draw(scope: Scope, chosen: list[str], rotating: bool) -> str:
    contents = {name: _PANELS[name](scope) for name in chosen}
    # A panel with nothing to say leaves its room to the others.
    shown = [name for name in chosen if not contents[name].get("empty")] or chosen
    if not scope.whole.total:
        shown = [name for name in shown if name not in (Panel.FREE, Panel.GRID)] or shown
    lengths = [contents[name]["total"] for name in shown if name in (Panel.SERVERS, Panel.QUOTAS, Panel.ALERTS)]
    short_lists = max(lengths, default=0) <= SHORT_LIST
    arranged = [
        [[(name, f"wall/{name}.html", contents[name]) for name in column] for column in screen]
        for screen in screens(shown, rotating=rotating, short_lists=short_lists)
    ]
    stale_providers = [item for item in scope.sources if item.stale]
    context = {
        "screens": arranged,
        "crowded": not rotating and len(shown) > MAX_PANELS_ON_A_SCREEN,
        "any_provider": bool(scope.sources),
        "whole": scope.whole if scope.whole.total and {Panel.FREE, Panel.GRID}.intersection(chosen) else None,
        "jobs": contents.get(Panel.JOBS),
        "problems": contents.get(Panel.ALERTS),
        "stale_providers": [item.provider.name + " (paused)" * item.provider.paused for item in stale_providers],
        "stale_since": min((item.as_of for item in stale_providers if item.as_of), default=None),
    }
    return re.sub(r"\n\s*", "\n", render_to_string("wall/picture.html", context))
