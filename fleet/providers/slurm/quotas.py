"""The quotas feed: the GPU limits of associations and QOS, how much of each is used, and the wall-time limits."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import QuotaListing, QuotaReport
from fleet.providers.slurm import access, schemas
from fleet.providers.slurm.associations import fair_share_factors, of_this_cluster, read_associations, read_shares
from fleet.providers.slurm.client import Cluster
from fleet.providers.slurm.jobs.listing import Claims, read_claims
from fleet.providers.slurm.jobs.reasons import MAX_SIGNATURES, gpu_limit_named, request_signature
from fleet.providers.slurm.jobs.reports import has_known_state
from fleet.providers.slurm.schemas import (
    AT_ONCE,
    BOOKED,
    MEASURES,
    MINUTES,
    OF_ASSOCIATIONS,
    Claim,
    Holder,
    Measure,
    gpu_entries,
    gpu_limits,
    number_at,
    words,
)
from fleet.providers.utils.downloads import Downloads

FIRST_WITH_QOS_MINUTES = 42  # API version
MAX_FAIR_SHARES = 20

# Slurm charges a suspended job, and releases a job's GPUs from its limits once it is completing.
_CHARGED = {"RUNNING", "SUSPENDED", "CONFIGURING", "POWER_UP_NODE", "RESIZING", "SIGNALING", "STOPPED"}
_GPU_USE = re.compile(r"gres/gpu(?::([^=,]+))?=\w+\(([0-9]{1,18})\)")
_QOS_PART = re.compile(r"([^\s=({]+)(?:\([0-9]+\))?=\{[^{}]*?MaxTRESP([UA])=([^\s}]*)")

ActiveAssociations = dict[Holder, set[Holder]]  # the associations that have a live GPU job under each holder


class Accounts:
    """The tree of associations, the QOS, and which of them a job counts against."""

    def __init__(
        self, associations: list[schemas.Association], qos: list[schemas.Qos], partitions: list[schemas.Partition]
    ) -> None:
        self.associations = {Holder(item.account, item.user or "", item.partition or ""): item for item in associations}
        self.qos = {item.name: item for item in qos}
        self._partition_qos = {item.name: item.qos_name for item in partitions if item.qos_name}

    def lineage(self, holder: Holder) -> list[Holder]:
        """An association, then the accounts above it."""
        chain: list[Holder] = []
        while holder.account and holder not in chain:
            chain.append(holder)
            record = self.associations.get(holder)
            holder = Holder(holder.account if holder.user else (record and record.parent_account) or "")
        return chain

    def association_of(self, job: Claim) -> Holder:
        specific = (Holder(job.account or "", job.user_name or "", name) for name in _partitions(job))
        return next((it for it in specific if it in self.associations), Holder(job.account or "", job.user_name or ""))

    def qos_of(self, job: Claim) -> list[str]:
        """Its own and its partition's, in the order in which Slurm applies them."""
        own = self.qos.get(job.qos or "")
        names = [self._partition_qos.get(name, "") for name in _partitions(job)]
        names.insert(0 if own and "first" in qos_flags(own) else len(names), job.qos or "")
        return [name for name in dict.fromkeys(names) if name]

    def holders_of(self, job: Claim) -> list[Holder]:
        holders = self.lineage(self.association_of(job))
        for name in self.qos_of(job):
            holders += [Holder(qos=name), Holder(user=job.user_name or "", qos=name)]
            holders.append(Holder(job.account or "", qos=name))
        return list(dict.fromkeys(holders))

    def members(self, holder: Holder) -> set[str]:
        return {holder.user} if holder.user else self._members.get(holder, set())

    def members_by_lineage(self) -> dict[str, str]:
        """As in {"vision,root": "alice,carol"}. Joined, because every poll copies the provider's facts."""
        found = defaultdict(set)
        for holder in self.associations:
            if holder.user:
                found[",".join(above.account for above in self.lineage(holder)[1:])].add(holder.user)
        return {lineage: ",".join(sorted(users)) for lineage, users in found.items()}

    @cached_property
    def _members(self) -> dict[Holder, set[str]]:
        members = defaultdict(set)
        for holder, record in self.associations.items():
            if holder.user:
                for account in self.lineage(holder)[1:]:
                    members[account].add(holder.user)
                for name in {*(record.qos or ()), *self._partition_qos.values()}:
                    members[Holder(qos=name)].add(holder.user)
                    members[Holder(holder.account, qos=name)].add(holder.user)
        return members


def _partitions(job: Claim) -> list[str]:
    return (job.partition or "").split(",")  # a waiting job may name several


@dataclass
class Usage:
    given: dict[tuple[Holder, str, str], float] = field(default_factory=dict)  # by holder, measure and GPU type
    held: Counter[tuple[Holder, str]] = field(default_factory=Counter)  # by the jobs that we can see
    all_counted: bool = False
    never_falls: bool = False  # GPU time, if that is known
    fair_shares: dict[Holder, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def of(self, holder: Holder, measure: str, model: str) -> float | None:
        given = self.given.get((holder, measure, model))
        if measure != AT_ONCE or (given is None and not self.all_counted):
            return given
        # The controller counts nothing on a cluster that does not enforce its limits.
        return max(given or 0, self.held[holder, model])


class Limit(NamedTuple):
    holder: Holder
    measure: Measure
    model: str = ""
    amount: int | None = None
    unlimited: bool = False
    note: str = ""

    @property
    def key(self) -> str:
        whose = (f"{name}={value}" for name, value in self.holder._asdict().items() if value)
        return "/".join(filter(None, [",".join(whose), self.measure.name, self.model]))

    def used(self, usage: Usage) -> float | None:
        if not self.measure.per:
            return usage.of(self.holder, self.measure.name, self.model)
        return usage.of(self.holder, AT_ONCE, self.model) if _is_qos_part(self.holder) else None


def fetch_quotas(cluster: Cluster, downloads: Downloads) -> QuotaListing:
    """Also refreshes the wall limits, which come from the same records."""
    if cluster.has_rest:
        cluster.rest.discover()  # an upgrade brings newer routes while the old ones still answer
    partitions = cluster.ask_if_offered(lambda source: source.partitions()) or []
    walls = None
    try:
        associations = read_associations(cluster, downloads)
        rest_lacks_some = cluster.has_commands and cluster.api < FIRST_WITH_QOS_MINUTES
        qos = cluster.commands.qos() if rest_lacks_some else cluster.ask(lambda source: source.qos())
        walls = cluster.facts["limits"] = _wall_limits(cluster, partitions, qos, associations)
        return _listing(cluster, downloads, partitions, qos, associations)
    except ProviderError as error:
        absent = error.cause is Cause.NOT_OFFERED and walls is None
        failure = ProviderError(error.cause, "This cluster offers no accounting.") if absent else error
        failure.learned = {"limits": walls or _without_accounting(cluster, partitions, error), "api": cluster.api}
        raise failure from None


def _listing(
    cluster: Cluster,
    downloads: Downloads,
    partitions: list[schemas.Partition],
    qos: list[schemas.Qos],
    associations: list[schemas.Association],
) -> QuotaListing:
    jobs = read_claims(cluster, downloads)
    accounts = Accounts(of_this_cluster(cluster, associations, lambda: jobs), qos, partitions)
    cluster.facts["members"] = accounts.members_by_lineage()
    cluster.facts["association_qos"] = access.association_qos(accounts.associations.values())
    cluster.facts["default_accounts"] = access.default_accounts(accounts.associations.values())
    usage = _read_usage(cluster, downloads, accounts, jobs)
    live = [job for job in jobs.counts if _is_charged(job) or "PENDING" in words(job.job_state)]
    active: ActiveAssociations = defaultdict(set)
    for job in live:
        if _by_type(job.tres_alloc_str or job.tres_req_str):
            for holder in accounts.holders_of(job):
                active[holder].add(accounts.association_of(job))
    limits = [*_association_limits(accounts, active), *_qos_limits(accounts, active)]
    cluster.facts["waits"], cluster.facts["beyond_quota"] = _blockers(live, limits, accounts, usage)
    return QuotaListing(
        quotas=[_quota_report(limit, accounts, usage, active) for limit in limits], notices=usage.notices
    )


def _blockers(
    jobs: Iterable[Claim], limits: list[Limit], accounts: Accounts, usage: Usage
) -> tuple[dict[str, str], list[str]]:
    """By a request's signature, the key of the limit that holds it. Then the requests that alone exceed theirs."""
    by_holder = defaultdict(list)
    for limit in limits:
        if not limit.unlimited and (limit.measure.per not in ("user", "account") or _is_qos_part(limit.holder)):
            by_holder[limit.holder, limit.measure.reason].append(limit)
    found: dict[str, str] = {}
    beyond = set()
    for job in jobs:
        if len(found) < MAX_SIGNATURES and (named := gpu_limit_named(job)):
            holders = [holder for holder in accounts.holders_of(job) if bool(holder.qos) != named[0]]
            asked = _by_type(job.tres_req_str)
            candidates = [limit for holder in holders for limit in by_holder[holder, named[1]] if limit.model in asked]
            if blocker := _blocker(candidates, job, usage):
                found[request_signature(job)] = blocker.key
                at_once = blocker.measure.unit == "GPUs" and blocker.measure.per != "node"
                if at_once and blocker.amount is not None and asked[blocker.model] > blocker.amount:
                    beyond.add(request_signature(job))
    return found, sorted(beyond)


def _blocker(candidates: list[Limit], job: Claim, usage: Usage) -> Limit | None:
    """The first that the job would exceed, or else the only one that it may. GRES other than GPUs share the reasons."""
    undecided = []
    for limit in candidates:
        used = 0 if limit.measure.per in ("job", "node") else limit.used(usage)
        minutes = job.time_limit if limit.measure.unit == "GPU-minutes" else 1
        if used is None or limit.amount is None or minutes is None:
            undecided.append(limit)
            continue
        nodes = (job.node_count or 1) if limit.measure.per == "node" else 1
        if used + _by_type(job.tres_req_str)[limit.model] * minutes / nodes > limit.amount:
            return limit
    return undecided[0] if len(undecided) == 1 else None


# Use: the controller's own figures, and a count of the live jobs.


def _is_charged(job: Claim) -> bool:
    word, *flags = words(job.job_state) or [""]
    return word in _CHARGED and "COMPLETING" not in flags


def _by_type(tres: str | None) -> dict[str, int]:
    return {entry.model: entry.amount for entry in gpu_entries(tres)}


def _read_usage(cluster: Cluster, downloads: Downloads, accounts: Accounts, jobs: Claims) -> Usage:
    usage = Usage()
    charged = [job for job in jobs.counts if _is_charged(job)]
    for job in charged:
        if held := _by_type(job.tres_alloc_str):
            holders, alike = accounts.holders_of(job), jobs.counts[job]
            usage.held.update({(holder, model): alike * held[model] for holder in holders for model in held})

    def count_if_exact() -> None:
        if jobs.of_all and all(map(has_known_state, jobs.counts)) and all(map(_can_be_counted, charged)):
            usage.all_counted = _sees_every_job(cluster, jobs.counts)

    def ask_about_decay() -> None:
        usage.never_falls = cluster.commands.keeps_usage()

    if cluster.has_commands:
        _read_optional(usage, "The decay of GPU time", ask_about_decay)
        _read_optional(usage, "Use", lambda: usage.given.update(controller_use(cluster.commands.association_state())))
    what = "Fair-share" if cluster.has_commands else "GPU time and fair-share"
    _read_optional(usage, what, lambda: _add_shares(usage, read_shares(cluster, downloads)))
    if cluster.has_rest and not usage.given.keys() & {(Holder(qos=name), AT_ONCE, "") for name in accounts.qos}:
        _read_optional(usage, "The right to see all jobs", count_if_exact)
    return usage


def _can_be_counted(job: Claim) -> bool:
    # Slurm does not list an untracked GPU among a job's TRES.
    listed = "" in _by_type(job.tres_alloc_str) if job.holds_gpus else job.tres_alloc_str
    return bool(listed and job.user_name and job.account)


def _sees_every_job(cluster: Cluster, jobs: Iterable[Claim]) -> bool:
    """PrivateData hides other people's jobs from all but operators. A coordinator still sees its accounts' jobs."""
    name = cluster.config["user"]
    if name == "root":
        return True
    user = cluster.rest.own_user()
    return user.admin_level != "NONE" or (not user.coordinators and any(job.user_name != name for job in jobs))


def _read_optional(usage: Usage, what: str, read: Callable[[], None]) -> None:
    try:
        read()
    except ProviderError as error:
        if error.cause is Cause.RATE_LIMITED:
            raise
        usage.notices.append(f"{what} could not be read. {error}")


def _add_shares(usage: Usage, shares: list[schemas.Share]) -> None:
    usage.fair_shares = fair_share_factors(shares)
    for share in shares:
        for measure, amounts in ((MINUTES, share.tres.usage), (BOOKED, share.tres.run_seconds)):
            for amount in amounts or ():
                name, _, model = (amount.name or "").partition(":")
                seconds = number_at(amount.value)
                if name == "gres/gpu" and seconds is not None and 0 <= seconds < 2**63:
                    usage.given[share.holder, measure, model] = seconds // 60


def controller_use(text: str) -> dict[tuple[Holder, str, str], float]:
    """Reads `scontrol --oneliner show assoc_mgr`, where a figure is `limit(used)`."""
    found: list[tuple[Holder, str, str]] = []
    names: dict[str, str] = {}
    for line in text.splitlines():
        fields = dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line)))  # the first of a name: a comment comes last
        if line.startswith("ClusterName="):
            user, _, uid = fields.get("UserName", "").removesuffix(")").partition("(")
            names[uid] = user
            holder = Holder(fields.get("Account", ""), user, fields.get("Partition", ""))
        elif line.startswith("QOS="):
            holder = Holder(qos=fields["QOS"].partition("(")[0])
            for name, kind, figures in _QOS_PART.findall(line):  # older releases give a user's number alone
                part = holder._replace(user=names.get(name, name)) if kind == "U" else holder._replace(account=name)
                found.append((part, AT_ONCE, figures))
        else:
            continue
        found += [(holder, measure, fields.get(measure, "")) for measure in (AT_ONCE, MINUTES, BOOKED)]
    return {
        (holder, measure, model): int(used)
        for holder, measure, figures in found
        for model, used in _GPU_USE.findall(figures)
    }


# The rows of the quotas page. Only a limit that applies to someone, or is in use, gets one.


def _is_qos_part(holder: Holder) -> bool:
    return bool(holder.qos and (holder.user or holder.account))


def _association_limits(accounts: Accounts, active: ActiveAssociations) -> Iterator[Limit]:
    def set_on(holder: Holder, measure: Measure) -> dict[str, int]:
        record = accounts.associations.get(holder)
        return (record and gpu_limits(record.max, measure.in_association)) or {}

    with_jobs = {Holder(holder.account) for holder in active if holder.user and not holder.qos}
    for holder, record in accounts.associations.items():
        lineage = accounts.lineage(holder)
        for measure in OF_ASSOCIATIONS:
            for model, amount in set_on(holder, measure).items():
                # Accounting repeats a limit on single jobs for everyone who inherits it.
                if not (measure.per and lineage[1:] and set_on(lineage[1], measure).get(model) == amount):
                    yield Limit(holder, measure, model, amount)
        at_once = OF_ASSOCIATIONS[0]
        stated = gpu_limits(record.max, at_once.in_association) is not None
        if holder in with_jobs and stated and not any("" in set_on(above, at_once) for above in lineage):
            yield Limit(holder, at_once, unlimited=True, note="Limits of a QOS, a user or a GPU type still apply.")


def _qos_limits(accounts: Accounts, active: ActiveAssociations) -> Iterator[Limit]:
    for name, qos in accounts.qos.items():
        whole, relative = Holder(qos=name), "RELATIVE" in words(qos.flags)
        parts = [holder for holder in active if holder.qos == name]
        for measure in MEASURES:
            found = gpu_limits(qos.limits.get("max") if isinstance(qos.limits, dict) else None, measure.in_qos)
            if found is None and measure.name == MINUTES and whole in active:
                yield Limit(
                    whole, measure, note="slurmrestd gives this limit from Slurm 24.11. The commands always do."
                )
            for model, amount in (found or {}).items():
                limit = Limit(whole, measure, model, amount)
                if relative and measure.unit == "GPUs":
                    limit = limit._replace(amount=None, note=f"{amount}% of the cluster's or the partition's GPUs.")
                yield limit
                if measure.per in ("user", "account"):
                    yield from (limit._replace(holder=part) for part in parts if getattr(part, measure.per))


def _quota_report(limit: Limit, accounts: Accounts, usage: Usage, active: ActiveAssociations) -> QuotaReport:
    holder, measure = limit.holder, limit.measure
    title, members = measure.title.format(limit.model and f"{limit.model} "), accounts.members(holder)
    if _is_qos_part(holder):
        title += f" in QOS {holder.qos}"
    elif holder.user:
        title += f" in account {holder.account}" + (holder.partition and f", partition {holder.partition}")
    elif measure.per in ("user", "account"):  # those with a job have a row of their own, with their use
        title += f", for each {measure.per}"
        parts = (part for part in active if part.qos == holder.qos and getattr(part, measure.per))
        members = members.difference(*map(accounts.members, parts))
    shares = {it: usage.fair_shares[it] for it in sorted(active.get(holder, ())) if it in usage.fair_shares}
    fair_share = usage.fair_shares.get(holder._replace(qos=""))
    if fair_share is None and holder.user and len(set(shares.values())) == 1:
        fair_share = next(iter(shares.values()))
    details = {"Slurm's name": measure.name, "Note": limit.note}
    if not (holder.user or holder.qos or measure.per) and len(shares) <= MAX_FAIR_SHARES:
        details["Fair-share"] = ", ".join(f"{it.user} {share:.2f}" for it, share in shares.items())
    return QuotaReport(
        key=limit.key,
        subject=holder.user or holder.account or holder.qos,
        scope="user" if holder.user else "account" if holder.account else "QOS",
        title=title,
        unit=measure.unit,
        limit=limit.amount,
        unlimited=limit.unlimited,
        used=limit.used(usage),
        accumulates=measure.name == MINUTES,
        falls=not usage.never_falls and _decays(holder, accounts),
        fair_share=fair_share,
        members=tuple(sorted(members)),
        project=holder.account,
        details={label: text for label, text in details.items() if text},
    )


def _decays(holder: Holder, accounts: Accounts) -> bool:
    """Slurm decays or resets GPU time as slurm.conf says, except in a QOS with NoDecay."""
    flags = words(accounts.qos[holder.qos].flags) if holder.qos else []
    return all(flag.replace("_", "") != "NODECAY" for flag in flags)


# Wall-time limits. They are stored in the facts, where pages and actions look them up.


WallLimits = dict[str, Any]


def read_wall_limits(cluster: Cluster) -> tuple[WallLimits, str]:
    """The limits, and what went wrong if accounting's could not be read."""
    partitions = cluster.ask_if_offered(lambda source: source.partitions()) or []
    try:
        qos = cluster.ask(lambda source: source.qos())
        associations = cluster.ask(lambda source: source.associations())
    except ProviderError as error:
        return _without_accounting(
            cluster, partitions, error
        ), "" if error.cause is Cause.NOT_OFFERED else error.explanation
    return _wall_limits(cluster, partitions, qos, associations), ""


def _of_partitions(partitions: list[schemas.Partition]) -> WallLimits:
    return {"partitions": {item.name: [item.max_minutes, item.qos_name] for item in partitions}}


def _without_accounting(cluster: Cluster, partitions: list[schemas.Partition], error: ProviderError) -> WallLimits:
    """While accounting is only away, the limits last read still bind."""
    known = {} if error.cause is Cause.NOT_OFFERED else cluster.facts.get("limits", {})
    return {**known, **_of_partitions(partitions)}


def _wall_limits(
    cluster: Cluster,
    partitions: list[schemas.Partition],
    qos: list[schemas.Qos],
    associations: list[schemas.Association],
) -> WallLimits:
    limits = _of_partitions(partitions)
    limits["qos"] = {item.name: [item.max_minutes, qos_flags(item)] for item in qos}
    limits["qos_group_walls"] = [item.name for item in qos if item.group_minutes is not None]
    name = cluster.facts.get("cluster")
    ours = [item for item in associations if not name or item.cluster in (None, "", name)]
    limits["parents"] = {item.account: item.parent_account for item in ours if item.parent_account and not item.user}
    limits["associations"] = _by_association((item, item.max_minutes) for item in ours)
    limits["group_walls"] = _by_association((item, item.group_minutes) for item in ours)
    return limits


def _by_association(found: Iterable[tuple[schemas.Association, int | None]]) -> dict[str, int]:
    walls: dict[str, int] = {}
    for item, minutes in found:
        if minutes is not None:  # where the cluster is not named, the strictest cluster's limit holds
            key = f"{item.account}/{item.user or ''}/{item.partition or ''}"
            walls[key] = min(minutes, walls.get(key, minutes))
    return walls


def qos_flags(qos: schemas.Qos) -> list[str]:
    # REST and sacctmgr spell them differently.
    given = {flag.replace("_", "") for flag in words(qos.flags)}
    known = {"PARTITIONTIMELIMIT": "beyond", "OVERPARTQOS": "first", "OVERRIDEPARTITIONQOS": "first"}
    return sorted({meaning for flag, meaning in known.items() if flag in given})


def accounts_above(limits: WallLimits, account: str) -> list[str]:
    """That account, then its parents."""
    found: list[str] = []
    while account and account not in found:
        found.append(account)
        account = limits.get("parents", {}).get(account, "")
    return found
