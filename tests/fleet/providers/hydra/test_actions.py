import pytest

from fleet.actions import engine
from tests.fleet.providers.hydra.helpers import FAILED_PULL, RUNNING_PULL, attempts, pick
from tests.standins.hydra import SERVING, STOPPED_SERVING, ago


def test_what_cannot_be_done_says_why(connect, api):
    connect("jobs", "servings", "prepulls")
    for job, verb, words in [
        ("ft-3c1e", "stop", "Deleting it is the only way"),
        ("ft-done", "rerun", "cannot rerun a fine-tune job"),
        (SERVING, "rerun", "not stopped"),
        (STOPPED_SERVING, "stop", "already stopped"),
        (RUNNING_PULL, "stop", "cannot stop a pre-pull"),
        (RUNNING_PULL, "rerun", "not ended"),
    ]:
        response = api.ask(job, verb)
        assert response.status_code == 409
        assert words in response.json()["detail"]
        assert "time limit" in api.job(job)["blocked_actions"]["extend"]


def test_stop_and_start_a_serving(hydra, connect, poll, api, work):
    provider = connect("servings")
    seen = api.job(SERVING)["attempt"]
    assert work(api.ask(SERVING, "stop")).state == "confirmed"
    started = work(api.ask(SERVING, "rerun"))
    assert (started.state, started.verb_label, api.job(SERVING)["state"]) == ("confirmed", "Start", "starting")
    hydra.servings[0]["status"] = "RUNNING"
    poll("servings")
    assert attempts(provider, SERVING) == ["stopped", ""]
    assert api.job(SERVING)["started_at"]
    assert api.ask(SERVING, "stop", {"attempt": seen}).status_code == 409
    assert [request.json["action"] for request in hydra.writes] == ["STOP", "START"]


def test_a_start_is_for_operators_and_is_never_sent_twice(hydra, connect, api, api_of, work):
    connect("servings")
    assert api_of("researcher").ask(STOPPED_SERVING, "rerun").status_code == 403
    hydra.fault = lambda request: (504, {}) if request.method == "POST" else None
    action = work(api.ask(STOPPED_SERVING, "rerun"))
    engine.advance(action.pk)
    action.refresh_from_db()
    assert action.state == "unknown"
    hydra.servings[1]["status"] = "DEPLOYING"  # it had got through after all
    engine.advance(action.pk)
    action.refresh_from_db()
    assert (action.state, len(hydra.writes)) == ("confirmed", 1)


def test_a_start_that_fails_at_once(hydra, connect, api, work):
    connect("servings")
    hydra.fault = lambda request: hydra.servings[1].update(status="FAILED") or (200, {}) if request.body else None
    action = work(api.ask(STOPPED_SERVING, "rerun"))
    assert (action.state, action.message) == ("failed", "Hydra started it, and it failed.")
    assert api.job(STOPPED_SERVING)["actions"] == ["stop"]


def test_rerun_a_prepull(hydra, connect, poll, api, work):
    provider = connect("prepulls")
    assert work(api.ask(FAILED_PULL, "rerun")).state == "confirmed"
    assert pick(api.job(FAILED_PULL), "state", "reason", "events") == ("queued", None, [])
    hydra.prepulls[0] |= {"status": {"phase": "READY"}, "lastSync": ago(seconds=0)}
    poll("prepulls")
    assert attempts(provider, FAILED_PULL) == ["failed", "succeeded"]


def test_delete_needs_the_name_typed(hydra, connect, poll, api, work):
    connect("jobs")
    for params in ({}, {"name": "ft-3c1e"}):
        assert api.ask("ft-3c1e", "delete", {"params": params}).status_code == 422
    for native_id, name in (("ft-3c1e", "qwen-sft"), ("ft-done", "ft-done")):
        action = work(api.ask(native_id, "delete", {"params": {"name": name}}))
        assert (action.state, action.verb_label) == ("confirmed", "Delete")
    poll("jobs")
    assert pick(api.job("ft-3c1e"), "state", "reason", "actions") == ("stopped", "Deleted", [])
    assert pick(api.job("ft-done"), "state", "actions") == ("succeeded", [])
    assert [job["id"] for job in hydra.jobs] == ["ft-wait"]


@pytest.mark.parametrize("change", [{"status": "COMPLETED"}, {"creationTimestamp": ago(seconds=5)}])
def test_a_job_that_has_ended_or_been_replaced_is_not_deleted(hydra, connect, api, work, change):
    connect("jobs")
    hydra.jobs[0] |= change
    action = work(api.ask("ft-3c1e", "delete", {"params": {"name": "qwen-sft"}}))
    assert (action.state, hydra.writes) == ("failed", [])
    assert "since you looked" in action.message


def test_an_accepted_call_with_no_effect_is_not_confirmed(hydra, connect, api, work):
    connect()
    hydra.fault = lambda request: None if request.method == "GET" else (200, {})
    quota = api.quota("workspace/7")["id"]
    responses = [
        api.ask(SERVING, "stop"),
        api.ask(STOPPED_SERVING, "rerun"),
        api.ask(FAILED_PULL, "rerun"),
        api.ask("ft-3c1e", "delete", {"params": {"name": "qwen-sft"}}),
        api.ask_node("gpu-a-01", "drain", {"reason": "fan"}),
        api.post(f"quotas/{quota}/set_quota", {"params": {"quota": 5_000_001}}),
        api.post(f"quotas/{quota}/set_cycle", {"params": {"cycle": "day"}}),
    ]
    assert [work(response).state for response in responses] == ["sent"] * 7


def test_a_missing_right_is_known_by_its_id(hydra, connect, api, work):
    connect("servings")
    hydra.fault = lambda request: (500, {"id": "USER-PERMISSION_DENIED"}) if request.body else None
    action = work(api.ask(SERVING, "stop"))
    assert (action.state, "does not let gpudeck" in action.message) == ("failed", True)


@pytest.mark.both_databases  # it stores the largest 64-bit integer
def test_set_a_quota(hydra, connect, api, work):
    connect("quotas")

    def set_to(verb="set_quota", **params):
        return api.post(f"quotas/{api.quota('workspace/7')['id']}/{verb}", {"params": params})

    assert work(set_to(quota=2**63 - 1)).message == "The quota is 9,223,372,036,854,775,807."
    assert work(set_to(quota=0, unlimited=True)).state == "confirmed"
    assert pick(api.quota("workspace/7"), "limit", "unlimited") == (None, True)
    assert work(set_to("set_cycle", cycle="week")).state == "confirmed"
    assert api.quota("workspace/7")["window"] == "each week"
    refused = work(set_to(quota=5))
    assert (refused.state, "below the allocated quota" in refused.message) == ("failed", True)
    assert hydra.writes[-1].json == {"quota": "5", "unlimitedQuota": False}
    wrong = [set_to(quota=-1), set_to(quota=2**63), set_to(), set_to("set_cycle", cycle="year")]
    assert [response.status_code for response in wrong] == [422] * 4


def test_cordon_hits_the_node_of_the_right_cluster(hydra, connect, api, work):
    hydra.add_node("gpu-b", "gpu-a-01")
    connect("nodes")
    name = "gpu-b/gpu-a-01"
    action = work(api.ask_node(name, "drain", {"reason": "fan"}))
    assert (action.state, action.verb_label) == ("confirmed", "Cordon")
    assert [node["spec"] for node in hydra.nodes] == [{}, {}, {"unschedulable": True}]
    assert pick(api.node(name), "state", "gpus_free", "actions") == ("draining", 0, ["resume"])
    action = work(api.ask_node(name, "resume", {}))
    assert (action.state, action.verb_label, api.node(name)["gpus_free"]) == ("confirmed", "Uncordon", 2)
