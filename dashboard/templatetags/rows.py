"""The parts of a list that repeat for each row. They are Jinja templates, which render several times faster."""

from functools import cache, lru_cache
from typing import Any

import jinja2
from django import template
from django.conf import settings
from django.urls import reverse
from django.utils.safestring import SafeString
from markupsafe import escape

from dashboard.tables import Row
from dashboard.templatetags import display, readings

register = template.Library()


@register.simple_tag(takes_context=True)
def jinja(context: template.Context, name: str) -> SafeString:
    """Like `include`, for a Jinja template."""
    variables: dict[Any, Any] = context.flatten()
    return SafeString(_environment().get_template(name).render(variables))


@register.simple_tag
def buttons(
    row: Row, route: str, in_row: bool = False, only: str = "", place: str = "", suffix: str = ""
) -> SafeString:
    """A blocked action's button still opens the dialog, which says why: a tooltip alone is no use on a phone."""
    found, pk = [], row.item.pk
    for offer in row.offers:
        verb = offer.verb
        if verb.name == only if only else verb.in_rows or not in_row:
            attributes = ' class="risky"' if verb.destructive else ""
            if offer.blocked:
                attributes = f' aria-disabled="true" title="{escape(offer.blocked)}"'
            label = escape(offer.label + suffix)
            found.append(
                f'<button type="button" id="{place}{route}-{verb.name}-{pk}"{attributes} '
                f'hx-get="{_address(route, verb.name)}?id={pk}" hx-target="#dialog">{label}</button>'
            )
    return SafeString(" ".join(found))


@lru_cache(maxsize=256)
def _address(route: str, argument: str) -> str:
    return reverse(route, args=[argument])


def _page(route: str, pk: int) -> str:
    return f"{_address(route, '0').removesuffix('0/')}{pk}/"


def _truncate(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(settings.ASSETS / "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, auto_reload=False, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(display.register.filters, **readings.register.filters, cut=_truncate)
    environment.globals.update(buttons=buttons, gpu_cells=readings.gpu_cells, page_of=_page)
    environment.globals.update(stacked_bar=display.stacked_bar)
    return environment
