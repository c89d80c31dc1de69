"""The ledger's tables. Times are epoch milliseconds and days are ordinals. The rows outlive their jobs."""

from django.db import models

from fleet.models import Provider

BILLED_PROCESS = models.Q(kind="process", outcome__gt="")
# The ended runs that a project's page may list as waste.
WASTEFUL = models.Q(until__isnull=False) & (models.Q(outcome="failed") | models.Q(idle__gte=60_000))


class Attributed(models.Model):
    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    owner = models.CharField(max_length=255, blank=True)
    project = models.CharField(max_length=255, blank=True)
    partition = models.CharField(max_length=255, blank=True)
    qos = models.CharField(max_length=255, blank=True)
    model = models.CharField(max_length=255, blank=True)

    class Meta:
        abstract = True


class Metered(Attributed):
    """In the units of `figures`. A provider gives these for a whole run, and its intervals have their shares."""

    kind = models.CharField(max_length=16)  # of job
    seen = models.BigIntegerField()  # its last sighting that changed anything
    cost = models.BigIntegerField(null=True)  # the provider's own figure
    currency = models.CharField(max_length=16, blank=True)
    measured = models.BigIntegerField()
    used = models.BigIntegerField()
    idle = models.BigIntegerField()
    metered = models.BigIntegerField()
    energy = models.BigIntegerField()

    class Meta:
        abstract = True


class UsageRun(Metered):
    """One attempt of a workload, however many providers of its cluster report it."""

    id = models.BigIntegerField(primary_key=True)  # of the first attempt that was stored for it
    identity = models.BigIntegerField(db_index=True)  # a hash of the native id
    native_id = models.CharField(max_length=255)
    label = models.CharField(max_length=255)
    name = models.CharField(max_length=255, blank=True)
    hub_project = models.CharField(max_length=255, blank=True)  # it replaces the scheduler's
    outcome = models.CharField(
        max_length=16, blank=True
    )  # one of the counts in Figures. Empty if it is no job of its own
    tasks = models.IntegerField()
    queued = models.BigIntegerField(null=True)
    eligible = models.BigIntegerField(null=True)  # None if it has no wait that is known
    started = models.BigIntegerField(null=True)
    until = models.BigIntegerField(null=True)  # None while it is live
    gone_by = models.BigIntegerField(null=True)  # when it was found ended, if the provider dated that in the future
    holding = models.BooleanField()  # at its last sighting
    recorded = models.BooleanField()  # the provider's record reaches to its end
    covered = models.BooleanField()  # a scheduler is the billing source of its GPUs
    untimed = models.BooleanField()
    read_at = models.BigIntegerField()
    zone = models.CharField(max_length=64, db_index=True)  # of its days. Empty until it is added to the totals
    first_day = models.IntegerField()
    last_day = models.IntegerField(db_index=True)
    unchecked = models.BooleanField()  # another provider may have counted it too

    # These may all be null, so that adding them did not rewrite the table.
    asked = models.FloatField(null=True)  # whole cards for one task. If it was never seen waiting, those that it got
    asked_model = models.CharField(max_length=255, null=True)  # empty for any. None if it was never seen waiting
    asked_partition = models.CharField(max_length=255, null=True)  # likewise. Several are joined by commas
    nodes = models.IntegerField(null=True)  # the fewest that it asked for, and then those that it got
    time_limit = models.IntegerField(null=True)  # minutes
    cause = models.CharField(max_length=16, null=True)  # the last of its wait. See `jobs.usage.causes`
    cause_since = models.BigIntegerField(null=True)
    earlier_causes = models.TextField(null=True)  # JSON: pairs of a time and a cause
    peak_mib = models.FloatField(null=True)  # of its fullest GPU
    card_mib = models.FloatField(null=True)  # the memory of that GPU
    peak_shared = models.BooleanField(null=True)  # a GPU of its own was a slice, or another job's too
    tallied = models.BooleanField(null=True)  # None while a run from before these fields is not in `DemandTotal`

    class Meta:
        indexes = [
            models.Index(fields=["provider"], condition=models.Q(until=None), name="live_runs"),
            models.Index(fields=["id"], condition=models.Q(unchecked=True), name="unchecked_runs"),
            models.Index(fields=["until"], condition=BILLED_PROCESS, name="billed_processes"),
            models.Index(fields=["id"], condition=models.Q(tallied=None), name="untallied_runs"),
            models.Index(fields=["project", "last_day"], condition=WASTEFUL, name="wasteful_runs"),
        ]


class UsageInterval(Metered):
    """See `jobs.usage.runs.Interval`."""

    run = models.ForeignKey(UsageRun, models.CASCADE, related_name="+")
    live = models.BooleanField()  # its run is, and so is not in the totals yet
    since = models.BigIntegerField()
    until = models.BigIntegerField(null=True, db_index=True)
    day = models.IntegerField()  # on which it began
    condition = models.CharField(max_length=16)
    source = models.CharField(max_length=16)
    devices = models.BigIntegerField(null=True)
    gpus = models.FloatField(null=True)

    class Meta:
        indexes = [models.Index(fields=["provider"], condition=models.Q(live=True), name="live_intervals")]


class Total(Attributed):
    """The sum of a provider's ended runs for one day or month. `cut` says which names tell rows apart."""

    key = models.BigIntegerField(unique=True)  # a hash of all but the last three
    cut = models.CharField(max_length=8)
    monthly = models.SmallIntegerField()  # 0 or 1: SQLite does not search an index for Django's test of a boolean
    start = models.IntegerField()  # the first day
    keys = models.BinaryField()  # this and the next are packed Figures
    figures = models.BinaryField()
    waits = models.BinaryField()  # packed

    class Meta:
        indexes = [
            models.Index(fields=["cut", "monthly", "start"]),
            models.Index(fields=["owner", "cut", "monthly", "start"]),
            models.Index(fields=["project", "cut", "monthly", "start"]),
        ]


class DemandTotal(models.Model):
    """The sum of a provider's waits and peaks of memory for one day or month. See `jobs.usage.demand`."""

    key = models.BigIntegerField(unique=True)  # a hash of the next five
    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    monthly = models.SmallIntegerField()
    start = models.IntegerField()
    model = models.CharField(max_length=255, blank=True)
    partition = models.CharField(max_length=255, blank=True)
    queued = models.FloatField()  # this and the next two repeat `figures`, so that a chart need not read those
    unsized = models.FloatField()
    undated = models.IntegerField()
    figures = models.TextField()  # JSON
    waits = models.BinaryField()  # packed

    class Meta:
        indexes = [models.Index(fields=["monthly", "start"])]


class SeenName(models.Model):
    """An owner, project, partition, QOS or model in the ledger, as its provider spells it."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    kind = models.CharField(max_length=16)
    name = models.CharField(max_length=255)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["kind", "name", "provider"], name="one_row_per_seen_name")]


class Backlog(models.Model):
    """Work on all the runs of a provider, which takes many transactions. Reports wait until it is done."""

    CHECK, RECOUNT, NAME = "check", "recount", "name"

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    task = models.CharField(max_length=16)
    done_until = models.BigIntegerField(default=0)  # the id of an attempt, for NAME
