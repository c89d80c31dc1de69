"""The adapter and the stand-in against the vendor's specs, and that this check can fail."""

import json

import pytest

from tests.fleet.providers.hydra import specs
from tests.fleet.providers.hydra.helpers import FAILED_PULL, RUNNING_PULL
from tests.standins.base import Request
from tests.standins.hydra import SERVING, A, H, K

pytestmark = pytest.mark.skipif(not specs.FOLDER.is_dir(), reason="the specs are not in ../shared/providers/specs")

PULL = "filesstorages/{storageName}/prepulls"
STORAGE_ROUTES = ["GET filesstorages", f"GET {PULL}", f"POST {PULL}/{{prepullName}}/actions"]
STORAGE_ROUTES += [f"GET {PULL}/{{prepullName}}"]
STORAGE_ROUTES += [f"GET {PULL}/{{prepullName}}/{step}" for step in ("sync-process", "events", "pods")]
CONTRACT = {
    H: ["GET workspaces"],
    f"{H}/workspaces/{{workspace}}": [
        *STORAGE_ROUTES,
        *("GET clusters", "GET finetune/jobs", "GET finetune/jobs/{id}", "DELETE finetune/jobs/{id}"),
        *("GET model-serving", "GET model-serving/{id}", "POST model-serving/{id}/actions"),
    ],
    A: [
        *STORAGE_ROUTES,
        *("GET clusters", "GET node-gpu-info", "GET workspace-quotas"),
        *("PUT workspace-quotas/{workspace}", "PUT workspace-quotas/{workspace}/refresh-cycle"),
    ],
    f"{K}/clusters/{{cluster}}": [
        *("GET nodes", "GET nodes/{name}", "POST nodes/{node}/cordon", "POST nodes/{node}/uncordon"),
        "GET namespaces/{namespace}/pods/{name}/log",
    ],
}


def test_every_route_that_the_adapter_uses(hydra, connect, poll, api, work):
    hydra.add_prepull("llama", "models", "PROCESSING")
    hydra.add_prepull("images", "datasets", "READY", 7)
    connect()
    quota = api.quota("workspace/7")["id"]
    actions = [
        work(api.ask(FAILED_PULL, "rerun")),
        work(api.ask("gpu-a/7/datasets/images", "rerun")),
        work(api.ask(SERVING, "stop")),
        work(api.ask(SERVING, "rerun")),
        work(api.ask("ft-3c1e", "delete", {"params": {"name": "qwen-sft"}})),
        work(api.ask_node("gpu-a-01", "drain", {"reason": "fan"})),
        work(api.ask_node("gpu-a-01", "resume", {})),
        work(api.post(f"quotas/{quota}/set_quota", {"params": {"quota": 6_000_000}})),
        work(api.post(f"quotas/{quota}/set_cycle", {"params": {"cycle": "day"}})),
    ]
    assert {action.state for action in actions} == {"confirmed"}
    for pull in (FAILED_PULL, RUNNING_PULL):
        api.get(f"jobs/{api.job(pull)['id']}/log")
    hydra.clear()
    hydra.nodes = []
    poll("servings", "prepulls", "nodes")
    hydra.old = True
    poll("jobs")

    used = {f"{request.method} {specs.operation_of(request)[1]}" for request in hydra.requests}
    assert used == {route.replace(" ", f" {prefix}/") for prefix, routes in CONTRACT.items() for route in routes}
    assert len(hydra.exchanges) == len(hydra.requests)
    assert [fault for request in hydra.requests for fault in specs.request_faults(request)] == []
    assert [fault for exchange in hydra.exchanges for fault in specs.reply_faults(*exchange)] == []


def request(method, path, body=None, **query):
    return Request(method, path, {name: [value] for name, value in query.items()}, {}, body and json.dumps(body))


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (request("POST", f"{H}/workspaces/7/finetune/jobs/ft/stop"), "no route"),
        (request("POST", f"{A}/workspace-quotas/7"), "no route"),
        (request("GET", f"{H}/workspaces", pageSize="5"), "no parameter pageSize"),
        (request("GET", f"{K}/clusters/a/nodes", page="one"), "page is not of type integer"),
        (request("GET", f"{H}/workspaces/nlp/model-serving"), "workspace is not of type integer"),
        (request("PUT", f"{A}/workspace-quotas/7", {"quota": 5}), "body.quota is not of type string"),
        (request("PUT", f"{A}/workspace-quotas/7", {"unlimited": True}), "no field body.unlimited"),
        (request("POST", f"{H}/workspaces/7/model-serving/x/actions", {"action": "PAUSE"}), "cannot be 'PAUSE'"),
        (request("POST", f"{K}/clusters/a/nodes/n/cordon", {"reason": "fan"}), "no body"),
    ],
)
def test_a_wrong_request_is_caught(wrong, words):
    (fault,) = specs.request_faults(wrong)
    assert words in fault


@pytest.mark.parametrize(
    ("path", "status", "body", "words"),
    [
        (f"{K}/clusters/a/nodes", 200, {"items": [{"status": {"phase": "Ready"}}]}, "no field reply.items[].status.ph"),
        (f"{K}/clusters/a/nodes", 200, {"items": [{"status": {"gpuTotal": 8}}]}, "gpuTotal is not of type string"),
        (f"{A}/workspace-quotas", 200, {"items": [{"nextRefreshTime": "soon"}]}, "cannot be 'soon'"),
        (f"{H}/workspaces", 403, {"code": 7}, "no field reply.code"),
    ],
)
def test_a_wrong_reply_is_caught(path, status, body, words):
    (fault,) = specs.reply_faults(request("GET", path), status, body)
    assert words in fault
