from datetime import UTC, datetime, timedelta
from functools import cached_property

import msgspec
from django.db import models
from django.db.models.functions import Coalesce
from django.utils import timezone
from msgspec import Struct

from fleet.db import JSONTextField, SecondsBetween
from fleet.models import Provider
from fleet.providers.reports import ENDED_STATES, LIVE_STATES, Event, JobKind, JobReport, JobState, Waiting
from fleet.sorting import alphabetical
from jobs.indexes import WordIndex

IDLE_BELOW = 1.0  # percent
IDLE_AFTER = 600  # seconds, for a GPU that has been at work: training pauses to load data and save
IDLE_AFTER_START = 300  # for one that has not: a job that has only just started is still loading its data
START_SLACK = timedelta(minutes=10)  # between a job's start and its first reading
MAX_GAPS = 20  # past that the oldest two are joined, which hides readings and shows no one else's

LIVE = models.Q(state__in=sorted(LIVE_STATES))  # sorted, since SQLite matches a partial index by its wording
# Of attempts. PostgreSQL would put an undated one last, where it would pass for the latest for ever.
OLDEST_FIRST = (models.F("queued_at").asc(nulls_first=True), "pk")
RUN_ID = Coalesce("counted_as", "pk", output_field=models.BigIntegerField())  # of an attempt, in the ledger
TITLE_ORDER, OWNER_ORDER = alphabetical("name", "label"), alphabetical("owner")
RUN_SECONDS = SecondsBetween("started_at", "ended_at")
_SORTED_AS = {"title": TITLE_ORDER, "any_case_owner": OWNER_ORDER, "run_time": RUN_SECONDS}
_SORTED_BY = ("owner", "state", "gpus", "started_at", "ended_at", "deadline")
_LISTED = ("id", "front", "sweep")
MAY_JOIN_BURST = models.Q(likeness__isnull=False, sweep__isnull=True)
read_waiting = msgspec.json.Decoder(Waiting).decode
STARTING = models.Q(state=JobState.STARTING) | models.Q(state=JobState.QUEUED, kind=JobKind.SERVER)


class GpuSummary(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One attempt's use of one GPU or MIG slice so far. Stored as JSON, so new fields need defaults."""

    node: str
    index: int
    part: int | None = None
    machine: int
    link: str = ""
    shared: bool = False  # with another job, so these are the figures of both
    samples: int = 0
    seconds: float = 0  # for which its use was measured
    util_seconds: float = 0
    idle_seconds: float = 0
    throttled_seconds: float = 0
    energy_wh: float | None = None
    peak_mem_mib: float | None = None
    mem_total_mib: float | None = None
    was_busy: bool = False
    joined_at: float | None = None  # epoch of the first reading, if the attempt had other GPUs of the node before
    unlinked: bool = False  # the last reading of its machine did not show it as the attempt's
    gaps: tuple[tuple[float, float], ...] = ()  # from the last reading before such a time to the first after it
    at: float = 0  # epoch of the last reading
    until: float = 0  # when that goes stale
    util: float | None = None
    idle_since: float | None = None

    def come_back(self, at: float) -> None:
        gaps = (*self.gaps, (self.at, at))
        self.gaps = gaps if len(gaps) <= MAX_GAPS else ((gaps[0][0], gaps[1][1]), *gaps[2:])
        self.unlinked = False

    @property
    def name(self) -> str:
        return f"GPU {self.index}{'' if self.part is None else f' slice {self.part}'} of {self.node}"

    @property
    def mean_util(self) -> float | None:
        return self.util_seconds / self.seconds if self.seconds else None

    @property
    def idle_for(self) -> float:
        return self.at - self.idle_since if self.idle_since else 0

    @property
    def is_quiet(self) -> bool:
        """Whether its time counts towards the spans that admins set for alerts and reclaim."""
        return self.idle_since is not None and (not self.was_busy or self.idle_for >= IDLE_AFTER)

    @property
    def is_warming_up(self) -> bool:
        return not self.was_busy and self.idle_seconds < IDLE_AFTER_START

    @property
    def is_idle(self) -> bool:
        """The one rule for calling a GPU idle."""
        return self.is_quiet and not self.is_warming_up

    @property
    def idle_from(self) -> datetime | None:
        return datetime.fromtimestamp(self.idle_since, UTC) if self.idle_since else None


def seconds_between(start: datetime | None, end: datetime | None) -> float | None:
    """Up to now if there is no end. Never negative, although a provider's clock can run ahead of ours."""
    return None if start is None else max(0.0, ((end or timezone.now()) - start).total_seconds())


class Job(models.Model):
    """A job as of its latest attempt. Providers reuse ids, so `native_id` alone does not identify one."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="jobs", db_index=False)
    native_id = models.CharField(max_length=255)
    label = models.CharField(max_length=255)
    attempt = models.CharField(max_length=255, blank=True)
    group = models.CharField(max_length=255, blank=True)
    kind = models.CharField(max_length=16)
    name = models.CharField(max_length=255, blank=True)
    owner = models.CharField(max_length=255, blank=True)
    project = models.CharField(max_length=255, blank=True)
    partition = models.CharField(max_length=255, blank=True)
    qos = models.CharField(max_length=255, blank=True, default="")
    state = models.CharField(max_length=16)
    native_state = models.CharField(max_length=255, blank=True)
    reason = models.TextField(blank=True)
    native_reason = models.CharField(max_length=255, blank=True)
    gpus = models.IntegerField(null=True)
    gpu_model = models.CharField(max_length=255, blank=True)
    tasks = models.IntegerField(null=True)
    nodes = models.JSONField(default=list)
    submitted_at = models.DateTimeField(null=True)  # of the first attempt
    queued_at = models.DateTimeField(null=True)  # of the latest
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    deadline = models.DateTimeField(null=True)
    estimated_start = models.DateTimeField(null=True)
    time_limit = models.IntegerField(null=True)  # minutes
    exit_code = models.IntegerField(null=True)
    restarts = models.IntegerField(null=True)
    progress = models.FloatField(null=True)
    messages = models.JSONField(default=list)  # the provider's own events
    url = models.TextField(blank=True)
    last_activity = models.DateTimeField(null=True)
    parent = models.CharField(max_length=255, blank=True)
    waits_on = models.CharField(max_length=255, blank=True)
    waiting = models.TextField(blank=True, default="")  # a `Waiting` as JSON, which msgspec reads straight from text
    aliases = models.JSONField(default=list)
    runs_as = models.JSONField(default=list)
    # Another provider's job that is the same workload, and that lists show instead: a pod's hub server.
    # The API calls it `front_id`. From that server, this job is one of its `backing` jobs.
    front = models.ForeignKey("self", models.SET_NULL, null=True, related_name="backing", db_index=False)
    sweep = models.ForeignKey("Sweep", models.SET_NULL, null=True, related_name="jobs", db_index=False)
    likeness = models.BigIntegerField(null=True)  # equal among the jobs of one minute that can be one burst
    panels = models.JSONField(default=list)
    details = models.JSONField(default=dict)
    ref = models.JSONField(default=dict)

    listed = models.BooleanField(default=False)  # in the provider's live listing, or missing from it and unsettled
    missing_since = models.DateTimeField(null=True)
    last_seen_at = models.DateTimeField(null=True)  # set while listings do not show it
    recorded_outcome = models.JSONField(null=True)  # what history says, held back until the listing agrees
    fingerprint = models.BigIntegerField(default=0)
    observed_at = models.DateTimeField()

    class Meta:
        indexes = [
            models.Index(fields=["native_id", "provider"]),
            models.Index(fields=["provider"], condition=models.Q(listed=True), name="listed_jobs"),
            models.Index(fields=["front"], condition=models.Q(front__isnull=False), name="backing_jobs"),
            models.Index(fields=["submitted_at", "id", "sweep"], condition=LIVE, name="live_jobs"),
            models.Index(fields=["state"], condition=models.Q(kind="server"), name="servers"),
            models.Index(fields=["ended_at"], condition=models.Q(kind="server"), name="servers_by_end"),
            # Filters. The conditions keep SQLite from the first two, which it would prefer to far better ones.
            models.Index(fields=["provider", "id"], condition=models.Q(provider__gt=0), name="jobs_by_provider"),
            models.Index(fields=["kind", "id"], condition=~models.Q(kind="batch"), name="jobs_by_kind"),
            models.Index(fields=["owner", "ended_at"]),
            models.Index(fields=["project"]),
            models.Index(fields=["partition"]),
            models.Index(fields=["label"], opclasses=["varchar_pattern_ops"], name="job_labels"),
            WordIndex(
                fields=["name", "owner", "project", "gpu_model", "label", "native_id", "nodes"], name="job_words"
            ),
            # With what every list tests, rows are counted and passed over in the index alone.
            *(models.Index(fields=[column, *_LISTED], name=f"jobs_by_{column}") for column in _SORTED_BY),
            *(models.Index(value, *_LISTED, name=f"jobs_by_{name}") for name, value in _SORTED_AS.items()),
            models.Index(fields=["submitted_at", *_LISTED, "ended_at"], name="jobs_by_submitted_at"),
            models.Index(fields=["sweep", "state"], condition=models.Q(sweep__isnull=False), name="tasks_of_sweeps"),
            models.Index(fields=["likeness"], condition=MAY_JOIN_BURST, name="jobs_by_likeness"),
        ]

    def __str__(self) -> str:
        return (
            self.label
            if self.name in ("", self.label) or self.label.endswith(f"/{self.name}")
            else f"{self.label} {self.name}"
        )

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def is_starting(self) -> bool:
        return self.state == JobState.STARTING or (self.state == JobState.QUEUED and self.kind == JobKind.SERVER)

    @property
    def provider_events(self) -> list[Event]:
        return msgspec.convert(self.messages, list[Event])

    @property
    def wait(self) -> Waiting | None:
        return read_waiting(self.waiting) if self.waiting else None

    @property
    def run_seconds(self) -> float | None:
        if self.ended and self.ended_at is None:
            return None
        return seconds_between(self.started_at, self.ended_at or self.last_seen_at)

    @property
    def gpu_hours(self) -> float | None:
        """Of the latest attempt, at its last size. The ledger knows better, where it has the run."""
        return None if self.gpus is None or self.run_seconds is None else self.gpus * self.run_seconds / 3600

    def as_report(self) -> JobReport:
        """What an adapter needs to answer questions about it."""
        return JobReport(
            native_id=self.native_id,
            attempt=self.attempt,
            group=self.group,
            kind=JobKind(self.kind),
            name=self.name,
            owner=self.owner,
            project=self.project,
            partition=self.partition,
            qos=self.qos,
            state=JobState(self.state),
            native_state=self.native_state,
            gpus=self.gpus,
            tasks=self.tasks,
            label=self.label,
            reason=self.reason,
            gpu_model=self.gpu_model,
            parent=self.parent,
            submitted_at=self.queued_at,
            started_at=self.started_at,
            ended_at=self.ended_at,
            deadline=self.deadline,
            time_limit=self.time_limit,
            waiting=self.wait,
            listed=self.listed,
            ref=self.ref,
        )


class SweepKind(models.TextChoices):
    ARRAY = "array", "Array"
    INDEXED = "indexed", "Indexed Job"
    BURST = "burst", "Like-named jobs"


class Sweep(models.Model):
    """Tasks of one person in one project, as one. `jobs.sync.sweeps` says who belongs, and keeps the figures."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    kind = models.CharField(max_length=16, choices=SweepKind)
    key = models.CharField(max_length=255)  # an array's or indexed job's native id, or a burst's likeness
    owner = models.CharField(max_length=255, blank=True)
    project = models.CharField(max_length=255, blank=True)
    submitted_at = models.DateTimeField()
    last_submitted_at = models.DateTimeField()
    only_requeued = models.BooleanField(default=False)  # an array that may be older than `submitted_at`

    # From its tasks. A column that a job has too is sorted in the same way.
    name = models.CharField(max_length=255, blank=True)
    label = models.CharField(max_length=255, blank=True)  # empty for a burst
    state = models.CharField(max_length=16, default=JobState.QUEUED)
    counts = models.JSONField(default=dict)  # tasks by state, without the states that have none
    uncounted = models.BooleanField(default=False)  # a row of an unknown number of tasks counts as one
    varied = models.BooleanField(default=False)  # a task's name or label can have words that its own lack
    job_count = models.IntegerField(default=0)
    first_job = models.BigIntegerField(
        default=0
    )  # the lowest id. In a list of jobs, it is the sweep's place among equals
    last_job = models.BigIntegerField(default=0)
    waiting_job = models.BigIntegerField(null=True)  # the first of those that wait
    gpus = models.IntegerField(null=True)  # all that it holds while it runs, and otherwise those of its largest task
    gpu_model = models.CharField(max_length=255, blank=True)  # empty if its tasks have several
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)  # None while a task is live, so a rerun can take it back
    deadline = models.DateTimeField(null=True)  # the last, if every live task has one
    changed_at = models.DateTimeField(default=timezone.now)  # when one of its jobs was last written
    outdated = models.BooleanField(default=False)  # a large one is counted once, at the end of a poll

    class Meta:
        indexes = [
            models.Index(fields=["key", "provider"], name="sweeps_by_key"),
            models.Index(fields=["first_job"], name="sweeps_by_first_job"),
            models.Index(fields=["owner", "ended_at"], name="sweeps_of_owners"),
            models.Index(fields=["provider"], condition=models.Q(outdated=True), name="outdated_sweeps"),
            *(
                models.Index(fields=[column, "first_job"], name=f"sweeps_by_{column}")
                for column in ("state", "gpus", "submitted_at", "started_at", "ended_at")
            ),
            *(models.Index(value, "first_job", name=f"sweeps_by_{name}") for name, value in _SORTED_AS.items()),
        ]

    def __str__(self) -> str:
        return self.name or self.label

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def failed(self) -> int:
        return int(self.counts.get(JobState.FAILED, 0))

    @property
    def run_seconds(self) -> float | None:
        """From its first start to its last end."""
        return None if self.ended and self.ended_at is None else seconds_between(self.started_at, self.ended_at)


class SweepIndexes(models.Model):
    """The tasks of an indexed job, which have no rows of their own."""

    sweep = models.OneToOneField(Sweep, models.CASCADE, related_name="+")
    text = models.TextField()  # an `Indexed` as JSON, with the runs of all reports so far


class SweepBacklog(models.Model):
    """A provider's jobs from before there were sweeps. The worker places them, the newest first."""

    provider = models.OneToOneField(Provider, models.CASCADE, related_name="+")
    last_job = models.BigIntegerField()  # the highest id that is still to do


class Attempt(models.Model):
    """One pass through the queue, and the run that followed it if one did."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="attempts")
    queued_at = models.DateTimeField(null=True)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    outcome = models.CharField(max_length=16, blank=True)  # an ended state, or empty while it lasts
    reason = models.TextField(blank=True)
    gpus = models.IntegerField(null=True)
    restarts = models.IntegerField(null=True)
    ready_at = models.DateTimeField(null=True)  # the end of its start, if the provider or we saw it
    cost = models.FloatField(null=True)  # the provider's own figure
    currency = models.CharField(max_length=16, blank=True)
    covered = models.BooleanField(default=False)  # another provider's job accounts for its GPUs
    eligible_at = models.DateTimeField(null=True)  # since when only the queue kept it from starting
    resized_at = models.DateTimeField(null=True)  # the last time, by its provider's history
    gone_by = models.DateTimeField(null=True)  # when it was found ended, if its provider dated that in the future
    counted_as = models.BigIntegerField(null=True)  # its run in the ledger, if that was another attempt's first
    runs_as = models.JSONField(default=list)  # every name that it has had: a hub forgets them as a server stops

    class Meta:
        indexes = [models.Index(fields=["job"], condition=models.Q(ended_at=None), name="open_attempts")]

    @property
    def run_id(self) -> int:
        return self.counted_as or self.id


class Allocation(models.Model):
    """An attempt's hold on one GPU, or on a node where the slots are not known."""

    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="allocations")
    node = models.CharField(max_length=255)  # by name: a job can be seen before its node, and outlive it
    gpu_index = models.IntegerField(null=True)
    gpu_model = models.CharField(max_length=255, blank=True)
    gpus = models.IntegerField(null=True)
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["node", "ended_at"])]


class GpuUseManager(models.Manager["GpuUse"]):
    def current(self) -> "models.QuerySet[GpuUse]":
        return self.filter(lapsed=False, read_until__gt=timezone.now())


class GpuUse(models.Model):
    """An attempt's running summary of its GPU readings, which outlives them."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, related_name="gpu_use")
    gpus = JSONTextField(default=list)  # a GpuSummary for each
    read_until = models.DateTimeField(null=True)  # when the figures below go stale
    util = models.FloatField(null=True)  # percent: the mean of its GPUs' latest readings
    idle_gpus = models.IntegerField(default=0)
    idle_streak_seconds = models.FloatField(default=0)  # summed over its quiet GPUs
    spark = JSONTextField(default=dict)
    # Set some time after `read_until`. An index on that time itself would be rewritten for every row at every poll.
    lapsed = models.BooleanField(default=False)

    objects = GpuUseManager()

    class Meta:
        indexes = [models.Index(fields=["attempt"], condition=models.Q(lapsed=False), name="recent_uses")]

    @cached_property
    def summaries(self) -> list[GpuSummary]:
        return msgspec.convert(self.gpus, list[GpuSummary])

    @property
    def current(self) -> bool:
        return self.read_until is not None and self.read_until > timezone.now()

    @property
    def util_now(self) -> float | None:
        return self.util if self.current else None


class Training(models.Model):
    """An attempt's training progress, as its provider or the job itself reports it."""

    attempt = models.OneToOneField(Attempt, models.CASCADE, related_name="training")
    step = models.BigIntegerField(null=True)
    total_steps = models.BigIntegerField(null=True)
    curves = models.JSONField(default=dict)  # by figure: [step, value] pairs; the value is null for NaN or infinity
    remaining_seconds = models.FloatField(null=True)  # the trainer's own estimate, as of `moved_at`
    moved_at = models.DateTimeField(null=True)  # when we last saw the step count grow
    longest_pause = models.FloatField(null=True)  # seconds between two such moves
    marks = models.JSONField(default=list)  # [epoch, step] of recent moves, for its pace
    created_at = models.DateTimeField(default=timezone.now)
    counted_minute = models.BigIntegerField(default=0)  # for the rate limit
    counted_reports = models.IntegerField(default=0)


class JobEvent(models.Model):
    """A change that its attempts' own times do not record, dated when we saw it."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    at = models.DateTimeField()
    state = models.CharField(max_length=16, blank=True)
    text = models.CharField(max_length=255, blank=True)


class QueueOrder(models.Model):
    """One row for a whole queue: priorities that grow with time would otherwise rewrite every waiting job."""

    provider = models.OneToOneField(Provider, models.CASCADE, related_name="+")
    text = models.TextField()  # `JobListing.order` as JSON
