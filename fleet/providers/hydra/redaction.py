"""Keeping the credentials of a pre-pull's source out of what is stored and shown."""

import re
from urllib.parse import unquote

from fleet.providers.hydra.wire import Source
from fleet.providers.utils.text import redact_secrets

HIDDEN = "…"

_ADDRESS = re.compile(r"://\S+")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://|://")


def _split(address: str) -> tuple[str, str, str, str]:
    """Scheme, user and password, place, and query. A password may hold any character, so no URL parser will do."""
    scheme = match[0] if (match := _SCHEME.match(address)) else ""
    user, _, rest = address.removeprefix(scheme).rpartition("@")
    if re.search(r"[?#]", user):  # the @ may be part of the query, so what follows it is no safer
        return scheme, user, "", rest
    place, *query = re.split(r"[?#]", rest, maxsplit=1)
    return scheme, user, place, "".join(query)


def public_address(address: str) -> str:
    scheme, user, place, query = _split(address)
    return scheme + (user and f"{HIDDEN}@") + place + (query and f"?{HIDDEN}")


def _secrets(source: Source) -> set[str]:
    _, user, _, query = _split(source.uri)
    headers = source.options and source.options.http and source.options.http.headers
    found = {user, query, *user.split(":", 1), *(pair.partition("=")[2] for pair in f"{user}&{query}".split("&"))}
    for value in (headers or {}).values():
        found |= {value, value.rpartition(" ")[2]}
    return {form for text in found for form in (text, unquote(text))}


def redact(text: str, source: Source | None = None) -> str:
    """Without the credentials of any address, and without those of `source` wherever they stand."""
    text = redact_secrets(text, _secrets(source) if source else (), HIDDEN)
    return _ADDRESS.sub(lambda match: public_address(match[0]), text)
