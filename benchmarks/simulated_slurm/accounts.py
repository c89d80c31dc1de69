"""The tree of accounts: departments of labs, each lab with ten people, of whom the first coordinates it."""

from benchmarks.simulated_slurm.records import LAB_SIZE, Record, boxed, lab_of, user_name

DEPARTMENT_SIZE = 25  # labs


def department_of(lab: int) -> str:
    return f"department{lab // DEPARTMENT_SIZE:02}"


def accounting_replies(people: int) -> dict[str, Record]:
    labs = {lab_of(number, people): department_of(number) for number in range(people // LAB_SIZE)}
    parents = dict.fromkeys(labs.values(), "root") | labs
    members = [(lab_of(number, people), user_name(number)) for number in range(people)]
    common = {"cluster": "hpc", "qos": ["normal"]}

    def share(name: str, parent: str, among: int, of_all: int, kind: str) -> Record:
        parts = {"shares": boxed(1), "shares_normalized": boxed(1 / among), "usage_normalized": boxed(1 / of_all)}
        return {"name": name, "parent": parent, "type": [kind], "fairshare": {"factor": boxed(0.5)}, **parts}

    departments = len(parents) - len(labs)
    shares = [{"name": "root", "type": ["ASSOCIATION"]}]
    shares += [share(name, "root", departments, departments, "ASSOCIATION") for name in parents if name not in labs]
    shares += [share(name, parent, DEPARTMENT_SIZE, len(labs), "ASSOCIATION") for name, parent in labs.items()]
    shares += [share(user, lab, LAB_SIZE, people, "USER") for lab, user in members]
    associations = [{"account": "root", **common}, {"account": "root", "user": "root", **common}]
    associations += [{"account": name, "parent_account": parent, **common} for name, parent in parents.items()]
    associations += [{"account": lab, "user": user, **common} for lab, user in members]
    accounts = [{"name": lab, "coordinators": [{"name": user}]} for lab, user in members[: len(labs)]]
    return {
        "GET slurm/shares": {"shares": {"shares": shares}},
        "GET slurmdb/associations": {"associations": associations},
        "GET slurmdb/accounts": {"accounts": accounts},
    }
