from contextlib import closing

import pytest

from fleet.actions import engine
from fleet.models import Action
from tests.dashboard.alerts.fixtures import clock, mail, mail_server, run_worker  # noqa: F401
from tests.dashboard.cli.server import gpudeck  # noqa: F401
from tests.standins.kubernetes import Kubernetes
from tests.support import kube_objects
from tests.support.fake_slurm import boxed


@pytest.fixture
def hpc(provider, slurm):
    """The stand-in cluster, which now also takes changes to its reservations."""
    other_actions = slurm.act

    def act(route, body):
        if "/reservation" not in route:
            return other_actions(route, body)
        if not slurm.obeys:
            return 200, {}
        name = body["name"] if route.startswith("POST") else route.rpartition("/")[2]
        record = next((item for item in slurm.reservations if item["name"] == name), {})
        slurm.reservations = [item for item in slurm.reservations if item is not record]
        if route.startswith("POST"):
            times = {key: boxed(value) for key, value in body.items() if key.endswith("_time")}
            lists = {key: ",".join(body[key]) for key in ("node_list", "users", "accounts") if key in body}
            slurm.reservations.append(record | body | times | lists)
        return 200, {}

    slurm.act = act
    return provider


@pytest.fixture
def kube(add_provider, poll):
    """Three nodes. On gpu01, bob has a pod with no deadline."""
    with closing(Kubernetes()) as server:
        server.nodes += [kube_objects.node(name, {kube_objects.GPU: "4"}) for name in ("k2", "k3")]
        server.provider = add_provider(server.settings(same_usernames=True), "k8s", "kubernetes")
        poll()
        server.cordoned = lambda: [it["metadata"]["name"] for it in server.nodes if it["spec"].get("unschedulable")]
        yield server


@pytest.fixture
def settle(run_worker, monkeypatch):  # noqa: F811
    """An evaluation, the actions that it asks for, and the evaluation that follows them."""
    monkeypatch.setattr(engine, "FIRST_CHECK_DELAYS", [0])

    def run():
        run_worker()
        for action in Action.objects.filter(due_at__isnull=False).order_by("pk"):
            engine.advance(action.pk)
        run_worker()

    return run
