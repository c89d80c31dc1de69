"""A hub and the cluster that runs its servers, in one site."""

from contextlib import closing

import pytest

from fleet.providers.jupyterhub import jobs
from jobs.models import Attempt, Job
from tests.standins.jupyterhub import JupyterHub, now
from tests.support.kube_objects import GPU
from tests.support.web import words

ALICE = {"hub.jupyter.org/username": "alice"}


@pytest.fixture
def hub(kube, add_provider, monkeypatch):
    monkeypatch.setattr(jobs, "SETTLE_SECONDS", 0)
    kube.clear()
    with closing(JupyterHub()) as server:
        del server.users["bob"]
        server.alice.started = now(seconds=600)  # as old as its pod
        add_provider(server.settings(site="hpc", same_usernames=True), "hub", "jupyterhub")
        yield server


def add_pod(kube, name="jupyter-alice", namespace="hub", component="singleuser-server", gpus=1, **more):
    labels = {"app.kubernetes.io/component": component}
    return kube.add_pod(name, {GPU: str(gpus)}, namespace=namespace, annotations=ALICE, labels=labels, **more)


def joined():
    return sorted(Job.objects.filter(front__isnull=False).values_list("label", "front__partition"))


@pytest.mark.parametrize("names_its_pods", [True, False])
def test_a_server_and_its_pod_count_once(hub, kube, connect, api, browse, names_its_pods):
    if not names_its_pods:
        hub.scopes.remove("admin:server_state")
    add_pod(kube)
    add_pod(kube, "dask-worker", component="dask-worker", gpus=2)
    connect()
    assert joined() == [("hub/jupyter-alice", "small")]
    assert sorted((job["name"], job["kind"], job["owner"]) for job in api.items("jobs")) == [
        ("dask-worker", "batch", "alice"),
        ("default server", "server", "alice"),
    ]
    alice, log = browse("researcher", "alice"), f"/jobs/{api.job('alice/')['id']}/log/"
    assert alice.get("/").context["running"]["gpu_count"] == 3
    assert sorted(Attempt.objects.filter(covered=False).values_list("gpus", flat=True)) == [1, 2]
    assert "gpu01" in words(alice.get("/servers/"))
    assert "epoch 2" in words(alice.get(log)) and "/jupyter-alice/" in kube.requests[-1].path
    assert browse("researcher", "bob").get(log).status_code == 403


def test_the_pod_of_a_server_of_the_same_name_on_another_hub_is_not_joined(hub, kube, connect):
    add_pod(kube)
    add_pod(kube, namespace="other-hub")
    connect()
    assert joined() == [("hub/jupyter-alice", "small")]


def test_a_new_servers_pod_that_is_seen_first_moves_to_it(hub, kube, connect, poll, browse):
    hub.scopes.remove("admin:server_state")
    add_pod(kube, "still-ending")
    connect()
    new = add_pod(kube, gpus=2, age=0)
    new["metadata"]["creationTimestamp"] = (asked_at := now())
    poll("jobs")
    hub.alice.options = {"profile": "large"}
    hub.alice.end().begin().finish().started = asked_at
    poll("jobs")
    assert joined() == [("hub/jupyter-alice", "large"), ("hub/still-ending", "small")]
    assert browse("viewer").get("/").context["running"]["gpu_count"] == 3
    assert Job.objects.get(partition="small").ended
