import pytest

from fleet.models import Identity
from jobs.models import Job
from tests.fleet.providers.dhbw.helpers import STUDIO, stored
from tests.standins.dhbw import ADA, BOB, ago, problem

WHY = {"reason": "fan"}

FEEDS = ("account", "servers", "jobs", "nodes", "machines")


@pytest.fixture
def feeds():
    return FEEDS


def test_stop_is_bound_to_the_attempt(cloud, uni, api, work):
    cloud.jobs["j-running"] |= {"state": "queued", "evictions": 1}
    assert (work(api.ask("j-running", "stop")).state, cloud.writes) == ("failed", [])
    assert work(api.ask("j-running", "stop")).state == "confirmed"
    assert (stored("j-running").state, stored("j-running").started_at) == ("stopped", None)


def test_a_stop_that_deletes_the_record_of_an_ended_job_says_so(cloud, uni, api, work, poll):
    def fault(request):
        if request.method == "DELETE":
            cloud.jobs["j-running"] |= {"state": "succeeded", "ended": ago()}

    cloud.fault = fault
    action = work(api.ask("j-running", "stop"))
    assert action.state == "failed" and "deleted its record" in action.message
    poll("jobs")
    job = stored("j-running")
    assert (job.state, job.details["GPU class"]) == ("lost", "general-medium") and "deleted its record" in job.reason


def test_rerun_submits_the_same_work(cloud, connect, api, work, poll):
    more = {"command": "", "notebook": "fit.ipynb", "working_dir": "lab", "llm_project": "speech", "guaranteed": True}
    cloud.add_job("j-nameless", name="j-nameless", state="succeeded", ended=ago(), max_hours=0.5, **more)
    connect()
    poll("jobs")
    assert [work(api.ask(job_id, "rerun")).state for job_id in ("j-failed", "j-nameless")] == ["confirmed"] * 2
    common = {"project": "vision", "gpu_class": "general-medium"}
    command = cloud.jobs["j-failed"]["command"]
    assert [request.json for request in cloud.writes] == [
        common | {"name": "failed", "command": command, "max_hours": 4, "llm_project": "none", "preemptible": True},
        common | {"notebook": "fit.ipynb", "working_dir": "lab", "max_hours": 0.5, "llm_project": "speech"},
    ]
    assert sorted(Job.objects.filter(name="failed").values_list("state", flat=True)) == ["failed", "queued"]


def test_only_the_token_owners_ended_jobs_can_be_rerun(cloud, uni, api, work):
    assert work(api.ask("j-queued", "stop")).state == "confirmed"
    assert "only their own" in api.job("j-queued")["blocked_actions"]["rerun"]
    assert "Stop it first" in api.job("j-running")["blocked_actions"]["rerun"]
    cloud.email = BOB
    assert (work(api.ask("j-failed", "rerun")).state, len(cloud.writes)) == ("failed", 1)


@pytest.mark.parametrize(("carried_out", "state"), [(True, "confirmed"), (False, "unknown")])
def test_a_rerun_with_no_answer_is_never_repeated(cloud, uni, api, work, lose_answers, look_again, carried_out, state):
    cloud.add_job("j-earlier-copy", name="failed")
    lose_answers("POST", carried_out)
    action = work(api.ask("j-failed", "rerun"))
    cloud.add_job("j-unrelated")
    assert (look_again(action).state, len(cloud.writes)) == (state, 1)


def test_a_rerun_warns_that_it_writes_to_the_same_folder(uni):
    rerun = uni.offline_adapter().job_abilities(stored("j-failed").as_report())["rerun"]
    assert "may overwrite the output and checkpoints in ~/jobs/failed" in rerun.consequence


def calls(cloud):
    return [(request.method, request.json) for request in cloud.writes]


def states(name):
    return list(Job.objects.filter(native_id=name).order_by("pk").values_list("state", flat=True))


def test_only_valid_combinations_are_offered(api, start, cloud):
    [param] = api.items("providers")[0]["action_params"]["start_server"]
    assert [value for value, _ in param["choices"]] == [
        "vision/cpu",
        "vision/gpu/general-medium",
        "speech/cpu",
        "speech/gpu/general-medium",
        "speech/gpu/general-large",
    ]
    assert start("speech/gpu/general-small").status_code == 422
    assert cloud.writes == []


def test_start_and_a_rerun_that_remembers_the_class(api, start, cloud, work, poll):
    body = {"project": "speech", "profile": "gpu", "gpu_class": "general-large"}
    assert work(start("speech/gpu/general-large")).state == "confirmed"
    assert states("speech-gpu") == ["starting"]
    cloud.finish_start("speech-gpu")
    poll(*FEEDS)
    assert api.job("speech-gpu")["action_params"] == {}
    assert work(api.ask("speech-gpu", "rerun")).state == "confirmed"
    assert calls(cloud) == [("POST", body), ("DELETE", None), ("POST", body)]
    poll(*FEEDS)
    assert states("speech-gpu") == ["stopped", "starting"]


def test_spending_is_for_operators_unless_allowed(api_of, person, uni, start, connect):
    Identity.objects.create(provider=uni, username=ADA, user=person("researcher"))
    ada = api_of("researcher")
    assert ada.job("vision-gpu")["actions"] == ["stop"]
    assert start("vision/cpu", by=ada).status_code == ada.ask("j-failed", "rerun").status_code == 403
    connect(researchers_may_spend=True)
    assert start("vision/cpu", by=api_of("researcher", "other")).status_code == 403
    assert start("vision/cpu", by=ada).status_code == 202


def test_an_option_that_has_gone_is_not_sent(start, cloud, work):
    cloud.unavailable.add("general-large")
    action = work(start("speech/gpu/general-large"))
    assert (action.state, cloud.writes) == ("failed", [])
    assert "no longer offers" in action.message


@pytest.mark.parametrize(("status", "code"), [(409, "hub_refused"), (403, "forbidden"), (503, "auth_unavailable")])
def test_a_refused_start_has_failed_with_the_reason(start, cloud, work, status, code):
    cloud.fault = lambda request: problem(status, code, "Not today.") if request.method == "POST" else None
    action = work(start("vision/cpu"))
    assert action.state == "failed"
    assert "Not today" in action.detail and ("Not today" in action.message) == (status < 500)


def test_a_start_that_fails_at_once(start, cloud, work):
    def fault(request):
        if request.method == "POST":
            reply = cloud.answer(request)
            cloud.fail_start("vision-cpu", "No such image")
            return reply
        return None

    cloud.fault = fault
    action = work(start("vision/cpu"))
    assert (action.state, action.message) == ("failed", "The start failed: No such image")
    assert states("vision-cpu") == ["failed"]


@pytest.mark.parametrize(
    ("option", "carried_out", "state"),
    [
        ("vision/gpu/general-medium", True, "confirmed"),
        ("vision/gpu/general-medium", False, "unknown"),  # the like server that ran before proves nothing
        ("speech/gpu/general-large", True, "unknown"),  # the list does not show which class the new one has
    ],
)
def test_a_start_with_no_answer_is_never_repeated(
    start, cloud, work, lose_answers, look_again, option, carried_out, state
):
    lose_answers("POST", carried_out)
    action = look_again(work(start(option)))
    assert (action.state, len(cloud.writes)) == (state, 1)


def test_stop_is_confirmed_only_once_the_server_is_gone(api, uni, cloud, work, look_again):
    cloud.slow_stops = True
    action = work(api.ask("vision-gpu", "stop"))
    assert (action.state, states("vision-gpu")) == ("sent", ["stopping"])
    cloud.remove_server("vision-gpu")
    assert (look_again(action).state, states("vision-gpu")) == ("confirmed", ["stopped"])
    assert work(api.ask("vision-gpu", "rerun")).state == "confirmed"
    assert [method for method, _ in calls(cloud)] == ["DELETE", "POST"]


def test_the_default_server_is_stopped_by_its_dash(api, cloud, connect, work):
    cloud.add_server("", "vision", "cpu", ready=True)
    connect()
    assert work(api.ask("-", "stop")).state == "confirmed"
    assert [request.path for request in cloud.writes] == ["/v1/gpu/servers/-"]


@pytest.mark.parametrize("verb", ["stop", "rerun"])
def test_a_later_run_of_the_name_is_not_hit(api, uni, cloud, work, verb):
    cloud.add_server("vision-gpu", "vision", "gpu", ready=True)
    assert (work(api.ask("vision-gpu", verb)).state, cloud.writes) == ("failed", [])


def test_rerun_asks_for_a_class_that_cannot_be_known_and_waits_for_the_stop(api, cloud, connect, work, look_again):
    cloud.add_server("speech-gpu", "speech", "gpu", ready=True)
    cloud.slow_stops = True
    connect()
    assert api.ask("speech-gpu", "rerun").status_code == 422
    action = look_again(work(api.ask("speech-gpu", "rerun", {"params": {"gpu_class": "general-large"}})))
    assert (action.state, calls(cloud)) == ("sent", [("DELETE", None)])
    cloud.remove_server("speech-gpu")
    assert look_again(action).state == "confirmed"
    assert calls(cloud)[1:] == [("POST", {"project": "speech", "profile": "gpu", "gpu_class": "general-large"})]


def test_rerun_starts_nothing_if_another_server_took_the_name(api, uni, cloud, work, look_again):
    cloud.slow_stops = True
    action = work(api.ask("vision-gpu", "rerun"))
    cloud.add_server("vision-gpu", "vision", "gpu")
    assert (look_again(action).state, calls(cloud)) == ("failed", [("DELETE", None)])
    assert states("vision-gpu") == ["stopped", "starting"]


def test_rerun_leaves_the_server_running_when_the_budget_is_used_up(api, uni, cloud, work):
    cloud.projects["vision"]["budget_status"][0]["used"] = 196
    action = work(api.ask("vision-gpu", "rerun"))
    assert (action.state, cloud.writes) == ("failed", [])
    assert "used up" in action.message


def test_a_rerun_whose_start_is_refused_says_that_the_server_is_stopped(api, uni, cloud, work):
    cloud.fault = lambda request: problem(409, "hub_refused", "No quota.") if request.method == "POST" else None
    action = work(api.ask("vision-gpu", "rerun"))
    assert (action.state, states("vision-gpu")) == ("failed", ["stopped"])
    assert action.message.startswith("The server was stopped.")
    assert "No quota" in action.message


@pytest.mark.parametrize(
    ("method", "carried_out", "state", "sent"),
    [
        ("DELETE", False, "unknown", ["DELETE"]),
        ("DELETE", True, "confirmed", ["DELETE", "POST"]),
        ("POST", False, "unknown", ["DELETE", "POST"]),
        ("POST", True, "confirmed", ["DELETE", "POST"]),
    ],
)
def test_a_rerun_with_a_lost_answer(api, uni, cloud, work, lose_answers, look_again, method, carried_out, state, sent):
    lose_answers(method, carried_out)
    action = look_again(look_again(work(api.ask("vision-gpu", "rerun"))))
    assert (action.state, [method for method, _ in calls(cloud)]) == (state, sent)


def test_put_back_restores_what_take_out_found(cloud, uni, api, work, poll):
    # Changed since the last poll, so only the action's own read can know it.
    assignment = cloud.nodes["gpu-01"]["assignment"] | {"pool": "lab", "weight": 3}
    cloud.nodes["gpu-01"]["assignment"] = assignment
    action = work(api.ask_node("gpu-01", "drain", WHY))
    assert (action.state, action.verb_label, api.node("gpu-01")["state"]) == ("confirmed", "Take out", "drained")
    poll(*FEEDS)
    action = work(api.ask_node("gpu-01", "resume"))
    assert (action.state, action.verb_label, api.node("gpu-01")["state"]) == ("confirmed", "Put back", "up")
    assert cloud.nodes["gpu-01"]["assignment"] == assignment


def test_put_back_prefers_an_assignment_seen_since_take_out(cloud, uni, api, work, poll):
    work(api.ask_node("gpu-01", "drain", WHY))
    cloud.nodes["gpu-01"]["assignment"] = {"pool": "lab", "tier": "large"}
    poll("nodes")
    del cloud.nodes["gpu-01"]["assignment"]
    poll("nodes")
    assert work(api.ask_node("gpu-01", "resume")).state == "confirmed"
    assert cloud.nodes["gpu-01"]["assignment"] == {"pool": "lab", "tier": "large"}


def test_put_back_asks_where_nothing_is_known(cloud, uni, api, work):
    assert api.ask_node("gpu-02", "resume").status_code == 422
    assert work(api.ask_node("gpu-02", "resume", {"params": {"assignment": "lab/large"}})).state == "confirmed"
    assert cloud.nodes["gpu-02"]["assignment"] == {"pool": "lab", "tier": "large"}


def test_a_node_whose_time_is_over_is_not_put_back_unasked(cloud, connect, api, work):
    cloud.nodes["gpu-01"]["assignment"]["available_until"] = ago(days=1)
    connect()
    assert api.node("gpu-01")["state"] == "drained"
    work(api.ask_node("gpu-01", "drain", WHY))
    assert api.ask_node("gpu-01", "resume").status_code == 422
    work(api.ask_node("gpu-01", "resume", {"params": {"assignment": "general/medium"}}))
    assert cloud.nodes["gpu-01"]["assignment"] == {"pool": "general", "tier": "medium"}


def test_block_hits_one_of_two_machines_with_one_name(cloud, uni, api, work):
    action = work(api.ask_node(STUDIO, "drain", WHY))
    assert (action.state, action.verb_label, api.node(STUDIO)["state"]) == ("confirmed", "Block", "drained")
    action = work(api.ask_node(STUDIO, "resume"))
    assert (action.state, action.verb_label, api.node(STUDIO)["state"]) == ("confirmed", "Unblock", "up")
    assert [request.path for request in cloud.writes] == ["/v1/fleet/C02A/block", "/v1/fleet/C02A/unblock"]


@pytest.mark.parametrize("name", ["gpu-01", STUDIO])
def test_an_answer_with_no_effect_confirms_nothing(cloud, uni, api, work, name):
    cloud.fault = lambda request: None if request.method == "GET" else (200, {})
    assert work(api.ask_node(name, "drain", WHY)).state == "sent"
