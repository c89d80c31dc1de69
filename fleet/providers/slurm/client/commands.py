"""Slurm's own commands: JSON where every release has it, and their stable text forms elsewhere."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeVar

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.json_api import Records
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client.changes import ReservationChange
from fleet.providers.slurm.client.job_list import JobFilter, JobListReader, explain_length
from fleet.providers.slurm.client.replies import CONTROLLER_DOWN, ListReader, TooWide, Unspecified
from fleet.providers.slurm.schemas import MEASURES, OF_ASSOCIATIONS, USES_PARENT, tres_limits_as_json
from fleet.providers.utils import hostlist
from fleet.providers.utils.commands import Output, Runner, inherited_environment
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.text import clean

T = TypeVar("T")

OWNER_PATTERN = r"\w[\w.@-]*"  # a name that no command takes for an option
MAX_BANNER_BYTES = 2**20  # that a login may print before a command's output
FEW_ARRAYS = 10  # are asked for one by one, rather than with the whole list

# Array ranges in full, and epoch times in the one form that sacct 22.05 can read back after printing it. JSON without
# indentation, in the releases that offer that.
_VARIABLES = {"SLURM_BITSTR_LEN": "0", "SLURM_TIME_FORMAT": "uts%s", "SLURM_JSON": "compact"}
_FILTER_VARIABLES = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_", "SPRIO_")  # would change a listing
_OWNER_VARIABLES = ("PATH", "LANG", "SLURM_CONF", "SLURM_CONF_SERVER")  # all that an owner's process gets from us
_CAUSES = (
    (r"accounting storage is disabled|not running a supported accounting_storage", Cause.NOT_OFFERED),
    (r"Invalid job id", Cause.NOT_FOUND),
    (r"permission denied|Invalid user id|password is required", Cause.FORBIDDEN),
    (r"authentication error|Munge encode failed", Cause.AUTH),
    (r"Unable to contact slurm controller|Connection refused", Cause.UNREACHABLE),
    (r"Query result exceeds size limit", Cause.TOO_LARGE),
    (r"timed out|Zero Bytes|Communication", Cause.TIMEOUT),
)


class Commands:
    def __init__(self, config: Mapping[str, Any], facts: dict[str, Any], deadline: Deadline) -> None:
        self._config = config
        self._facts = facts
        self._runner = Runner(
            deadline,
            environment=inherited_environment(without=_FILTER_VARIABLES),
            # sudo drops SLURM_TIME_FORMAT and keeps TZ. Times then come in our zone, whatever the login host's is.
            variables=_VARIABLES | {"TZ": os.environ.get("TZ", "UTC")},
            prefix=config.get("command_prefix") or (),
            ssh=config.get("ssh"),
            ssh_options=config.get("ssh_options") or (),
        )

    def discover(self) -> list[int]:
        found = re.search(r"(\d\d)\.(\d\d)\S*", self._run("sinfo", "--version").text)
        if not found:
            raise ProviderError(Cause.BAD_REPLY, "'sinfo --version' printed no version of Slurm.")
        release = [int(found[1]), int(found[2])]
        if release < [21, 8]:
            raise ProviderError(Cause.SETTINGS, f"Slurm {found[0]} is too old: its commands print JSON from 21.08.")
        self._facts.update(commands=release, release=clean(found[0], 40))
        return release

    @property
    def _scontrol_has_json(self) -> bool:
        return (self._facts.get("commands") or self.discover()) >= [23, 2]

    def learn_names(self) -> None:
        text = self._run("scontrol", "show", "config").text
        if name := re.search(r"^ClusterName += (\S+)", text, re.MULTILINE):
            self._facts["cluster"] = clean(name[1], 80)
        if host := re.search(r"^SlurmctldHost\[0\] += ([^\s(]+)", text, re.MULTILINE):
            self._facts["controller"] = clean(host[1]).lower()

    def jobs(self, keep: JobFilter, job_id: str = "") -> Records[schemas.Job]:
        with explain_length(self._config):
            if not self._scontrol_has_json:
                return self._read(self._job_reader(keep), "squeue", "--json")  # it takes no filter
            return self._show_jobs(keep, *(("job", job_id) if job_id else ("jobs",)))

    def arrays(self, keep: JobFilter, array_ids: Collection[int]) -> list[schemas.Job]:
        """The records of these arrays; perhaps of other jobs too."""
        if len(array_ids) > FEW_ARRAYS or not self._scontrol_has_json:
            return self.jobs(keep).items
        return [job for array_id in array_ids for job in self.jobs(keep, str(array_id)).items]

    def job_resources(self, job_id: str) -> list[schemas.JobResources]:
        if not self._scontrol_has_json:
            return []
        return self._json("jobs", schemas.JobResources, "scontrol", "--all", "--json", "show", "job", job_id).items

    def nodes(self) -> Records[schemas.Node]:
        command = ("scontrol", "--all", "--json", "show", "nodes") if self._scontrol_has_json else ("sinfo", "--json")
        return self._json("nodes", schemas.Node, *command)

    def partitions(self) -> list[schemas.Partition]:
        return [_partition(row) for row in self._show("partition", "PartitionName")]

    def reservations(self) -> list[schemas.Reservation]:
        return [_reservation(line) for line in self._lines("reservation", "ReservationName")]

    def past_jobs(self, start: int, end: int) -> Records[schemas.PastJob]:
        return self._sacct(f"--starttime=uts{start}", f"--endtime=uts{end}")

    def past_job(self, job_id: str) -> Records[schemas.PastJob]:
        return self._sacct(f"--jobs={job_id}")

    def qos(self) -> list[schemas.Qos]:
        rows = self._table("qos", "Name", "Flags", "MaxWall", "GrpWall", *(measure.name for measure in MEASURES))
        paths = [measure.in_qos for measure in MEASURES]
        records = []
        for name, flags, wall, group_wall, *tres in rows:
            walls = {"per": {"job": _minutes(wall), "qos": _minutes(group_wall)}}
            records.append(schemas.Qos(name, flags, {"max": {"wall_clock": walls, **tres_limits_as_json(paths, tres)}}))
        return records

    def associations(self) -> list[schemas.Association]:
        columns = ("Account", "Cluster", "User", "Partition", "ParentName", "MaxWall", "GrpWall", "QOS", "DefaultQOS")
        rows = self._table("associations", *columns, *(measure.name for measure in OF_ASSOCIATIONS))
        paths = [measure.in_association for measure in OF_ASSOCIATIONS]
        defaults = set(map(tuple, self._table("associations", *columns[:3], only="OnlyDefaults")))
        records = []
        for account, cluster, user, partition, parent, wall, group_wall, qos, default_qos, *tres in rows:
            maximums = {"jobs": {"per": {"wall_clock": _minutes(wall)}}, **tres_limits_as_json(paths, tres)}
            maximums["per"] = {"account": {"wall_clock": _minutes(group_wall)}}
            record = schemas.Association(account, cluster, user, partition, parent, maximums, qos.split(","))
            record.default.qos, record.is_default = default_qos, (account, cluster, user) in defaults
            records.append(record)
        return records

    def accounts(self) -> list[schemas.Account]:
        # Read apart, because a description with bars and line breaks could pose as a row that names coordinators.
        text = self._run("sacctmgr", "--noheader", "--parsable2", "show", "accounts", "format=Account,Description").text
        described = dict(re.findall(r"^([^|\n]+)\|(.*)$", text, re.MULTILINE))
        return [
            schemas.Account(name, described.get(name), [schemas.Coordinator(user) for user in users.split(",") if user])
            for name, users in self._table("accounts", "Account", "Coordinators", only="WithCoord")
        ]

    def association_state(self) -> str:
        return self._run("scontrol", "--oneliner", "show", "assoc_mgr", "flags=assoc,qos").text

    def configuration(self) -> dict[str, str]:
        """The first word of each setting."""
        return dict(re.findall(r"^(\w+) += (\S+)", self._run("scontrol", "show", "config").text, re.MULTILINE))

    def priorities(self, row_format: str) -> str:
        return self._run("sprio", "--local", "--noheader", f"--format={row_format}").text

    def topology(self) -> str:
        """Empty where the cluster has none."""
        output = self._runner.run(["scontrol", "--oneliner", "show", "topology"])
        if "slurm_load_topo" in output.stderr:  # it exits 0 although the controller did not answer
            raise command_failure("scontrol", output)
        return _checked("scontrol", output).text

    def keeps_usage(self) -> bool:
        """Whether GPU time is neither decayed nor reset."""
        config = self.configuration()
        return (config.get("PriorityDecayHalfLife"), config.get("PriorityUsageResetPeriod")) == ("00:00:00", "NONE")

    def shares(self) -> list[schemas.Share]:
        columns = "Account,User,Partition,RawShares,NormShares,NormUsage,FairShare"
        text = self._run("sshare", "--all", "--noheader", "--parsable2", f"--format={columns}").text
        rows = (line.lstrip(" ").split("|") for line in text.splitlines())
        return [_share(*row) for row in rows if len(row) == len(columns.split(","))]

    def ping(self) -> None:
        self._run("scontrol", "ping")

    def cancel(self, address: str, *, only_waiting: bool = False) -> str:
        return self._act("scancel", *(["--state=PENDING"] if only_waiting else []), address)

    def set_time_limit(self, address: str, minutes: int) -> str:
        return self._act("scontrol", "update", f"JobId={address}", f"TimeLimit={minutes}")

    def requeue(self, *addresses: str, held: bool = False) -> str:
        return self._act("scontrol", "requeuehold" if held else "requeue", ",".join(addresses))

    def exclude_nodes(self, address: str, nodes: Collection[str]) -> str:
        """They replace those that the job excludes now."""
        return self._act("scontrol", "update", f"JobId={address}", f"ExcNodeList={hostlist.compress(nodes)}")

    def hold(self, address: str, *, for_owner: bool) -> str:
        return self._act("scontrol", "uhold" if for_owner else "hold", address)

    def release(self, address: str) -> str:
        return self._act("scontrol", "release", address)

    def drain(self, node: str, reason: str) -> str:
        # scontrol strips one quote from each end of a reason, so it is given a pair to strip.
        return self._act("scontrol", "update", f"NodeName={node}", "State=DRAIN", f'Reason="{reason}"')

    def resume(self, node: str) -> str:
        return self._act("scontrol", "update", f"NodeName={node}", "State=RESUME")

    def create_reservation(self, change: ReservationChange) -> str:
        return self._act("scontrol", "create", "reservation", *change.options())

    def update_reservation(self, change: ReservationChange) -> str:
        return self._act("scontrol", "update", *change.options())

    def delete_reservation(self, name: str) -> str:
        return self._act("scontrol", "delete", f"ReservationName={name}")

    def script(self, address: str) -> bytes:
        output = bytes(self._run("sacct", "--batch-script", f"--jobs={address}").stdout)
        script = output.partition(b"-\n")[2]
        return script.removesuffix(b"\n") if script.startswith(b"#!") else b""

    def submit_line(self, address: str) -> str:
        options = ("--allocations", "--noheader", "--parsable2", "--format=SubmitLine")
        return self._run("sacct", *options, f"--jobs={address}").text.strip()

    def last_submissions(self, job_id: str) -> dict[str, tuple[str, int]]:
        """By job id, who last queued the job or each task of the array, and when. As JSON, each takes kilobytes."""
        options = ("--allocations", "--allusers", "--noheader", "--parsable2", "--format=JobIDRaw,User,Submit")
        rows = re.findall(
            r"^([0-9]+)\|(.*)\|(\S+)$", self._run("sacct", *options, f"--jobs={job_id}").text, re.MULTILINE
        )
        found = sorted((_epoch(at) or 0, raw_id, user) for raw_id, user, at in rows)
        return {raw_id: (user, at) for at, raw_id, user in found}

    def submit(self, owner: str, options: list[str], script: bytes) -> str:
        """Runs sbatch as the owner, and returns the new job's id."""
        runner = self.as_owner("submit_as", owner)
        output = _checked("sbatch", runner.run(["sbatch", "--parsable", *options], stdin=script))
        found = re.search(r"^([0-9]+)(;.*)?$", output.text, re.MULTILINE)
        if not found:
            raise ProviderError(Cause.BAD_REPLY, "sbatch printed no job id.")
        return found[1]

    def as_owner(self, setting: str, owner: str, **changes: Any) -> Runner:
        """Runs commands behind that setting's prefix, and without our environment, which the owner could read."""
        become = [word.replace("{owner}", owner) for word in self._config[setting]]
        kept = {name: os.environ[name] for name in _OWNER_VARIABLES if name in os.environ}
        environment = self._runner.environment if self._runner.ssh else kept
        prefix = [*self._runner.prefix, *become]
        return replace(self._runner, prefix=prefix, environment=environment, variables={}, **changes)

    def _run(self, *arguments: str) -> Output:
        return _checked(arguments[0], self._runner.run(arguments))

    def _act(self, *arguments: str) -> str:
        output = self._run(*arguments)
        if "error:" in output.stderr and arguments[0] == "scancel":  # it exits 0 after some refusals
            raise command_failure("scancel", output)
        return clean(f"{arguments[0]} exited 0. {output.text} {output.stderr}", 500)

    def _json(self, key: str, record: type[T], *arguments: str) -> Records[T]:
        return self._read(ListReader(key, record), *arguments)

    def _read(self, reader: ListReader[T], *arguments: str) -> Records[T]:
        def consume(body: bytearray) -> None:
            if body[:1] != b"{":
                del body[: body.find(b"\n{", 0, MAX_BANNER_BYTES) + 1]
            reader.consume(body)

        output = replace(self._runner, max_bytes=reader.max_bytes).run(arguments, consume=consume)
        if output.stdout[:1] != b"{":
            self._facts.pop("commands", None)
            raise command_failure(arguments[0], output)
        try:
            records = reader.finish(output.stdout)
        except Unspecified:
            raise ProviderError(Cause.SERVER, CONTROLLER_DOWN) from None
        if output.status and reader.is_empty:
            _checked(arguments[0], output)
        return records

    def _job_reader(self, keep: JobFilter) -> JobListReader:
        return JobListReader(keep, self._config, self._runner.deadline)

    def _show_jobs(self, keep: JobFilter, *which: str) -> Records[schemas.Job]:
        """With --json, scontrol prints an empty list and exits 0 whatever went wrong. Its text form shows the error."""
        for _ in range(2):  # a job may be submitted between the two forms
            reader = self._job_reader(keep)
            records = self._read(reader, "scontrol", "--all", "--json", "show", *which)
            if not reader.is_empty:
                return records
            if "JobId=" not in self._run("scontrol", "--all", "--oneliner", "show", *which).text:
                return records
        raise ProviderError(Cause.BAD_REPLY, "scontrol lists jobs as text, but none with --json.")

    def _sacct(self, *filters: str) -> Records[schemas.PastJob]:
        return self._json(
            "jobs", schemas.PastJob, "sacct", "--json", "--allusers", "--allocations", "--duplicates", *filters
        )

    def _show(self, entity: str, first_key: str) -> list[dict[str, str]]:
        return [_fields(line) for line in self._lines(entity, first_key)]

    def _lines(self, entity: str, first_key: str) -> list[str]:
        lines = self._run("scontrol", "--all", "--oneliner", "show", entity).text.splitlines()
        return [line for line in lines if line.startswith(f"{first_key}=")]

    def _table(self, entity: str, *columns: str, only: str = "") -> list[list[str]]:
        which = [entity, only] if only else [entity]
        text = self._run("sacctmgr", "--noheader", "--parsable2", "show", *which, f"format={','.join(columns)}").text
        return [row for row in (line.split("|") for line in text.splitlines()) if len(row) == len(columns)]


def _checked(name: str, output: Output) -> Output:
    if output.status:
        raise command_failure(name, output)
    return output


def command_failure(name: str, output: Output) -> ProviderError:
    message = clean(output.stderr.strip() or output.text[:400], 300).rstrip(".")
    if "Too wide of a date range" in message:
        return TooWide()
    cause = next((cause for sign, cause in _CAUSES if re.search(sign, message, re.IGNORECASE)), Cause.REFUSED)
    lead = "gpudeck's Slurm user lacks the right to do this. " if cause is Cause.FORBIDDEN else ""
    return ProviderError(cause, f"{lead}{name} says: {message or 'nothing'}.")


def _fields(line: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S*)", line))


def _partition(row: dict[str, str]) -> schemas.Partition:
    return schemas.Partition(
        name=row["PartitionName"],
        state=row.get("State"),
        max_time_limit=_minutes(row.get("MaxTime", "")),
        qos=None if row.get("QoS") == "N/A" else row.get("QoS"),
        flags=[flag for key, flag in (("ReqResv", "REQ_RESV"), ("RootOnly", "ROOT_ONLY")) if row.get(key) == "YES"],
        allowed_accounts=row.get("AllowAccounts"),
        denied_accounts=row.get("DenyAccounts"),
        allowed_groups=row.get("AllowGroups"),
        allowed_qos=row.get("AllowQos"),
        denied_qos=row.get("DenyQos"),
        maximum_nodes_per_job=_integer(row.get("MaxNodes", "")),
        minimum_nodes_per_job=_integer(row.get("MinNodes", "")),
    )


def _reservation(line: str) -> schemas.Reservation:
    line = line.partition(" Comment=")[0]  # free text, which comes last
    row = {key: value for key, value in _fields(line).items() if value != "(null)"}
    return schemas.Reservation(
        name=line.removeprefix("ReservationName=").partition(" StartTime=")[0],  # it can have spaces
        start_time=_epoch(row.get("StartTime", "")),
        end_time=_epoch(row.get("EndTime", "")),
        node_list=row.get("Nodes"),
        flags=row.get("Flags"),
        users=row.get("Users"),
        accounts=row.get("Accounts"),
        groups=row.get("Groups"),
        tres=row.get("TRES"),
        core_count=_integer(row.get("CoreCnt", "")),
        core_specializations=[schemas.ReservedCores(*it) for it in re.findall(r"NodeName=(\S+) CoreIDs=(\S+)", line)],
    )


def _share(account: str, user: str, partition: str, raw: str, due: str, used: str, factor: str) -> schemas.Share:
    return schemas.Share(
        name=user or account,
        parent=account if user else None,
        partition=partition,
        type="USER" if user else "ASSOCIATION",
        shares=USES_PARENT if raw == "parent" else _integer(raw),
        shares_normalized=_decimal(due),
        usage_normalized=_decimal(used),
        fairshare={"factor": _decimal(factor)},
    )


def _decimal(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,18}\.[0-9]+", text) else None


def _integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _minutes(text: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", text)
    return int(found[1] or 0) * 1440 + int(found[2]) * 60 + int(found[3]) if found else None


def _epoch(text: str) -> int | None:
    if re.fullmatch(r"(uts)?[0-9]+", text):
        return int(text.removeprefix("uts"))
    try:
        return int(datetime.fromisoformat(text).timestamp())
    except ValueError:
        return None
