"""Which of Slurm's limits a job counts against."""

from fleet.providers.reports import JobReport, QuotaReport
from fleet.providers.slurm.quotas import WallLimits, accounts_above


def quota_covers(limits: WallLimits, quota: QuotaReport, job: JobReport) -> bool:
    """Reads the key that `quotas.Limit` makes, as in `account=vision,user=alice/GrpTRES/a100`."""
    whose, _, rest = quota.key.partition("/")
    holder = {name: value for name, _, value in (part.partition("=") for part in whose.split(","))}
    model, partitions = rest.partition("/")[2], job.partition.split(",")
    if model.lower() not in ("", job.gpu_model.lower()) or holder.get("user", job.owner) != job.owner:
        return False
    if "qos" in holder:
        of_partitions = (limits.get("partitions", {}).get(name, (None, None))[1] for name in partitions)
        return holder["qos"] in (job.qos, *of_partitions) and holder.get("account", job.project) == job.project
    if "user" in holder:
        return holder.get("account") == job.project and holder.get("partition", partitions[0]) in partitions
    return holder.get("account") in accounts_above(limits, job.project)
