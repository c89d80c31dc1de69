from datetime import timedelta

from django.utils import timezone

from fleet.models import Action, AuditEntry, Reservation
from tests.support.fake_slurm import boxed


def at(hours):
    """In whole minutes, as a form gives it."""
    return timezone.now().replace(second=0, microsecond=0) + timedelta(hours=hours)


def window(name="fix", nodes=("gpu01",), start=1, end=3, **more):
    times = {"starts_at": at(start).isoformat(), "ends_at": at(end).isoformat()}
    return {"name": name, "nodes": list(nodes), "maintenance": True, "projects": []} | times | more


def made_outside(name="course", nodes="gpu02", start=5, end=7, **fields):
    times = {"start_time": boxed(int(at(start).timestamp())), "end_time": boxed(int(at(end).timestamp()))}
    return {"name": name, "node_list": nodes, "users": "bob"} | times | fields


def stored():
    return [list(rows.values()) for rows in (Reservation.records, Action.objects, AuditEntry.objects)]


def texts(mail, name, about=""):
    theirs = [item for item in mail.messages if item["To"] == f"{name}@example.org"]
    return [f"{item['Subject']}\n{item.get_content()}" for item in theirs if about in item["Subject"].lower()]
