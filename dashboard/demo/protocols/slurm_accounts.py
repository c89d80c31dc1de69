"""slurmrestd's records of the accounts: their tree, limits, coordinators and fair-share."""

from typing import Any

from dashboard.demo.simulation.hardware import MINUTE, Platform
from dashboard.demo.simulation.scheduler import World
from dashboard.demo.simulation.workloads import COORDINATORS, DEPARTMENTS, DESCRIPTIONS, PROJECTS, shares_of_work

Record = dict[str, Any]

CLUSTER = Platform.SLURM.value
_PARENTS = dict.fromkeys(DEPARTMENTS, "root") | {name: above for above, names in DEPARTMENTS.items() for name in names}


def boxed(number: float | None) -> Record:
    """A number as slurmrestd wraps one that may be unset or infinite."""
    return {"set": number is not None, "infinite": False, "number": number or 0}


def gpu_tres(count: int | None) -> list[Record]:
    return [] if count is None else [{"type": "gres", "name": "gpu", "id": 1001, "count": count}]


def accounts() -> list[Record]:
    def coordinators(name: str) -> list[Record]:
        line = (name, _PARENTS[name])
        return [{"name": COORDINATORS[above], "direct": above == name} for above in line if above in COORDINATORS]

    own = ({"name": name, "description": DESCRIPTIONS[name], "coordinators": coordinators(name)} for name in _PARENTS)
    return [{"name": "root"}, *own]


def associations(world: World) -> list[Record]:
    quotas, common = world.quotas, {"cluster": CLUSTER, "qos": ["normal"]}
    records: list[Record] = [{"account": "root", **common}]
    records += [{"account": name, "parent_account": "root", **common} for name in DEPARTMENTS]
    for name in PROJECTS:
        tres = {"group": {"minutes": gpu_tres(quotas.minutes[name])}}
        at_once = {"total": gpu_tres(quotas.at_once[name])} if name in quotas.at_once else {}
        records.append({"account": name, "parent_account": _PARENTS[name], "max": {"tres": tres | at_once}, **common})
    return records + [{"account": it.project, "user": it.name, **common} for it in world.past.people]


def shares(world: World) -> list[Record]:
    """As under Fair Tree, where shares count among siblings and only users get a factor. They follow the limits."""
    quotas, work = world.quotas, shares_of_work(world.past.people)
    given = {name: max(1, round(100 * quotas.minutes[name] / sum(quotas.minutes.values()))) for name in PROJECTS}
    given |= {above: sum(given[name] for name in names) for above, names in DEPARTMENTS.items()}
    spent = quotas.spent | {above: sum(quotas.spent[name] for name in names) for above, names in DEPARTMENTS.items()}

    def record(name: str, parent: str, own: int, among: int, minutes: float) -> Record:
        parts = {"shares_normalized": own / among, "usage_normalized": minutes / sum(quotas.spent.values())}
        return {"name": name, "parent": parent, "shares": boxed(own), **{key: boxed(parts[key]) for key in parts}}

    records: list[Record] = [{"name": "root", "type": ["ASSOCIATION"]}]
    for name, parent in _PARENTS.items():
        among = sum(given[other] for other in _PARENTS if _PARENTS[other] == parent)
        usage = {"usage": [{"name": "gres/gpu", "value": int(spent[name] * MINUTE)}]}
        records.append(record(name, parent, given[name], among, spent[name]) | {"type": ["ASSOCIATION"], "tres": usage})
    for name in PROJECTS:
        members = {person.name: part for person, part in work.items() if person.project == name}
        own = {user: round(part / min(members.values())) for user, part in members.items()}
        whole, among = sum(members.values()), sum(own.values())
        about = {"type": ["USER"], "fairshare": {"factor": boxed(quotas.fair_share(name))}}
        records += [record(user, name, own[user], among, spent[name] * members[user] / whole) | about for user in own]
    return records
