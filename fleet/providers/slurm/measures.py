"""The kinds of limit that Slurm can set on GPUs, and what each source calls them."""

from typing import Any, Literal, NamedTuple

from fleet.providers.slurm import gres

AT_ONCE, MINUTES, BOOKED = "GrpTRES", "GrpTRESMins", "GrpTRESRunMins"
_NOT_SET = 2**63  # and above: Slurm's markers in a 64-bit count


class Measure(NamedTuple):
    name: str  # Slurm's own, which is also sacctmgr's column
    title: str  # {} takes the GPU's type
    unit: str
    per: Literal["", "user", "account", "job", "node"]  # empty: all the holder's jobs together
    in_association: str  # the path in slurmrestd's record
    in_qos: str
    reason: str  # that of a job which waits on it, after "Assoc" or "QOS"


MEASURES = (
    Measure(AT_ONCE, "{}GPUs at once", "GPUs", "", "total", "total", "GrpGRES"),
    Measure(MINUTES, "{}GPU time", "GPU-minutes", "", "group.minutes", "minutes.total", "GrpGRESMinutes"),
    Measure(
        BOOKED,
        "{}GPU time booked by running jobs",
        "GPU-minutes",
        "",
        "group.active",
        "minutes.per.qos",
        "GrpGRESRunMinutes",
    ),
    Measure("MaxTRESPU", "{}GPUs at once", "GPUs", "user", "", "per.user", "MaxGRESPerUser"),
    Measure("MaxTRESPA", "{}GPUs at once", "GPUs", "account", "", "per.account", "MaxGRESPerAccount"),
    Measure("MaxTRES", "{}GPUs for one job", "GPUs", "job", "per.job", "per.job", "MaxGRESPerJob"),
    Measure("MaxTRESPerNode", "{}GPUs on one node", "GPUs", "node", "per.node", "per.node", "MaxGRESPerNode"),
    Measure(
        "MaxTRESMins",
        "{}GPU time for one job",
        "GPU-minutes",
        "job",
        "minutes.per.job",
        "minutes.per.job",
        "MaxGRESMinutesPerJob",
    ),
)
OF_ASSOCIATIONS = tuple(measure for measure in MEASURES if measure.in_association)


class Holder(NamedTuple):
    """An association (no `qos`), a QOS, or one user's or account's part of a QOS."""

    account: str = ""
    user: str = ""
    partition: str = ""
    qos: str = ""


def gpu_limits(maximums: Any, path: str) -> dict[str, int] | None:
    """By GPU type, with "" for all types together. None where this API version leaves the limit out."""
    for key in ("tres", *path.split(".")):
        maximums = maximums.get(key) if isinstance(maximums, dict) else None
    if not isinstance(maximums, list):
        return None
    limits = {}
    for tres in maximums:
        if isinstance(tres, dict) and tres.get("type") == "gres":
            (name, _, model), count = str(tres.get("name")).partition(":"), tres.get("count")
            if name == "gpu" and isinstance(count, int) and 0 <= count < _NOT_SET:
                limits[model] = count
    return limits


def as_rest(paths: list[str], texts: list[str]) -> dict[str, Any]:
    """sacctmgr's TRES strings in the shape that slurmrestd gives them."""
    tree: dict[str, Any] = {}
    for path, text in zip(paths, texts, strict=True):
        *steps, last = path.split(".")
        branch = tree
        for step in steps:
            branch = branch.setdefault(step, {})
        branch[last] = [
            {"type": "gres", "name": f"gpu:{entry.model}", "count": entry.amount} for entry in gres.gpu_entries(text)
        ]
    return {"tres": tree}
