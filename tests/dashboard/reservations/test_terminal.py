import json
from unittest.mock import ANY

import pytest

from fleet.models import Provider, Reservation
from tests.dashboard.reservations.helpers import at


@pytest.fixture
def create():
    return f"reservation create fix --nodes gpu[01-02] --start {at(1).isoformat()} --end {at(3).isoformat()}"


@pytest.fixture
def run(hpc, gpudeck, api):
    gpudeck.api = api
    return gpudeck.run


def test_create_move_and_cancel_each_ask_first(run, create, slurm):
    status, _, said = run(create, "n\n")
    assert status == 1 and "It hits 1 running job" in said and "alice" in said and "nothing was sent" in said
    assert not Reservation.records.exists()
    assert run(create, "y\n")[:2] == (0, "Confirmed: The nodes are reserved.\n")
    assert run("reservation list")[1].splitlines()[1].split()[::2] == ["fix", "coming", ANY, "gpu[01-02]"]
    end = at(5)
    assert run(f"reservation move fix --end {end.isoformat()} --yes")[0] == 0
    assert Reservation.objects.get().ends_at == end
    assert run("reservation cancel fix")[0] == 1 and slurm.reservations
    assert json.loads(run("reservation cancel fix --json", "yes\n")[1])["state"] == "confirmed"
    assert run("reservation list")[1] == "Nothing is planned.\n"


def test_mistakes_are_named(run, create, hpc, gpudeck, api_of):
    assert "Unknown node: gpu09" in run(f"{create} --nodes gpu09 -y")[2]
    assert "give --end as in" in run(f"{create} --end friday")[2]
    assert "no reservation 'fix'" in run("reservation cancel fix")[2]
    Provider.objects.update(settings=hpc.settings | {"read_only": True})
    assert "On the cluster, type: env TZ=UTC scontrol create" in run(f"{create} -y")[2]
    gpudeck.api = api_of("researcher", "alice")
    assert "Only operators" in run(f"{create} -y")[2] and not Reservation.records.exists()
