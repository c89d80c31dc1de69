"""Reading one server, and listing them all."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from time import sleep
from typing import Any

import msgspec

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.jupyterhub.api import HubApi, Sighting, server_id
from fleet.providers.jupyterhub.progress import failure_in
from fleet.providers.jupyterhub.servers import (
    STARTING_STATES,
    ended_report,
    is_news,
    live_report,
    notes_of,
    removed_report,
)
from fleet.providers.jupyterhub.wire import Activity, ProgressEvent, Server, User, believable
from fleet.providers.reports import LIVE_STATES, JobListing, JobReport
from fleet.providers.utils.progress import AT_ONCE

LISTEN_SECONDS = 0.8  # to a start under way
ASK_SECONDS = 3.0  # for a stopped server's failure, which comes at once
SETTLE_SECONDS = 1.2  # a start that is being cancelled shows as ready for one second
MAX_ASKED = 96  # in one poll


class Reader:
    def __init__(self, api: HubApi, config: Mapping[str, Any]) -> None:
        self.api, self.config = api, config

    def follow(self, job: JobReport) -> JobReport | None:
        notes = notes_of(job)
        heard = self.api.progress(notes.user, notes.server, LISTEN_SECONDS)
        seen = self.api.server(notes.user, notes.server)
        return self.report(seen, job, heard or ()) if seen else None

    def report(self, seen: Sighting, known: JobReport | None, heard: Sequence[ProgressEvent] = ()) -> JobReport | None:
        """None if the server is between two runs, so that what is stored should stand for now."""
        if _turned_ready(seen, known):
            sleep(SETTLE_SECONDS)
            if (again := self.api.server(seen.user, seen.name)) is None:
                return None
            seen = again
        if not seen.server.stopped:
            return live_report(seen, known, self.config, heard)
        if failure_in(heard) or not _must_ask(seen, known):
            return ended_report(seen, known, self.config, heard)
        try:
            last_word = self.api.progress(seen.user, seen.name, ASK_SECONDS)
        except ProviderError as error:
            if error.cause is Cause.RATE_LIMITED:
                raise
            last_word = []  # it has stopped all the same, and is asked again at the next poll
        if last_word and not last_word[-1].failed:
            return None
        return ended_report(seen, known, self.config, last_word)

    def listing(self, stored_jobs: StoredJobs) -> JobListing:
        since = datetime.now(UTC) - timedelta(days=self.config["history_days"])
        live = {job.native_id: job for job in stored_jobs.live_jobs()}
        users, servers = self._read_all(live, since)
        shown = {seen.id: seen for seen in servers.items}
        wanted = [seen for seen in shown.values() if seen.id in live or not _stopped_before(seen, since)]
        known = stored_jobs.jobs([seen.id for seen in wanted])

        quick: list[Sighting] = []
        slow: list[Sighting] = []  # these need another call
        for seen in wanted:
            job = known.get(seen.id)
            (slow if _must_ask(seen, job) or _turned_ready(seen, job) else quick).append(seen)
        slow.sort(key=lambda seen: (seen.id not in live, not is_news(seen, known.get(seen.id))))
        with ThreadPoolExecutor(AT_ONCE) as pool:
            reports = list(pool.map(lambda seen: self.report(seen, known.get(seen.id)), slow[:MAX_ASKED]))
        jobs = [job for job in reports + [self.report(seen, known.get(seen.id)) for seen in quick] if job]

        visible = {user.name for user in users.items if user.all_shown}
        gone = [job for name, job in live.items() if name not in shown and name not in servers.unreadable]
        jobs += [removed_report(job) for job in gone if job.owner in visible]
        left_alone = {seen.id for seen in wanted} - {job.native_id for job in jobs}
        left_alone |= {job.native_id for job in gone if job.owner in users.unreadable}
        unanswered = sum(job.state not in LIVE_STATES and not job.ref["asked"] for job in reports if job)
        notices = [f"The hub did not say whether {unanswered} stopped server(s) failed to start."] if unanswered else []
        return JobListing(
            jobs=jobs,
            unreadable=servers.unreadable | left_alone,
            complete=users.complete,
            notices=users.notices + servers.notices + notices,
            more=any(is_news(seen, known.get(seen.id)) for seen in slow[MAX_ASKED:]),
        )

    def _read_all(self, live: Mapping[str, JobReport], since: datetime) -> tuple[Records[User], Records[Sighting]]:
        users: Records[User] = Records()

        def add(raws: list[msgspec.Raw]) -> None:
            users.read(raws, User, lambda user: user, lambda plain: plain["name"])

        add(self.api.users("active"))
        # Most users of a large hub are long gone, so these are read only as far back as needed.
        add(self.api.users("inactive", "-last_activity", partial(_idle_before, since)))
        # Pages are offsets into a changing list, so a user can slip between two of them.
        listed = {user.name for user in users.items} | users.unreadable
        for name in sorted({notes_of(job).user for job in live.values()} - listed):
            try:
                add([self.api.decode(self.api.user(name), msgspec.Raw)])
            except ProviderError as error:
                if error.cause is not Cause.NOT_FOUND:
                    raise
        return users, _servers_of(users)

    def sample(self) -> list[Sighting]:
        """The running servers on the first page."""
        raws = self.api.users("active", last=lambda user: True)
        users = Records[User]().read(raws, User, lambda user: user, lambda plain: plain["name"])
        return [seen for seen in _servers_of(users).items if not seen.server.stopped]


def _servers_of(users: Records[User]) -> Records[Sighting]:
    servers: Records[Sighting] = Records()
    for user in {user.name: user for user in users.items}.values():
        for name, raw in (user.servers or {}).items():
            sight = partial(Sighting, user.name, name, user.groups)
            servers.read([raw], Server, sight, partial(_id_whatever_it_holds, user.name, name))
    return servers


def _id_whatever_it_holds(user: str, name: str, plain: object) -> str:
    return server_id(user, name)


def _turned_ready(seen: Sighting, known: JobReport | None) -> bool:
    starting = known is not None and known.state in STARTING_STATES and known.submitted_at == seen.server.started
    return starting and seen.server.ready


def _must_ask(seen: Sighting, known: JobReport | None) -> bool:
    """A failed start looks like any stopped server, so each end is asked about, once."""
    return seen.server.stopped and (known is None or is_news(seen, known) or not notes_of(known).asked)


def _stopped_before(seen: Sighting, since: datetime) -> bool:
    """Also true of the default server that a user never started."""
    return seen.server.stopped and (seen.server.last_activity or since) <= since


def _idle_before(since: datetime, user: msgspec.Raw) -> bool:
    try:
        at = msgspec.json.decode(user, type=Activity).last_activity
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return False
    return at is None or (isinstance(at, datetime) and (believable(at) or since) < since)
