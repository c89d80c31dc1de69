"""The contract between the engines and a provider kind: `Adapter`, and what it declares, is given and plans."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, Literal

import msgspec

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.identity import ClusterIdentity, normal_url
from fleet.providers.reports import (
    ENDED_STATES,
    Incident,
    JobReport,
    LogTail,
    NodeReport,
    Panel,
    QuotaReport,
    Report,
    ReservationReport,
)
from fleet.providers.reports import Finding as Finding  # plug-ins written for 0.1.0 import it from here
from fleet.providers.settings import HISTORY_SETTING, Setting, jwt_expiry
from fleet.providers.submission import SubmissionRules
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.downloads import Downloads
from fleet.providers.utils.text import exact_minutes

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"

COMMON_SETTINGS = (
    Setting(
        "site",
        "text",
        "Site",
        "Providers that describe the same machines share a site. Default: the provider's name.",
        pattern=r".{1,64}",
        example="campus (64 characters at most)",
    ),
    Setting("interval", "integer", "Poll interval", "Seconds between polls.", minimum=1, maximum=86_400),
    Setting(
        "max_extension_minutes",
        "integer",
        "Extension allowance",
        "Minutes that researchers may add to one job, in total. 0 leaves extending to operators.",
        default=240,
        maximum=525_600,
    ),
    Setting(
        "same_usernames",
        "flag",
        "Same user names",
        "People own the jobs that carry their gpudeck user name, with no need to link them.",
        default=False,
    ),
    Setting(
        "leads_may_read_logs",
        "flag",
        "Leads may read logs",
        "Let a project's leads read its jobs' logs, with any secrets in them, as owners and operators can.",
        default=False,
    ),
    Setting(
        "racks",
        "racks",
        "Racks",
        "For the map of nodes. One rack a line: its name, a colon and its nodes.",
        example="A1: gpu[01-04]",
    ),
    Setting("read_only", "flag", "Read only", "Show its jobs and nodes, and never act on them.", default=False),
    Setting("paused", "flag", "Paused", "Neither poll nor act for now.", default=False),
    Setting("ca_file", "path", "Certificate authority file", server_only=True),
    Setting("ca_certificate", "pem", "Certificate authority", "PEM text, if the server's certificate needs it."),
)

# For the kinds whose actions can cost money.
SPENDING_SETTING = Setting(
    "researchers_may_spend",
    "flag",
    "Researchers may spend",
    "Let owners start, extend and rerun their jobs although that costs money. Otherwise only operators can.",
    default=False,
)


@dataclass(frozen=True)
class FeedSpec:
    """One thing that is polled. `Adapter.fetch` gets its name."""

    name: str
    every: int = 1  # in multiples of the provider's interval
    essential: bool = True  # while it is stale, so is the provider
    optional: bool = False  # a 403 or 404 means that this installation does not offer it
    seconds: int | None = None  # a fixed interval, whatever the provider's
    follows: str = ""  # it is polled right after that feed, and reuses what that left in `Adapter.downloads`
    longest: int = 0  # seconds up to which a poll's time limit may grow, for a list that can be very long


# Polled only while a job is starting. An adapter that declares it answers with `utils.progress.read_progress`.
PROGRESS_FEED = FeedSpec("progress", essential=False, seconds=2)


@dataclass(frozen=True)
class Support:
    """What a kind offers where the installation and the token allow it. The docs' table is made from this."""

    shows: tuple[str, ...]  # of: jobs, servers, start progress, logs, nodes, metrics, quotas, projects, cost, training
    verified: str  # against what it was checked
    verbs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Param:
    """A value that an action asks for. For `typed`, the person must type `expected`."""

    name: str
    type: Literal["integer", "flag", "choice", "typed"]
    label: str
    help: str = ""
    initial: int | bool | str | None = None
    required: bool = True
    minimum: int = 0
    maximum: int = 2**63 - 1
    choices: tuple[tuple[str, str], ...] = ()  # value and words
    expected: str = ""


class Ability(msgspec.Struct, frozen=True):
    """Whether an action is possible now, and what to ask before it."""

    blocked: str = ""  # why it is not possible now; a `Message` where admins need to know more
    consequence: str = ""  # what the confirmation must say
    label: str = ""  # the platform's own word for the verb, as in Cordon
    spends: bool = False  # it costs money; the consequence gives the rate where that is known
    params: tuple[Param, ...] = ()


@dataclass(frozen=True)
class Ceiling:
    """A limit on how far a job can be extended."""

    minutes: int  # the longest total run time
    source: str  # whose limit it is, as in "partition gpu"
    why: str = ""  # a sentence without its full stop, where it is not a plain limit
    anonymous: "Ceiling | None" = None  # for private viewers, where `source` or `why` can name other people

    @property
    def statement(self) -> str:
        return self.why or f"The limit of {self.source} is {exact_minutes(self.minutes)} in all"

    def refusal(self, current: int) -> str:
        room = f"at most {exact_minutes(self.minutes - current)}" if self.minutes > current else "nothing"
        return f"{self.statement}, so {room} can be added."


def anonymize_ceilings(ceilings: Iterable[Ceiling], *, private: bool) -> list[Ceiling]:
    return [ceiling.anonymous if private and ceiling.anonymous else ceiling for ceiling in ceilings]


def passed_ceilings(ceilings: Sequence[Ceiling], total: int) -> list[Ceiling]:
    """The ceilings that a run time of `total` minutes would pass, the lowest first."""
    return sorted((ceiling for ceiling in ceilings if total > ceiling.minutes), key=lambda ceiling: ceiling.minutes)


def ceiling_refusal(passed: Sequence[Ceiling], current: int) -> str:
    """The message names every ceiling, because one override passes them all."""
    others = ", ".join(ceiling.source for ceiling in passed[1:])
    return passed[0].refusal(current) + (f" This would also pass the limit set by {others}." if others else "")


@dataclass(frozen=True)
class Order:
    """The action that a person or a policy asked for."""

    verb: str
    params: Mapping[str, Any]
    reason: str
    privileged: bool  # asked for by an operator
    key: str = ""  # a UUID of this action, for a platform's idempotency key
    previous: Mapping[str, Any] = field(default_factory=dict)  # `expect` of the target's last action of another verb
    private: bool = False  # the target's owner reads the outcome, and may not learn of other people


@dataclass(frozen=True)
class Plan:
    """An action that is ready to go. `send` is called at most once, and returns the provider's answer."""

    send: Callable[[], str]
    expect: dict[str, Any] = field(default_factory=dict)  # what to look for afterwards; `send` may add to it


@dataclass(frozen=True)
class Evidence:
    """What a fresh read shows of an action: its effect (True), that it cannot come (False), or not yet (None)."""

    done: bool | None
    message: str = ""
    jobs: Sequence[JobReport] = ()
    nodes: Sequence[NodeReport] = ()
    quotas: Sequence[QuotaReport] = ()
    then: Plan | None = None  # the next call of an action in steps. Its `expect` is stored before it is sent
    reservations: Sequence[ReservationReport] | None = None  # all that the provider has, if they were read
    # Of a `Batch`, by native id: whether it was rerun, and the words, for each job that `done` does not speak for.
    settled: Mapping[str, tuple[bool, str]] = field(default_factory=dict)
    undo: Plan | None = None  # of a `Batch`: removes what is half made, if it has become too late for `then`


@dataclass(frozen=True)
class Batch:
    """The next call in rerunning many jobs. Jobs that it neither takes nor refuses are offered again afterwards."""

    jobs: Sequence[JobReport] = ()  # those that `plan` runs again
    plan: Plan | None = None
    refused: Mapping[str, str] = field(default_factory=dict)  # why not, by native id


NO_LONGER_LISTED = "The provider no longer lists the job."
RUN_SINCE = "The job has been restarted, requeued or replaced since you looked."


def is_same_ended_run(seen: JobReport, now: JobReport) -> bool:
    return now.attempt == seen.attempt and now.state in ENDED_STATES


class ChangeDetector:
    """Lets a long listing skip the records that have not changed since they were stored. This base skips none."""

    def __init__(self) -> None:
        self.unchanged: set[str] = set()  # for `JobListing.unchanged`

    def report(self, native_id: str, read: Callable[..., JobReport], *record: object) -> JobReport | None:
        """`read(*record)`, or None if that report is stored. `read` may use nothing else, not even the time."""
        return read(*record)


class StoredJobs:
    """The provider's jobs as last stored, so that an adapter need not ask twice. This base holds none.

    A stored report has only the ids, state, times and `ref`. Use it to look things up, and do not report it again.
    """

    def jobs(self, native_ids: Collection[str]) -> dict[str, JobReport]:
        """The newest job under each id."""
        return {}

    def live_jobs(self) -> list[JobReport]:
        return []

    def starting_jobs(self) -> list[JobReport]:
        """The jobs whose start the progress feed follows, newest first."""
        return []

    def change_detector(self) -> ChangeDetector:
        """A detector for one listing. Ask for it after the provider has begun to answer."""
        return ChangeDetector()


class Adapter(ABC):
    """One provider kind. Creating one is cheap and makes no call: pages do it to ask for abilities."""

    kind: ClassVar[str]
    title: ClassVar[str]
    settings: ClassVar[tuple[Setting, ...]]
    feeds: ClassVar[tuple[FeedSpec, ...]]
    support: ClassVar[Support] = Support((), "not stated")
    default_interval: ClassVar[int] = 15
    server_only: ClassVar[bool] = False  # it always runs commands, so it cannot be added from the web
    fronts_jobs: ClassVar[bool] = False  # its reports name other providers' jobs in `runs_as`

    def __init__(self, config: Mapping[str, Any], facts: dict[str, Any], deadline: Deadline) -> None:
        self.config = config
        self.facts = facts  # JSON that the adapter stores, kept from one successful poll to the next
        self.deadline = deadline
        self.stored_jobs = StoredJobs()
        self.downloads = Downloads()

    @classmethod
    def all_settings(cls) -> tuple[Setting, ...]:
        return cls.settings + COMMON_SETTINGS

    @classmethod
    def with_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {**{setting.name: setting.default for setting in cls.all_settings()}, **values}

    @classmethod
    def feeds_for(cls, values: Mapping[str, Any]) -> tuple[FeedSpec, ...]:
        """Those of `feeds` that a provider with these settings has. Secrets are not among the values."""
        return cls.feeds

    @classmethod
    def detect(cls) -> tuple[str, dict[str, Any]] | None:
        """A name and settings, if this machine is itself such a provider. Asked at the first start."""
        return None

    @classmethod
    def settings_problems(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """Faults in the combination of settings, by setting name."""
        return {}

    @abstractmethod
    def test_connection(self) -> list[Finding]: ...

    @abstractmethod
    def fetch(self, feed: str) -> Report: ...

    def identity(self) -> ClusterIdentity:
        """Which cluster or account this is, from the settings and the facts. It makes no call.

        By default two providers are the same only if they have an address, and all their own settings are equal.
        """
        own = [item for item in self.settings if item not in (HISTORY_SETTING, SPENDING_SETTING)]
        values = {item.name: self.config.get(item.name) for item in own}
        urls = {item.name: normal_url(url) for item in own if item.type == "url" and (url := values[item.name])}
        return ClusterIdentity.of([values | urls] if urls else [])

    def learn_identity(self) -> None:  # noqa: B027
        """Reads the facts that `identity` uses, before a provider is saved. Polls must keep them up themselves."""

    def describe(self) -> str:
        """What is known of the other end, such as its version."""
        return ""

    def token_expiry(self) -> datetime | None:
        return jwt_expiry(source) if (source := self.config.get("token")) else None

    def token_owner(self) -> str | None:
        """Whose servers `start_server` starts."""
        return None

    def accounts(self) -> dict[str, list[list[str]]]:
        """By user name, each of their accounts followed by those above it. Reservations name them."""
        return {}

    def submission_rules(self, quotas: Sequence[QuotaReport]) -> SubmissionRules:
        """For the finder: who may ask for what, and how to ask. `quotas` are the stored ones."""
        return SubmissionRules()

    def incidents(self) -> list[Incident]:
        return []

    def panels(self) -> list[Panel]:
        """Facts about the platform as a whole."""
        return []

    def outcome(self, job: JobReport) -> list[JobReport]:
        """The ended attempts on record for a job that a listing lacks, and its live one if it has not ended.

        That one has `listed=False` if only a history says so, which may lag.
        """
        raise ProviderError(Cause.NOT_OFFERED, "This provider keeps no history.")

    def job_abilities(self, job: JobReport) -> dict[str, Ability]:
        """By verb. A verb that is left out has no meaning for this job."""
        return {}

    def node_abilities(self, node: NodeReport) -> dict[str, Ability]:
        return {}

    def quota_abilities(self, quota: QuotaReport) -> dict[str, Ability]:
        return {}

    def quota_covers(self, quota: QuotaReport, job: JobReport) -> bool:
        """Whether a job with this owner, project, partition, QOS and GPU model counts against the quota."""
        return quota.project in ("", job.project) and (not quota.members or job.owner in quota.members)

    def provider_abilities(self) -> dict[str, Ability]:
        return {}

    def reservation_abilities(self) -> dict[str, Ability]:
        """For `reserve`, `move_reservation` and `cancel_reservation`. Empty if the kind has no reservations."""
        return {}

    def reservation_command(self, verb: str, reservation: ReservationReport) -> str:
        """What an operator can type on the cluster instead, where the ability is blocked."""
        return ""

    def why_no_log(self, job: JobReport) -> str:
        """Empty if `read_log` is worth a try. It may be a `Message`."""
        return f"{self.title} offers no logs."

    def log_locations(self, job: JobReport) -> list[str]:
        """Where its owner finds its output without gpudeck: paths on the cluster, or commands."""
        return []

    def time_ceiling(self, job: JobReport) -> Ceiling | None:
        return None

    def reservation_ceilings(self, job: JobReport, reservations: Sequence[ReservationReport]) -> list[Ceiling]:
        """How far the provider's stored reservations let the job be extended."""
        return []

    def limit_after_rerun(self, job: JobReport) -> Ceiling | None:
        """What a rerun puts in place of a time limit that was extended. None if it keeps that."""
        return None

    # Rerunning many ended jobs as one action. By default each takes the calls of a single rerun.

    def batch_rerun_ability(self, job: JobReport) -> Ability:
        """Jobs with the same consequence are shown together."""
        return self.job_abilities(job).get("rerun", Ability(f"{self.title} cannot rerun a job."))

    def why_no_exclusion(self) -> str:
        """Empty if `plan_reruns` keeps the new runs off the nodes in `order.params["exclude_nodes"]`."""
        return f"{self.title} cannot keep a rerun off a node."

    def plan_reruns(self, order: Order, jobs: Sequence[JobReport]) -> Batch:
        """Reads jobs again, and takes or refuses at least one. An error that it raises ends the whole action."""
        return self.batch_of_one(order, jobs[0], self.plan_job)

    def check_reruns(self, order: Order, jobs: Sequence[JobReport], expect: Mapping[str, Any]) -> Evidence:
        """`jobs` are those of the batch that are not settled yet."""
        return self.check_job(order, jobs[0], expect)

    def batch_of_one(self, order: Order, job: JobReport, plan: Callable[[Order, JobReport], Plan]) -> Batch:
        try:
            now = self.read_job(job)
            if now is None and job.listed:
                why = NO_LONGER_LISTED
            elif not is_same_ended_run(job, now or job):
                why = RUN_SINCE
            elif not (why := self.batch_rerun_ability(now or job).blocked):
                return Batch([job], plan(order, now or job))
        except ProviderError as error:
            if not error.is_about_target:
                raise
            why = error.explanation
        return Batch(refused={job.native_id: why})

    # An adapter that declares abilities implements the rest.

    def read_job(self, job: JobReport) -> JobReport | None:
        raise NotImplementedError

    def plan_job(self, order: Order, job: JobReport) -> Plan:
        raise NotImplementedError

    def check_job(self, order: Order, job: JobReport, expect: Mapping[str, Any]) -> Evidence:
        raise NotImplementedError

    def read_node(self, name: str) -> NodeReport | None:
        raise NotImplementedError

    def plan_node(self, order: Order, node: NodeReport) -> Plan:
        raise NotImplementedError

    def check_node(self, order: Order, name: str) -> Evidence:
        raise NotImplementedError

    def plan_quota(self, order: Order, quota: QuotaReport) -> Plan:
        raise NotImplementedError

    def check_quota(self, order: Order, quota: QuotaReport, expect: Mapping[str, Any]) -> Evidence:
        raise NotImplementedError

    def plan_provider(self, order: Order) -> Plan:
        raise NotImplementedError

    def check_provider(self, order: Order, expect: Mapping[str, Any]) -> Evidence:
        raise NotImplementedError

    def plan_reservation(self, order: Order, wanted: ReservationReport) -> Plan:
        """Reads the reservations again, and raises a ProviderError if `wanted` cannot be had. Its name is its id."""
        raise NotImplementedError

    def check_reservation(self, order: Order, wanted: ReservationReport, expect: Mapping[str, Any]) -> Evidence:
        raise NotImplementedError

    def read_log(self, job: JobReport, part: str, max_bytes: int) -> LogTail:
        """The end of the log as it was written. `part` is untrusted: one of the last reply's `parts`, or empty."""
        raise NotImplementedError

    def failure_logs(self, job: JobReport, max_bytes: int) -> Iterator[LogTail]:
        """The ends of the logs in which its failure can show, the likeliest first. Only the first few are asked for."""
        yield (first := self.read_log(job, "", max_bytes))
        yield from (self.read_log(job, part, max_bytes) for part in first.parts if part != first.part)
