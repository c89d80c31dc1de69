"""What a reservation holds, and for whom."""

import pytest

from fleet.models import Reservation
from fleet.providers.slurm import wire
from fleet.providers.slurm.reservations import reservation_reports


@pytest.mark.parametrize(
    ("access", "admitted"),
    [
        ({"users": "bob,alice"}, True),
        ({"users": "bob"}, False),
        ({"users": "-bob"}, True),
        ({"users": "-bob,-alice"}, False),
        ({"accounts": "vision"}, True),
        ({"accounts": "science"}, True),
        ({"accounts": "nlp"}, False),
        ({"accounts": "-nlp"}, True),
        ({"accounts": "-science"}, False),
        ({"users": "alice", "accounts": "vision"}, True),
        ({"users": "alice", "accounts": "science"}, False),
        ({"users": "alice", "accounts": "-vision"}, False),
        ({"users": "-alice", "accounts": "vision"}, False),
        ({"users": "-bob", "accounts": "science"}, True),
        ({"users": "alice", "flags": ["TIME_FLOAT"]}, False),
        ({"groups": "lab"}, None),
        ({"groups": "lab", "accounts": "nlp"}, False),
        ({}, None),
    ],
)
def test_whom_a_reservation_admits(access, admitted):
    [report] = reservation_reports([wire.Reservation("course", 1_800_000_000, node_list="gpu01", **access)])
    assert report.admits("alice", ["vision", "science", "root"]) is admitted


def test_what_a_reservation_holds_is_stored(slurm, provider, poll):
    window = {"start_time": 4_000_000_000, "node_list": "gpu[01-02]"}
    cores = [{"node": "gpu01", "core": "0,2-31"}, {"node": "gpu02", "core": "4"}]
    slurm.reservations = [
        {"name": "whole", "tres": "cpu=64", "users": "-bob", "flags": ["DAILY"], "core_specializations": [], **window},
        {"name": "part", "tres": "cpu=32,gres/gpu:a100=1,gres/gpu=3", "core_specializations": cores, **window},
        {"name": "part on 22.05", "tres": "cpu=2", "core_spec_cnt": 1, "accounts": "vision,nlp", **window},
    ]
    poll("nodes")
    whole, part, old = (row.as_report() for row in Reservation.objects.order_by("pk"))
    assert (whole.whole_nodes, whole.users, whole.repeats) == (True, ["-bob"], "daily")
    assert (part.whole_nodes, part.cores, part.gpus) == (False, {"gpu01": 31, "gpu02": 1}, {"a100": 1, "": 2})
    assert (old.whole_nodes, old.gpus, old.accounts) == (False, {}, ["vision", "nlp"])
