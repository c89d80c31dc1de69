"""The end of a job's log, from a route that only pages forward."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import httpx

from fleet.providers.errors import Cause, Message, ProviderError
from fleet.providers.json_api import ABSENT, all_pages, segment
from fleet.providers.lightning import schemas
from fleet.providers.lightning.client import LightningClient, Project
from fleet.providers.lightning.jobs import is_multi_machine, project_of
from fleet.providers.reports import ENDED_STATES, JobReport, LogTail
from fleet.providers.utils.text import redact_secrets

PAGE_LINES = 1000
PAGES_PER_WINDOW = 4
WINDOWS = tuple(timedelta(minutes=minutes) for minutes in (1, 10, 60, 360, 1440, 10_080))
NARROWEST = timedelta(seconds=2)


@dataclass
class _Window:
    text: bytes = b""  # its last bytes
    cut: bool = False
    gave_up_at: datetime | None = None  # when the last page read began, if more were to come


def read_log(client: LightningClient, job: JobReport, part: str, max_bytes: int) -> LogTail:
    project, parts = project_of(job), _parts(job)
    part = part if part in parts else next(iter(parts), "")
    job_id = parts.get(part, job.native_id)
    if client.job(project, job_id) is None:  # read for its environment's values, which it may have printed
        raise ProviderError(Cause.NOT_FOUND, "Lightning AI no longer has the job.")
    ended = job.state in ENDED_STATES
    try:
        window = _TailSearch(client, project, job_id, max_bytes).tail(job)
    except ProviderError as error:
        if not ended or error.cause not in ABSENT:
            raise
        window = _Window()
    if ended and not window.text:
        window = _saved_file(client, project, job_id, max_bytes)
    text = redact_secrets(window.text.decode(errors="replace"), client.secrets)
    return LogTail(text=text, cut=window.cut, part=part, parts=tuple(parts))


def _parts(job: JobReport) -> dict[str, str]:
    """Ids by name. A retried machine may have its predecessor's name."""
    parts: dict[str, str] = {}
    for part_id, name in job.ref["parts"] if is_multi_machine(job) else ():
        parts[f"{name} ({part_id})" if name in parts else name] = part_id
    return parts


@dataclass
class _TailSearch:
    client: LightningClient
    project: Project
    job_id: str
    max_bytes: int

    def tail(self, job: JobReport) -> _Window:
        """Widens the window until it holds enough, or the whole log."""
        sparse_from = end = job.ended_at or datetime.now(UTC)
        starts = [end - span for span in WINDOWS if job.submitted_at is None or end - span > job.submitted_at]
        best = b""
        for since in (*starts, None):
            window = self._read(since, PAGES_PER_WINDOW)
            if window.gave_up_at:
                return _Window(self._narrow(window.gave_up_at, sparse_from, best), cut=True)
            if window.cut or since is None:
                return window
            best, sparse_from = window.text, since
            if best and self.client.deadline.half_spent():
                break
        return _Window(best, cut=True)

    def _narrow(self, crowded_at: datetime, sparse_from: datetime, best: bytes) -> bytes:
        """A flood of lines ends somewhere between these two times. `best` is what came after the second."""
        while not (best and self.client.deadline.half_spent()):
            if sparse_from - crowded_at <= NARROWEST:
                return self._read(crowded_at, None).text
            middle = crowded_at + (sparse_from - crowded_at) / 2
            window = self._read(middle, PAGES_PER_WINDOW)
            if window.gave_up_at:
                crowded_at = max(middle, window.gave_up_at)
            elif window.cut:
                return window.text
            else:
                best, sparse_from = window.text, middle
        return best

    def _read(self, since: datetime | None, most_pages: int | None) -> _Window:
        window, pages = _Window(), 0
        query = {"jobIds": self.job_id, "since": since and schemas.format_time(since), "pageSize": PAGE_LINES}

        def read(token: str | None) -> tuple[tuple[()], str | None]:
            nonlocal pages
            page = self.client.get(f"{self.project.path}/page-logs", schemas.LogPage, {**query, "pageToken": token})
            entries, pages = page.entries or [], pages + 1
            window.text += "".join((entry.message or "").removesuffix("\n") + "\n" for entry in entries).encode()
            if len(window.text) > self.max_bytes:
                # Redacted first, or the cut could leave half a secret that no longer matches.
                window.text = redact_secrets(window.text.decode(errors="replace"), self.client.secrets).encode()
                window.text, window.cut = window.text[-self.max_bytes :], True
            if page.next_page_token and entries and most_pages and pages >= most_pages:
                window.gave_up_at = schemas.past_time(entries[0].timestamp)
            return (), None if window.gave_up_at else page.next_page_token or None

        all_pages(read)
        return window


def _saved_file(client: LightningClient, project: Project, job_id: str, max_bytes: int) -> _Window:
    try:
        url = client.get(f"{project.path}/jobs/{segment(job_id)}/download-logs", schemas.LogFile).url
    except ProviderError as error:
        if error.cause is not Cause.NOT_FOUND:
            raise
        return _Window()
    if not url:
        return _Window()
    if not _may_fetch(url, client.config["url"]):
        raise ProviderError(Cause.BAD_REPLY, "Lightning AI gave an address for the saved log that is not safe to open.")
    reply = client.http.request("GET", url, headers={}, tail=max_bytes)  # no credentials: it is another host
    if reply.status >= 400:
        raise ProviderError(
            Cause.NOT_FOUND,
            Message(
                "The saved log could not be fetched. Look for it in Lightning AI.",
                f"Its store answered HTTP {reply.status}.",
            ),
        )
    # A line that was cut may begin with half a secret, which would not be recognised.
    return _Window(re.sub(rb"\A[^\r\n]*[\r\n]?", b"", bytes(reply.body)) if reply.cut else bytes(reply.body), reply.cut)


def _may_fetch(url: str, own: str) -> bool:
    try:
        address = httpx.URL(url)
        address.raw_host.decode().encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        return False
    return address.scheme in ("https", httpx.URL(own).scheme) and bool(address.host) and not address.userinfo
