"""The CSV file of people: reading one as spreadsheets save it, and writing the one that an admin fills in."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from dashboard.accounts.linking import lifetime_usage, unclaimed
from dashboard.exports import Cells, encoded
from dashboard.people.onboarding.rosters import Entry, Roster
from fleet.actions.targets import Invalid
from fleet.models import Provider
from fleet.providers.settings import decode_text
from fleet.providers.utils.text import clean
from jobs.usage.people import Name

MAX_BYTES, MAX_LINES = 1_000_000, 20_000
TOO_LARGE = "A file may hold 1 MB and 20,000 lines at most. Split it."
SAVE_AGAIN = "Save it as “CSV UTF-8”, and try again."
NO_HEADER = "The file has no header with a column “username”. Its first line can be: username,email"
DELIMITERS = "\t;|,"  # the comma comes last, since a file with another delimiter leaves it unquoted in a title
HEADER_WITHIN, MAX_HEADER = 20, 2000  # lines, and characters
HOURS = "gpu_hours"

_AGAINST_FORMULAS = re.compile(r"^'(?=[=+@-])")  # which our own file has before such a name
# By a header's letters alone.
_COLUMNS = {
    **dict.fromkeys(("username", "user", "login", "owner"), "username"),
    **dict.fromkeys(("email", "mail", "emailaddress", "mailaddress"), "email"),
    **dict.fromkeys(("firstname", "givenname"), "first_name"),
    **dict.fromkeys(("lastname", "surname", "familyname"), "last_name"),
    **dict.fromkeys(("name", "fullname"), "name"),
    # Not `account`, which in a list from Slurm is the project, and would make one person of all its members.
    "gpudeckaccount": "gpudeck_account",
    "provider": "provider",
    "role": "role",
}


def decode(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise Invalid(TOO_LARGE)
    try:
        return decode_text(data)
    except UnicodeDecodeError:
        raise Invalid(f"The file is not UTF-8 text, nor UTF-16 with a byte order mark. {SAVE_AGAIN}") from None


def read(text: str, providers: Sequence[Provider], usual: Provider | None) -> Roster:
    """`usual` is the provider of the rows that name none."""
    if "\0" in text:
        raise Invalid(f"The file holds NUL characters, so it is no CSV text. {SAVE_AGAIN}")
    lines = io.StringIO(text, newline=None).readlines()
    if len(text) > MAX_BYTES or len(lines) > MAX_LINES:
        raise Invalid(TOO_LARGE)
    start = _header_place(lines)
    rows = _rows(lines, start, delimiter := _delimiter(lines[start]))
    _, header = next(rows)
    columns = _columns(header, start + 1)
    usual = usual or (providers[0] if len(providers) == 1 else None)
    if usual is None and "provider" not in columns:
        raise Invalid("The file has no column “provider”. Add one, or choose the provider whose user names it holds.")
    entries = []
    for line, cells in rows:
        if any(cells) and cells != header:
            given = {column: cell for column, cell in zip(columns, cells, strict=False) if column}
            entries.append(entry := _entry(line, given, providers, usual))
            if any(cells[len(header) :]):
                entry.fault = f"It has more cells than the header. Put quotes around a cell that holds “{delimiter}”."
            elif not (entry.email or entry.account) and "email" in columns:
                entry.left_out = "It has no e-mail address."
    if not entries:
        raise Invalid("The file has a header, and nobody below it.")
    unread = [clean(title, 40) for title, column in zip(header, columns, strict=True) if title and not column]
    unread = [title for title in unread if title != HOURS][:20]
    return Roster(entries, notices=[f"These columns are not read: {', '.join(unread)}."] if unread else [])


def _column(title: str) -> str:
    return _COLUMNS.get(re.sub(r"[\W_]", "", title.casefold()), "")


def _tidy(cells: list[str]) -> list[str]:
    return [cell.strip().strip("\ufeff\u200b") for cell in cells]


def _header_place(lines: list[str]) -> int:
    """The line that names the most columns that we know, since a title may come first."""
    named = [set(map(_column, re.split(f"[{DELIMITERS}]", line))) - {""} for line in lines[:HEADER_WITHIN]]
    headers = [place for place, columns in enumerate(named) if columns & {"username", "name"}]
    if not headers:
        raise Invalid(NO_HEADER)
    return max(headers, key=lambda place: len(named[place]))


def _delimiter(header: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    return sniffer.sniff(header.rstrip()[:MAX_HEADER] + ",", DELIMITERS).delimiter  # a lone column has none of its own


def _columns(header: list[str], line: int) -> list[str]:
    columns = list(map(_column, header))
    if not {"username", "name"} & set(columns):
        raise Invalid(NO_HEADER)
    for column in filter(None, columns):
        if columns.count(column) > 1:
            titles = " and ".join(f"“{clean(title, 40)}”" for title in header if _column(title) == column)
            raise Invalid(f"Line {line}: the columns {titles} mean the same. Remove one.")
    return columns if "username" in columns else ["username" if column == "name" else column for column in columns]


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it begins. Read strictly, since a stray quote would swallow the rows below it."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, _tidy(cells)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise Invalid(f"Line {line} cannot be read ({error}). Check its quotes.") from None


def _entry(line: int, given: dict[str, str], providers: Sequence[Provider], usual: Provider | None) -> Entry:
    entry = Entry(usual, _AGAINST_FORMULAS.sub("", given.get("username", "")), line)
    entry.account, entry.email = given.get("gpudeck_account", ""), given.get("email", "")
    entry.last_name, entry.role = given.get("last_name", ""), given.get("role", "").casefold()
    # A full name stays whole, since nobody can say where it splits.
    entry.first_name = given.get("first_name", "") or ("" if entry.last_name else given.get("name", ""))
    if named := given.get("provider"):
        alike = [item for item in providers if item.name.casefold() == named.casefold()]
        entry.provider = alike[0] if len(alike) == 1 else next((item for item in alike if item.name == named), None)
    if entry.provider is None:
        wrong = f"There is no provider “{clean(named, 64)}”." if named else "It names no provider."
        entry.fault = f"{wrong} These have users: {', '.join(item.name for item in providers)}."
    return entry


def download(name: str, rows: Iterator[Cells]) -> StreamingHttpResponse:
    headers = {"Content-Disposition": str(content_disposition_header(True, name))}
    return StreamingHttpResponse(encoded(rows), content_type="text/csv; charset=utf-8", headers=headers)


def to_fill_in(providers: Sequence[Provider]) -> Iterator[Cells]:
    """The names that have no account, with the most GPU-hours first.

    Providers that have the site's user names share one row for a name, since its account owns it at all of them.
    """
    alike: dict[Name, list[Provider]] = defaultdict(list)
    for provider, names in unclaimed(providers).items():
        for name in names:
            alike[0 if provider.settings.get("same_usernames") else provider.pk, name].append(provider)
    usage = lifetime_usage({(provider.pk, name) for (_, name), some in alike.items() for provider in some})
    rows = []
    for (_, name), some in alike.items():
        lines = filter(None, ((usage or {}).get((provider.pk, name)) for provider in some))
        rows.append((some[0].name, name, round(sum(line.gpu_hours or 0 for line in lines), 1)))
    cells: list[Cells] = [["provider", "username", HOURS, "email", "first_name", "last_name", "gpudeck_account"]]
    for provider_name, name, hours in sorted(rows, key=lambda row: -row[2]):
        cells.append([provider_name, name, None if usage is None else hours, "", "", "", ""])
    return iter(cells)
