"""Who may submit what to which partition, and the sbatch line for it."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from fleet.providers.reports import JobReport, JobState, QuotaReport
from fleet.providers.slurm.actions import wall_ceiling
from fleet.providers.slurm.quotas import Limit, accounts_above
from fleet.providers.slurm.schemas import BOOKED, MEASURES, MINUTES, OF_ASSOCIATIONS, Holder, Measure
from fleet.providers.submission import Access, GpuLimit, GpuRequest, Snippet, SubmissionRules

USUAL_QOS = "normal"


class _Association(NamedTuple):
    account: str
    default_qos: str
    qos: list[str]


class SlurmRules(SubmissionRules):
    saves_gpus = True

    def __init__(self, facts: Mapping[str, Any], quotas: Iterable[QuotaReport]) -> None:
        self._walls = facts.get("limits", {})
        self._partitions = facts.get("access", {})
        self._release = str(facts.get("release", ""))
        self._defaults = {
            user: account for account, users in facts.get("default_accounts", {}).items() for user in users.split(",")
        }
        self._associations: dict[str, dict[str, list[_Association]]] = defaultdict(lambda: defaultdict(list))
        for qos, holders in facts.get("association_qos", {}).items():
            default, _, listed = qos.partition(";")
            names = [name for name in listed.split(",") if name]
            for holder in holders.split():
                account, user, partition = (*holder.split("/", 2), "", "")[:3]
                self._associations[user][partition].append(_Association(account, default, names))
        self._quotas: dict[str, dict[str, QuotaReport]] = defaultdict(dict)  # by holder and measure, then by model
        for quota in quotas:
            whose, measure, model = (*quota.key.split("/", 2), "", "")[:3]
            if not quota.unlimited:
                self._quotas[f"{whose}/{measure}"][model] = quota

    def access(self, user: str, partition: str, projects: Sequence[str]) -> list[Access]:
        if user not in self._associations:
            found = self._access(Holder(), partition, "")
            if user and self._associations:
                found = found._replace(doubt="Slurm's accounting does not list you, so it may refuse your job.")
            return [found]
        own = self._associations[user]
        by_account = {
            item.account: (Holder(item.account, user, name), item)
            for name in ("", partition)
            for item in own.get(name, ())
        }
        if not by_account:
            return [Access(refusal=f"None of your accounts is set up for partition {partition}.")]
        preferred = [self._defaults.get(user), *projects, *sorted(by_account)]
        ways = []
        for holder, item in sorted(by_account.values(), key=lambda pair: preferred.index(pair[0].account)):
            usual = item.default_qos or (item.qos[0] if len(item.qos) == 1 else USUAL_QOS)
            for name in sorted(item.qos, key=lambda name: name != usual) or [usual]:
                ways.append(self._access(holder, partition, name)._replace(qos="" if name == usual else name))
        return sorted(ways, key=lambda way: bool(way.qos))

    def _access(self, holder: Holder, partition: str, qos: str) -> Access:
        rules = self._partitions.get(partition, {})
        job = JobReport(
            native_id="", state=JobState.QUEUED, project=holder.account, partition=partition, owner=holder.user
        )
        job.ref = {"qos": qos}
        ceiling = wall_ceiling(self._walls, job)
        source = ceiling.source if ceiling else ""
        refusal, doubt = self._admission(holder, partition, qos)
        return Access(
            project=holder.account,
            refusal=refusal,
            doubt=doubt,
            max_minutes=ceiling.minutes if ceiling else None,
            max_minutes_of=_whose(holder) if source.startswith(f"{holder.user} in account ") else source,
            max_nodes=rules.get("max_nodes"),
            needs_reservation=rules.get("needs_reservation", False),
            limits=tuple(self._limits(holder, partition, qos)),
        )

    def _admission(self, holder: Holder, partition: str, qos: str) -> tuple[str, str]:
        """Why the partition refuses them, and why that is not known."""
        rules, start = self._partitions.get(partition, {}), f"Partition {partition}"
        if partition not in self._partitions:
            return "", "The partition's limits, and who may use it, are not known."
        if rules.get("root_only") and holder.user != "root":
            return f"{start} takes only root's jobs.", ""
        if not holder.account:
            restricted = rules.keys() & {"allow_accounts", "deny_accounts", "allow_qos", "deny_qos", "allow_groups"}
            return "", f"{start} is not open to everyone, and your access is not known." if restricted else ""
        readings = {_admits(rules, "accounts", names) for names in self._account_readings(holder.account)}
        if True not in readings:
            return f"{start} is closed to your account {holder.account}.", ""
        if not _admits(rules, "qos", [qos]):
            return f"{start} is closed to your QOS {qos}.", ""
        if False in readings:
            return "", f"{start} names an account above {holder.account}, and whether that includes yours is not known."
        if rules.get("allow_groups"):
            return "", f"{start} is only for some Unix groups, and yours are not known."
        if (least := rules.get("min_nodes", 0)) > 1:
            return "", f"{start} gives a job at least {least:,} nodes, so ask for that many."
        return "", ""

    def _account_readings(self, account: str) -> list[list[str]]:
        """The names by which a partition's lists can mean it. They include sub-accounts from Slurm 23.02."""
        lineage = accounts_above(self._walls, account)
        year = self._release.partition(".")[0]
        if not year.isdecimal():
            return [[account], lineage]
        return [lineage if int(year) >= 23 else [account]]

    def _limits(self, holder: Holder, partition: str, qos: str) -> Iterator[GpuLimit]:
        """A limit of a QOS takes the place of the same limit in the other QOS, and in the associations."""
        of_partition = self._walls.get("partitions", {}).get(partition, (None, ""))[1]
        first = "first" in self._walls.get("qos", {}).get(qos, (None, []))[1]
        names = filter(None, (qos, of_partition) if first else (of_partition, qos))
        above = map(Holder, accounts_above(self._walls, holder.account))
        settled: set[tuple[Measure, str]] = set()
        for level in (*(Holder(qos=name) for name in names), *([holder, *above] if holder.account else ())):
            for measure in MEASURES if level.qos else OF_ASSOCIATIONS:
                for model, quota in self._rows(level, measure).items():
                    if (measure, model) not in settled:
                        yield self._limit(quota, holder, level, measure, model)
                    # An older slurmrestd does not say whether a QOS limits GPU time, and few do.
                    if (level.qos or measure.per) and not (measure.name == MINUTES and quota.limit is None):
                        settled.add((measure, model))

    def _rows(self, holder: Holder, measure: Measure) -> dict[str, QuotaReport]:
        return self._quotas.get(Limit(holder, measure).key, {})

    def _limit(self, quota: QuotaReport, asker: Holder, level: Holder, measure: Measure, model: str) -> GpuLimit:
        used, whose = None if measure.per else quota.used, _whose(level)
        if measure.per in ("user", "account"):
            part = level._replace(user=asker.user) if measure.per == "user" else level._replace(account=asker.account)
            row = self._rows(part, measure).get(model)  # only those with a job have one
            used = None if part == level else row.used if row else 0
            whose = f"each {measure.per} in QOS {level.qos}"
        counts: Literal["gpus", "gpus_per_node", "gpu_minutes"] = (
            "gpu_minutes" if measure.unit == "GPU-minutes" else "gpus_per_node" if measure.per == "node" else "gpus"
        )
        return GpuLimit(
            title=f"{measure.title.format(model and f'{model} ')}, for {whose}",
            most=quota.limit,
            used=0 if measure.per in ("job", "node") else used,
            model=model.lower(),
            counts=counts,
            returns=counts != "gpu_minutes" or measure.name == BOOKED,
        )

    def snippet(self, request: GpuRequest) -> Snippet:
        amount = f"{request.model}:{request.gpus}" if request.model else str(request.gpus)
        together = request.one_node or request.gpus == 1
        options = {
            "partition": request.partition,
            "account": request.access.project,
            "qos": request.access.qos,
            "reservation": request.reservation,
            **({"nodes": "1", "gres": f"gpu:{amount}"} if together else {"gpus": amount}),
            "time": _time(request.minutes) if request.minutes else "",
        }
        words = [f"--{name}={shlex.quote(value)}" for name, value in options.items() if value]
        return Snippet("sbatch line", " ".join(["sbatch", *words, "job.sh"]))


def _admits(rules: Mapping[str, Any], what: str, names: list[str]) -> bool:
    """With a list of those allowed, Slurm ignores the list of those denied."""
    if allowed := rules.get(f"allow_{what}"):
        return any(name in allowed for name in names)
    return not any(name in rules.get(f"deny_{what}", ()) for name in names)


def _whose(holder: Holder) -> str:
    return f"QOS {holder.qos}" if holder.qos else f"{'your user in ' if holder.user else ''}account {holder.account}"


def _time(minutes: int) -> str:
    days, clock = minutes // 1440, f"{minutes % 1440 // 60:02}:{minutes % 60:02}:00"
    return f"{days}-{clock}" if days else clock
