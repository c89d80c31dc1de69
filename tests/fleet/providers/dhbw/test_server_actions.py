import pytest

from fleet.models import Identity
from jobs.models import Job
from tests.standins.dhbw import ADA, problem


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
    poll()
    assert api.job("speech-gpu")["action_params"] == {}
    assert work(api.ask("speech-gpu", "rerun")).state == "confirmed"
    assert calls(cloud) == [("POST", body), ("DELETE", None), ("POST", body)]
    poll()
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
    assert "Not today" in action.message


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
