"""What the commands that call gpudeck's API share: the client, and text for a terminal.

It loads no Django, so that they start at once.
"""

import json
import re
import ssl
import time
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import httpx
import typer

from dashboard.cli.startup import fail
from fleet.providers.utils.text import clean, duration, screen_lines

Url = Annotated[str, typer.Option(envvar="GPUDECK_URL", help="gpudeck's address.", show_default=False)]
Token = Annotated[
    str, typer.Option(envvar="GPUDECK_TOKEN", help="Best given by the variable, which ps hides.", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

NOTICE_HEADER = "Gpudeck-Notice"
TIMEOUT_SECONDS = 30
RETRY_PAUSES = (0.5, 2.0)
UNKNOWN = "-"


class NoAnswer(Exception):
    """Unless `unsent`, the request may have been carried out."""

    def __init__(self, message: str, *, unsent: bool = False) -> None:
        super().__init__(message)
        self.unsent = unsent


class Refused(Exception):
    """gpudeck answered, and did not carry out the request."""


class ApiClient:
    def __init__(self, url: str, token: str) -> None:
        url, token = url.strip().rstrip("/").removesuffix("/api/v1"), token.strip()
        if not url:
            fail("give gpudeck's address with --url or GPUDECK_URL.")
        if not token:
            fail("give an API token with GPUDECK_TOKEN or --token. Make one on your account page.")
        if not re.fullmatch(r"[!-~]+", token):
            fail("the token is not valid: it is one line that starts with gpd_.")
        try:
            address = httpx.URL(f"{url}/api/v1/")
            valid = address.scheme in ("http", "https") and address.host and (address.port or 0) < 2**16
        except (httpx.InvalidURL, ValueError):
            valid = False
        if not valid or address.userinfo or address.query or address.fragment:
            fail("the address must be like https://gpudeck.example.org, with no password or query in it.")
        self.url, self.notice = url, ""
        try:
            verify = authorities_for(url)
            headers = {"Authorization": f"Bearer {token}"}
            self.client = httpx.Client(base_url=address, headers=headers, verify=verify, timeout=TIMEOUT_SECONDS)
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            fail(f"check SSL_CERT_FILE and the proxy variables: {plain(error)}")

    def items(self, route: str, **query: Any) -> tuple[list[dict[str, Any]], str | None]:
        """One page of a list, and the cursor of the next."""
        given = {name: value for name, value in query.items() if value not in ("", None)}
        try:
            page = self.call("GET", route, "items", params=given)
        except (NoAnswer, Refused) as error:
            fail(str(error))
        return page["items"], page.get("next")

    def post_once(self, route: str, body: Mapping[str, Any], key: str) -> dict[str, Any]:
        """The key makes gpudeck act once, however often this has to ask."""
        unsent = True
        for pause in (*RETRY_PAUSES, None):
            try:
                return self.call("POST", route, "state", json=body, headers={"Idempotency-Key": key})
            except NoAnswer as error:
                unsent &= error.unsent
                last = error
                time.sleep(pause or 0)
            except Refused as refusal:
                if unsent:
                    raise
                raise NoAnswer(f"an answer was lost, and the next try was refused: {refusal}") from None
        raise NoAnswer(str(last), unsent=unsent)

    def call(self, method: str, route: str, expected_field: str, **options: Any) -> dict[str, Any]:
        try:
            reply = self.client.request(method, route, **options)
        except (UnicodeError, httpx.InvalidURL):
            raise Refused("an argument or the address is not valid text, or is too long.") from None
        except httpx.HTTPError as error:
            unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise NoAnswer(f"{self.url} is not answering: {plain(error).rstrip('.')}.", unsent=unsent) from None
        notice = plain(reply.headers[NOTICE_HEADER]) if NOTICE_HEADER in reply.headers else ""
        if reply.is_success and notice and notice != self.notice:
            self.notice = notice
            typer.echo(f"gpudeck: {notice}", err=True)
        try:
            answer = reply.json()
        except ValueError:
            answer = None
        if isinstance(answer, dict) and reply.is_success and expected_field in answer:
            return answer
        if isinstance(answer, dict) and reply.is_client_error and "detail" in answer:
            refused = notice or "the token was refused: it is wrong, expired, revoked or only for reporting."
            raise Refused(refused if reply.status_code == 401 else plain(answer["detail"]))
        if reply.is_redirect:  # not followed: the token is for this address alone
            raise Refused(f"{self.url} redirects to {plain(reply.headers.get('Location'))}. Check the address.")
        problem = f"{self.url} answered, but not as gpudeck's API does. Check the address, or try again later."
        raise Refused(problem) if reply.is_client_error else NoAnswer(problem)


def authorities_for(url: str) -> Any:
    """httpx's `verify`. Loading certificate authorities is slow, so plain HTTP gets a context that trusts nobody."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if url.lower().startswith("http:") else True


def plain(value: object, limit: int = 1000) -> str:
    """One line with no control codes: whoever names a job must not be able to move another person's cursor."""
    if value is None or value == "":
        return UNKNOWN
    lines = screen_lines(str(value).replace("\r", " ").replace("\b", ""))
    return "".join(char if char.isprintable() else " " for char in clean(" ".join(lines), limit))


def time_until(moment: str | None, at_least: float = 0) -> str | None:
    if not moment:
        return None
    return duration(max(at_least, (datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds()))


def minutes_in(text: str, what: str) -> int:
    parts = re.fullmatch(r"(?:(\d{1,6})d)?(?:(\d{1,6})h)?(?:(\d{1,6})(?:m|min)?)?", text.strip().lower(), re.ASCII)
    days, hours, minutes = (int(part or 0) for part in parts.groups()) if parts else (0, 0, 0)
    return (days * 24 + hours) * 60 + minutes or fail(f"give {what}, as in 90 (minutes), 2h or 1d12h.")


def first_few(names: Sequence[str], shown: int = 3) -> str:
    return ",".join(names[:shown]) + (f" +{len(names) - shown}" if len(names) > shown else "")


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))  # ASCII only, so escapes are spelled out


def table(titles: Sequence[str], rows: Sequence[Sequence[object]], numbers: Collection[str] = ()) -> str:
    cells = [list(titles), *([plain(value, 255) for value in row] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(text: str, title: str, width: int) -> str:
        space = " " * (width - _width(text))
        return space + text if title in numbers else text + space

    return "\n".join("  ".join(map(padded, row, titles, widths)).rstrip() for row in cells)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)
