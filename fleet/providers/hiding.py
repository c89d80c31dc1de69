"""Hiding known secrets where a log or a message repeats them."""

import json
from collections.abc import Iterable

MASK = "[hidden]"
SHORTEST_SECRET = 6  # hiding every "1" and "true" would ruin the text, and give them away


def hide(text: str, secrets: Iterable[str], mask: str = MASK) -> str:
    """Line by line, since a log may put a prefix before each line of a key, and also as JSON quotes them."""
    lines = {line.strip() for secret in secrets for line in secret.splitlines()}
    forms = {form for line in lines if len(line) >= SHORTEST_SECRET for form in (line, json.dumps(line)[1:-1])}
    for form in sorted(forms, key=lambda form: (-len(form), form)):
        text = text.replace(form, mask)
    return text
