"""The hub's servers as jobs.

The hub keeps no run id and no history. A run is identified by `started`, which is gone once it stops. From then on
`last_activity` does not move, so a change in it means that another run began and ended.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from time import sleep
from typing import Any
from urllib.parse import urljoin

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fleet.providers.base import StoredJobs
from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.jupyterhub import schemas
from fleet.providers.jupyterhub.client import JupyterHubClient, UserServer, server_id
from fleet.providers.reports import LIVE_STATES, Event, JobKind, JobListing, JobReport, JobState, Stage
from fleet.providers.utils.aliases import CONTAINER_ID, cgroup_alias, process_alias
from fleet.providers.utils.progress import AT_ONCE, stage_of
from fleet.providers.utils.text import clean

LISTEN_SECONDS = 0.8  # to the progress stream of a start under way
FAILURE_CHECK_SECONDS = 3.0  # for a stopped server's failure, which comes at once
SETTLE_SECONDS = 1.2  # a start that is being cancelled shows as ready for one second
MAX_EXTRA_CALLS = 96  # servers that get a call of their own in one poll

MAX_MESSAGES = 60  # of a start; the newest are kept
CANCELLED = "Spawn cancelled"

STARTING_STATES = (JobState.QUEUED, JobState.STARTING)
_STOPPED_STATES = (JobState.STOPPED, JobState.FAILED)

PROFILES_EXAMPLE = "cpu=0, small=1, large=4:a100"
_GPU_COUNT = r"([0-9]{1,4})(?:\.0)?"


# Reading servers


class JobReader:
    def __init__(self, client: JupyterHubClient, config: Mapping[str, Any]) -> None:
        self.client, self.config = client, config

    def read_start(self, job: JobReport) -> JobReport | None:
        """Listens briefly. Messages that come between the last read and the end of a start are missed."""
        ref = ref_of(job)
        events = self.client.progress(ref.user, ref.server, LISTEN_SECONDS)
        listed = self.client.server(ref.user, ref.server)
        return self.report(listed, job, events or ()) if listed else None

    def report(
        self, listed: UserServer, known: JobReport | None, events: Sequence[schemas.ProgressEvent] = ()
    ) -> JobReport | None:
        """None if the server is between two runs, in which case the stored report is kept."""
        if _became_ready(listed, known):
            sleep(SETTLE_SECONDS)
            if (again := self.client.server(listed.user, listed.name)) is None:
                return None
            listed = again
        if not listed.server.stopped:
            return live_report(listed, known, self.config, events)
        if _start_failure(events) or not _needs_failure_check(listed, known):
            return ended_report(listed, known, self.config, events)
        try:
            last_events = self.client.progress(listed.user, listed.name, FAILURE_CHECK_SECONDS)
        except ProviderError as error:
            if error.cause is Cause.RATE_LIMITED:
                raise
            last_events = []  # it has stopped all the same, and is asked again at the next poll
        if last_events and not last_events[-1].failed:
            return None
        return ended_report(listed, known, self.config, last_events)

    def list_jobs(self, stored_jobs: StoredJobs) -> JobListing:
        since = datetime.now(UTC) - timedelta(days=self.config["history_days"])
        live = {job.native_id: job for job in stored_jobs.live_jobs()}
        users, servers = self._read_all(live, since)
        shown = {listed.id: listed for listed in servers.items}
        wanted = [listed for listed in shown.values() if listed.id in live or not _stopped_before(listed, since)]
        known = stored_jobs.jobs([listed.id for listed in wanted])

        complete: list[UserServer] = []
        incomplete: list[UserServer] = []  # these need another call
        for listed in wanted:
            job = known.get(listed.id)
            (incomplete if _needs_failure_check(listed, job) or _became_ready(listed, job) else complete).append(listed)
        incomplete.sort(
            key=lambda listed: (listed.id not in live, not _has_unrecorded_end(listed, known.get(listed.id)))
        )
        with ThreadPoolExecutor(AT_ONCE) as pool:
            reports = list(
                pool.map(lambda listed: self.report(listed, known.get(listed.id)), incomplete[:MAX_EXTRA_CALLS])
            )
        jobs = [job for job in reports + [self.report(listed, known.get(listed.id)) for listed in complete] if job]

        visible = {user.name for user in users.items if user.all_shown}
        gone = [job for name, job in live.items() if name not in shown and name not in servers.unreadable]
        jobs += [removed_report(job) for job in gone if job.owner in visible]
        unchanged = {listed.id for listed in wanted} - {job.native_id for job in jobs}
        unchanged |= {job.native_id for job in gone if job.owner in users.unreadable}
        unanswered = sum(job.state not in LIVE_STATES and not job.ref["asked"] for job in reports if job)
        notices = [f"The hub did not say whether {unanswered} stopped server(s) failed to start."] if unanswered else []
        return JobListing(
            jobs=jobs,
            unreadable=servers.unreadable | unchanged,
            complete=users.complete,
            notices=users.notices + servers.notices + notices,
            more=any(_has_unrecorded_end(listed, known.get(listed.id)) for listed in incomplete[MAX_EXTRA_CALLS:]),
        )

    def _read_all(
        self, live: Mapping[str, JobReport], since: datetime
    ) -> tuple[Records[schemas.User], Records[UserServer]]:
        users: Records[schemas.User] = Records()

        def add(raws: list[msgspec.Raw]) -> None:
            users.read(raws, schemas.User, lambda user: user, lambda plain: plain["name"])

        add(self.client.users("active"))
        # Most users of a large hub are long gone, so these are read only as far back as needed.
        add(self.client.users("inactive", "-last_activity", partial(_idle_before, since)))
        # Pages are offsets into a changing list, so a user can slip between two of them.
        read_names = {user.name for user in users.items} | users.unreadable
        for name in sorted({ref_of(job).user for job in live.values()} - read_names):
            try:
                add([self.client.decode(self.client.user(name), msgspec.Raw)])
            except ProviderError as error:
                if error.cause is not Cause.NOT_FOUND:
                    raise
        return users, _servers_of(users)

    def running_servers(self) -> list[UserServer]:
        """The running servers on the first page."""
        raws = self.client.users("active", last=lambda user: True)
        users = Records[schemas.User]().read(raws, schemas.User, lambda user: user, lambda plain: plain["name"])
        return [listed for listed in _servers_of(users).items if not listed.server.stopped]


def _servers_of(users: Records[schemas.User]) -> Records[UserServer]:
    servers: Records[UserServer] = Records()
    for user in {user.name: user for user in users.items}.values():
        for name, raw in (user.servers or {}).items():
            user_server = partial(UserServer, user.name, name, user.groups)
            servers.read([raw], schemas.Server, user_server, partial(_unreadable_server_id, user.name, name))
    return servers


def _unreadable_server_id(user: str, name: str, plain: object) -> str:
    return server_id(user, name)


def _became_ready(listed: UserServer, known: JobReport | None) -> bool:
    starting = known is not None and known.state in STARTING_STATES and known.submitted_at == listed.server.started
    return starting and listed.server.ready


def _needs_failure_check(listed: UserServer, known: JobReport | None) -> bool:
    """A failed start looks like any stopped server, so the progress stream is read once after each stop.

    The hub keeps a failure only in memory, so one that it has forgotten before we ask shows as stopped.
    """
    return listed.server.stopped and (known is None or _has_unrecorded_end(listed, known) or not ref_of(known).asked)


def _stopped_before(listed: UserServer, since: datetime) -> bool:
    """Also true of the default server that a user never started."""
    return listed.server.stopped and (listed.server.last_activity or since) <= since


def _idle_before(since: datetime, user: msgspec.Raw) -> bool:
    try:
        at = msgspec.json.decode(user, type=schemas.Activity).last_activity
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return False
    return at is None or (isinstance(at, datetime) and (schemas.plausible_time(at) or since) < since)


# The progress of a start, put together from replays of the hub's progress stream


class StartProgress(Struct, frozen=True):
    """Kept with the job while it starts: the hub forgets it at the end, and not every spawner replays it."""

    messages: tuple[str, ...] = ()
    percent: float | None = None

    def with_events(self, events: Iterable[schemas.ProgressEvent]) -> "StartProgress":
        steps = [event for event in events if not (event.ready or event.failed)]
        received = dict.fromkeys(filter(None, (clean(event.message or "", 500) for event in steps)))
        # Events have no ids, so their text identifies them. Those before the newest known one are a replay.
        new = list(received)
        if len(self.messages) == MAX_MESSAGES and self.messages[-1] in received:
            new = new[new.index(self.messages[-1]) :]
        messages = tuple(dict.fromkeys([*self.messages, *new]))[-MAX_MESSAGES:]
        figures = [self.percent, *(event.progress for event in steps)]
        return StartProgress(messages, max((it for it in figures if it is not None and 0 <= it <= 100), default=None))

    @property
    def events(self) -> tuple[Event, ...]:
        return tuple(Event(text, stage=_stage_of_step(text), warning="[Warning]" in text) for text in self.messages)

    @property
    def waiting(self) -> bool:
        """Whether it is known to hold nothing yet."""
        return next((event.stage for event in reversed(self.events) if event.stage), None) is Stage.WAITING


def _stage_of_step(message: str) -> Stage | None:
    stage = stage_of(message)
    return None if stage in (Stage.READY, Stage.FAILED) else stage  # only the hub's own flags end a start


def _start_failure(events: Iterable[schemas.ProgressEvent] | None) -> str:
    failures = (clean(event.message or "", 1000) or "Spawn failed" for event in events or () if event.failed)
    return next((text for text in failures if text != CANCELLED), "")


# From what the hub shows of a server, and what is stored of it, to a report


class JobRef(Struct, kw_only=True):
    """A job's `ref`."""

    user: str
    server: str
    groups: list[str] | None = None
    options: str = ""  # in words, those that a start would use now
    progress: StartProgress = msgspec.field(default=StartProgress(), name="story")  # the key in stored rows
    ran: bool = False  # it was seen ready
    unseen: bool = False  # it was over before we saw it
    ended: datetime | None = None  # `last_activity`, once stopped
    asked: bool = False  # the hub has said whether the start failed


def ref_of(job: JobReport) -> JobRef:
    return msgspec.convert(job.ref, JobRef)


def _has_unrecorded_end(listed: UserServer, known: JobReport | None) -> bool:
    """Whether the end of a stopped server's last run is not stored yet."""
    if known is None or known.state not in _STOPPED_STATES:
        return True
    at, stored = listed.server.last_activity, ref_of(known).ended
    return bool(at and (stored is None or at > stored))


def live_report(
    listed: UserServer, known: JobReport | None, config: Mapping[str, Any], events: Sequence[schemas.ProgressEvent] = ()
) -> JobReport | None:
    """None in the moment before the hub has dated a new start."""
    server = listed.server
    run = known if known and server.started in (None, known.submitted_at) else None
    if run and run.state in _STOPPED_STATES:
        if not server.ready:
            return None
        run = run if server.started else None
    if run is None and server.started is None and not server.ready:
        return None
    ref = ref_of(run) if run else JobRef(user=listed.user, server=listed.name)
    progress = ref.progress.with_events(events if run else ())
    fields: dict[str, Any] = {"state": JobState.RUNNING}
    if server.ready:
        if run and not ref.ran:
            fields["events"] = (*progress.events, Event("Server ready", stage=Stage.READY))
        progress, ref.ran = StartProgress(), True
    elif server.pending == "stop":
        fields["state"] = JobState.STOPPING
    elif server.pending == "spawn" and not ref.ran:
        fields["state"] = JobState.QUEUED if progress.waiting else JobState.STARTING
        fields |= {
            "events": progress.events or None,
            "progress": progress.percent,
            "reason": "".join(progress.messages[-1:]),
        }
    elif run and run.state in LIVE_STATES:
        fields["state"] = run.state
    native = "ready" if server.ready else f"pending {server.pending}" if server.pending else "not ready"
    submitted_at = run.submitted_at if run else server.started
    fields["unbroken"] = server.started is not None  # the hub dates each start anew
    return _job_report(listed, config, replace(ref, progress=progress), submitted_at, native_state=native, **fields)


def ended_report(
    listed: UserServer,
    known: JobReport | None,
    config: Mapping[str, Any],
    events: Sequence[schemas.ProgressEvent] | None,
) -> JobReport:
    """`events` is the stopped server's progress stream: None if the start did not fail, and empty if not read."""
    at, failure = listed.server.last_activity, _start_failure(events)
    run = known if known and (known.state not in _STOPPED_STATES or not _has_unrecorded_end(listed, known)) else None
    if run and failure and ref_of(run).ran:
        run = None  # a run that was ready cannot fail to start: this was the next one
    ref = ref_of(run) if run else JobRef(user=listed.user, server=listed.name, unseen=True)
    progress = ref.progress.with_events(events or ())
    fields: dict[str, Any] = {"state": JobState.STOPPED, "native_state": "stopped", "events": progress.events or None}
    if failure:
        fields = {
            "state": JobState.FAILED,
            "native_state": "spawn failed",
            "reason": failure.removeprefix("Spawn failed: "),
        }
        fields["events"] = (*progress.events, Event(failure, stage=Stage.FAILED, warning=True))
    elif run and run.state in _STOPPED_STATES:
        fields |= {"state": run.state, "native_state": run.native_state, "reason": run.reason}
    elif run and run.state in STARTING_STATES:
        fields["reason"] = "It stopped before it was seen ready"
    asked = ref.asked or events is None or bool(events)
    ref = replace(ref, ended=ref.ended or at, asked=asked, progress=StartProgress() if asked else progress)
    report = _job_report(listed, config, ref, run.submitted_at if run else at, **fields)
    ended_at = ref.ended if ref.ended and ref.ended >= (report.submitted_at or ref.ended) else None
    # The options and the owner's groups may have been changed since.
    held = {name: getattr(run, name) for name in ("gpus", "gpu_model", "partition", "project")} if run else {}
    # `last_activity` can be that of a later run, which began and ended between two polls.
    return replace(report, ended_at=ended_at, end_is_guessed=ended_at is not None, **held)


def removed_report(known: JobReport) -> JobReport:
    return replace(known, state=JobState.STOPPED, native_state="removed", reason="It was removed from the hub")


def _job_report(
    listed: UserServer, config: Mapping[str, Any], ref: JobRef, submitted_at: datetime | None, **fields: Any
) -> JobReport:
    server, request = listed.server, gpu_request(listed.server, config)
    state = schemas.spawner_state(server.state)
    namespace, pod, batch_job = (schemas.text_value(state, key) for key in ("namespace", "pod_name", "job_id"))
    pod = namespace and pod and f"{namespace}/{pod}"
    groups = listed.groups and sorted(listed.groups)
    details = {"Groups": ", ".join(groups or ())}
    if not server.stopped:
        details |= {"Pod": pod, "Batch job": batch_job}
    if ref.unseen:
        details["Times"] = "It was over before gpudeck saw it, and the hub keeps only when it ended."
    return JobReport(
        native_id=listed.id,
        attempt=f"{submitted_at.isoformat() if submitted_at else ''} {request}".strip(),
        kind=JobKind.SERVER,
        name=server.display_name or listed.name or "default server",
        owner=listed.user,
        project=groups[0] if groups and len(groups) == 1 else "",
        partition=request.profile,
        gpus=request.gpus,
        gpu_model=request.model,
        submitted_at=submitted_at,
        last_activity=server.last_activity,
        url=_server_url(listed, config),
        # Without admin:server_state the pod is matched by its annotations, which do not name the hub. Another hub may
        # have a server of the same name, so that is the last resort.
        runs_as=(pod or batch_job or f"jupyterhub:{listed.user}/{listed.name}",),
        aliases=_aliases(listed.user, state),
        details={label: text for label, text in details.items() if text},
        ref=msgspec.to_builtins(replace(ref, groups=groups, options=str(request))),
        **fields,
    )


def _aliases(user: str, state: msgspec.Raw) -> tuple[str, ...]:
    """Of the process, systemd service or Docker container that the server is."""
    pid, unit, docker_id = (schemas.text_value(state, key) for key in ("pid", "unit_name", "object_id"))
    groups = [unit.removesuffix(".service"), *CONTAINER_ID.findall(docker_id)]  # Swarm's shorter ids are in no cgroup
    return (*([process_alias(pid, user)] if pid else []), *(cgroup_alias(name) for name in groups if name))


def _server_url(listed: UserServer, config: Mapping[str, Any]) -> str:
    path, public = listed.server.url, config["public_url"]
    try:
        return (not public and listed.server.full_url) or (urljoin(public or config["url"], path) if path else "")
    except ValueError:
        return ""


# The hub knows nothing of GPUs, so they are read from a server's options as the settings say


@dataclass(frozen=True)
class GpuRequest:
    profile: str
    gpus: int | None
    model: str

    def __str__(self) -> str:
        gpus = "" if self.gpus is None else f"{self.gpus} GPU{'' if self.gpus == 1 else 's'}"
        return ", ".join(filter(None, [self.profile and f"profile {self.profile}", gpus]))


@lru_cache(maxsize=32)
def parse_profiles(text: str) -> dict[str, tuple[int, str]]:
    table: dict[str, tuple[int, str]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(rf"([^=]*[^=\s])\s*=\s*{_GPU_COUNT}(?:\s*:\s*([^=]+))?", entry)
        if not match:
            raise ValueError(f"{entry[:60]!r} is not PROFILE=GPUS or PROFILE=GPUS:MODEL. Example: {PROFILES_EXAMPLE}")
        if match[1] in table:
            raise ValueError(f"The profile {match[1][:60]!r} is given twice.")
        table[match[1]] = int(match[2]), match[3] or ""
    return table


def gpu_request(server: schemas.Server, config: Mapping[str, Any]) -> GpuRequest:
    profile = schemas.text_value(server.user_options, config["profile_option"])
    gpus, model = parse_profiles(config["profiles"] or "").get(profile, (None, ""))
    if asked := schemas.text_value(server.user_options, config["gpu_option"]):
        count = re.fullmatch(_GPU_COUNT, asked)
        gpus = int(count[1]) if count else None
    return GpuRequest(clean(profile, 100), gpus, model if gpus else "")
