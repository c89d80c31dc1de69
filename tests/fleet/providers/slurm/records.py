"""Slurm's records of accounts and reservations, for tests in several files."""

from tests.support.fake_slurm import NOW, boxed


def association(account, user="", parent="", total=(), minutes=(), each_job=(), **fields):
    tres = {"total": total, "group": {"minutes": minutes, "active": []}, "per": {"job": each_job}}
    return {
        "account": account,
        "user": user,
        "parent_account": parent,
        "qos": ["normal"],
        "max": {"tres": tres},
    } | fields


def reservation(nodes="gpu02", cores=None, **fields):
    window = {"start_time": boxed(NOW - 60), "end_time": boxed(NOW + 86_400)}
    specified = [{"node": name, "core": text} for name, text in (cores or {}).items()]
    return {"name": "course", "node_list": nodes, "core_specializations": specified, **window} | fields
