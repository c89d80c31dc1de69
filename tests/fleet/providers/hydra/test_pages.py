from tests.fleet.providers.hydra.conftest import FAILED_PULL, RUNNING_PULL
from tests.standins.hydra import SERVING, STOPPED_SERVING
from tests.support.web import dialog, press, words


def test_what_is_reported_shows(connect, api, browse):
    connect()
    client = browse("operator")
    expected = {
        f"/jobs/{api.job('ft-3c1e')['id']}/": ["qwen-sft", "25%", "nvidia-gpu", "Delete", "only way to end it"],
        f"/jobs/{api.job(STOPPED_SERVING)['id']}/": ["embedder", "Qwen", "Replicas", "Start"],
        f"/jobs/{api.job(FAILED_PULL)['id']}/": ["SyncFailed", "Started: Loading", "files.example.org"],
        f"/jobs/{api.job(RUNNING_PULL)['id']}/": ["Progress 43%", "datasets"],
        f"/jobs/{api.job(RUNNING_PULL)['id']}/log/": ["copied 12 files", "corpus-pod/sidecar"],
        f"/nodes/{api.node('gpu-a-01')['id']}/": ["A800", "Cordon", "71%", "64%", "38%", "640 GiB"],
        "/quotas/": ["nlp", "5,000,000", "each month", "models on gpu-a", "2,048", "Bound", "Set cycle"],
    }
    for path, wanted in expected.items():
        page = words(client.get(path))
        assert [text for text in wanted if text not in page] == [], page


def test_each_action_works_through_its_dialog(hydra, connect, api, browse):
    connect()
    client, quota, node = browse("operator"), api.quota("workspace/7")["id"], api.node("gpu-a-01")["id"]
    assert "costs money" in words(dialog(client, "job", api.job(STOPPED_SERVING)["id"], "rerun"))
    actions = [
        press(client, "job", api.job(FAILED_PULL)["id"], "rerun"),
        press(client, "job", api.job(SERVING)["id"], "stop"),
        press(client, "job", api.job(STOPPED_SERVING)["id"], "rerun"),
        press(client, "job", api.job("ft-3c1e")["id"], "delete", param_name="qwen-sft"),
        press(client, "node", node, "drain", reason="fan"),
        press(client, "node", node, "resume"),
        press(client, "quota", quota, "set_quota", param_quota="7000000"),
        press(client, "quota", quota, "set_cycle", param_cycle="day"),
    ]
    labels = ["Rerun", "Stop", "Start", "Delete", "Cordon", "Uncordon", "Set quota", "Set cycle"]
    assert [(action.verb_label, action.state) for action in actions] == [(label, "confirmed") for label in labels]
    assert (hydra.quotas[0]["quota"], hydra.quotas[0]["refreshCycle"]) == ("7000000", "REFRESH_CYCLE_DAY")


def test_training_shows_and_outlasts_the_job(hydra, connect, poll, api, browse):
    connect("jobs")
    client, path = browse("viewer"), f"/jobs/{api.job('ft-3c1e')['id']}/"
    page = words(client.get(path))
    assert [text for text in ("120 of 480", "Last loss 0.91", "Eval loss", "Learning rate") if text not in page] == []
    assert "Reward" not in page
    hydra.jobs[0]["metrics"].append({"currentSteps": 130, "loss": "NaN"})
    hydra.jobs[0]["status"] = "FAILED"
    poll("jobs")
    poll("jobs")
    assert "NaN from step 130" in words(client.get(path))
