"""The typeface and the tokens. tests/integration/web/test_accessibility.py looks at whole pages."""

import re
from pathlib import Path
from urllib.parse import unquote, urljoin

import pytest
from django.conf import settings
from django.contrib.staticfiles import finders

SHEETS = settings.ASSETS / "static" / "css"
TEXT_ON = {
    **dict.fromkeys(("text", "muted", "accent"), ("page", "card", "hover", "plain-soft", "busy-soft", "warn-soft")),
    **{tone: ("page", "card", "hover", f"{tone}-soft") for tone in ("good", "warn", "bad")},
    "on-accent": ("accent", "bad"),
    "on-alarm": ("alarm",),
}


def luminance(colour):
    """As WCAG 2 defines it."""
    digits = colour if len(colour) == 6 else "".join(digit * 2 for digit in colour)
    linear = [(v / 255 / 12.92 if v <= 10 else ((v / 255 + 0.055) / 1.055) ** 2.4) for v in bytes.fromhex(digits)]
    return sum(weight * value for weight, value in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize("dark", [False, True])
def test_every_colour_of_text_meets_wcag_aa_on_its_grounds(dark):
    sheet = (SHEETS / "tokens.css").read_text()
    colours = dict(re.findall(r"--([\w-]+): #(\w+);", sheet if dark else sheet.partition("@media")[0]))
    for ink, grounds in TEXT_ON.items():
        for ground in grounds:
            darker, lighter = sorted(luminance(colours[name]) + 0.05 for name in (ink, ground))
            assert lighter / darker >= 4.5, (ink, ground)


def test_the_typeface_is_in_its_package_with_tabular_figures():
    address = re.search(r'url\("(.+?)"\)', (SHEETS / "typeface.css").read_text())[1]
    assert b"tnum" in Path(finders.find(unquote(urljoin("css/", address)))).read_bytes()
