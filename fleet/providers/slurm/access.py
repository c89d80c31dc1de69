"""Who may submit where, as facts for the finder. Names are joined, because every poll copies the provider's facts."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from fleet.providers.slurm import schemas
from fleet.providers.slurm.schemas import count, words


def partition_rules(partitions: Iterable[schemas.Partition]) -> dict[str, dict[str, Any]]:
    """By partition, only what is set. From API v0.0.39 to v0.0.44, slurmrestd leaves out ReqResv and RootOnly."""
    return {item.name: _rules(item) for item in partitions}


def _rules(item: schemas.Partition) -> dict[str, Any]:
    qos = item.qos if isinstance(item.qos, schemas.PartitionQos) else schemas.Admitted()
    accounts, allowed_qos = (
        _names(item.allowed_accounts or item.accounts.allowed),
        _names(item.allowed_qos or qos.allowed),
    )
    flags = set(words(item.flags))
    least = count(item.minimum_nodes_per_job or item.minimums.nodes)
    rules = {
        "allow_accounts": accounts,
        "allow_qos": allowed_qos,
        "allow_groups": _names(item.allowed_groups or item.groups.allowed),
        # Slurm ignores these two where it has a list of those allowed.
        "deny_accounts": not accounts and _names(item.denied_accounts or item.accounts.deny),
        "deny_qos": not allowed_qos and _names(item.denied_qos or qos.deny),
        "min_nodes": least != 1 and least,
        "needs_reservation": bool(flags & {"REQ_RESV", "RESERVATION_REQUIRED"}),
        "root_only": "ROOT_ONLY" in flags,
    }
    most = count(item.maximums.nodes if item.maximum_nodes_per_job is None else item.maximum_nodes_per_job)
    return {name: value for name, value in rules.items() if value} | ({} if most is None else {"max_nodes": most})


def _names(text: str | None) -> list[str]:
    return [] if text == "ALL" else sorted(filter(None, (text or "").split(",")))


def association_qos(associations: Iterable[schemas.Association]) -> dict[str, str]:
    """As in {"normal;high,normal": "vision/alice/ nlp/alice/gpu"}: the default QOS, all of them, and whose they are."""
    found = defaultdict(set)
    for item in associations:
        if item.user:
            default = item.default.qos if isinstance(item.default.qos, str) else ""
            key = f"{default};{','.join(sorted(filter(None, item.qos or ())))}"
            found[key].add(f"{item.account}/{item.user}/{item.partition or ''}")
    return {key: " ".join(sorted(holders)) for key, holders in found.items()}


def default_accounts(associations: Iterable[schemas.Association]) -> dict[str, str]:
    """As in {"vision": "alice,carol"}."""
    found = defaultdict(set)
    for item in associations:
        if item.user and item.is_default:
            found[item.account].add(item.user)
    return {account: ",".join(sorted(users)) for account, users in found.items()}
