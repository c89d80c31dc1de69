import pytest

from tests.fleet.providers.slurm.records import reservation

pytestmark = pytest.mark.usefixtures("clock", "mail")


def test_a_watch_is_met_once_and_only_by_current_data(provider, slurm, wait, mail, api_of):
    api = api_of("researcher", "bob")
    for wrong in ({"model": "h100", "gpus": 1}, {"model": "a100", "gpus": 9}, {"model": "a100", "gpus": 0}):
        assert api.post("watches", wrong).status_code == 422
    api.post("watches", {"model": "A100", "gpus": 6})
    api.post("watches", {"model": "a100", "gpus": 5, "one_node": True})
    slurm.token, token = "changed", slurm.token
    wait()
    assert mail.messages == []
    slurm.token = token
    wait(2)
    assert mail.subjects("bob") == ["6 A100 GPUs are free"]
    assert [bool(watch["met_at"]) for watch in api.items("watches")] == [True, False]


def test_a_watch_counts_the_reservation_of_its_owner(slurm, provider, wait, mail, api_of):
    slurm.reservations = [reservation(users="bob")]
    wait()
    for name in ("alice", "bob"):
        api_of("researcher", name).post("watches", {"model": "a100", "gpus": 4, "one_node": True})
    wait()
    assert (mail.subjects("alice"), mail.subjects("bob")) == ([], ["4 A100 GPUs are free on one node"])
