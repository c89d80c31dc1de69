"""Output as a terminal would have left it on the screen."""

import re

# Colours and cursor moves; titles and links; other two-character escapes.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]")
_UNSAFE = re.compile("[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def screen_lines(text: str) -> list[str]:
    plain = _UNSAFE.sub("", _ESCAPES.sub("", text))
    return [_redrawn(line) for line in plain.removesuffix("\n").split("\n")] if plain else []


def _redrawn(line: str) -> str:
    """A progress bar draws itself again after a carriage return or backspaces: only its last picture counts."""
    last = next((picture for picture in reversed(line.split("\r")) if picture.strip("\b ")), "")
    if "\b" not in last:
        return last
    kept: list[str] = []
    for character in last.rstrip("\b"):
        if character != "\b":
            kept.append(character)
        elif kept:
            kept.pop()
    return "".join(kept)
