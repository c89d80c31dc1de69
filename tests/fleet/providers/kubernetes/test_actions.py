import pytest

from fleet.actions import engine
from fleet.models import Node
from jobs.models import Job
from tests.standins.kubernetes import invalid, refusal
from tests.support import kube_objects as make
from tests.support.web import press, words


def uid(item):
    return item["metadata"]["uid"]


def on(method, reply):
    return lambda request: reply(request) if request.method == method and "/jobs" in request.path else None


@pytest.fixture
def done(kube, connect):
    make.finish(kube.train_pod, 0, age=60)
    kube.train["status"]["conditions"] = [make.condition("Complete")]
    connect()
    return uid(kube.train)


def test_each_verb_through_the_page(kube, connect, browse):
    connect()
    client, pk = browse("researcher", "alice"), Job.objects.get(name="train").pk
    assert press(client, "job", pk, "extend", amount="1", unit="60").message == "Its time limit is now 3 h."
    assert press(client, "job", pk, "stop").state == "confirmed"
    assert press(client, "job", pk, "rerun").state == "confirmed"
    copy = kube.writes[-1].json
    assert (copy["spec"]["activeDeadlineSeconds"], "suspend" in copy["spec"]) == (7200, False)
    assert list(copy["metadata"]["annotations"]) == ["gpudeck/action"]
    assert Job.objects.get(name=copy["metadata"]["name"]).owner == "alice"


def test_buttons_follow_the_token_in_each_namespace(kube, connect, poll, api):
    theirs, _ = kube.run("theirs", namespace="nlp", activeDeadlineSeconds=60)
    kube.denied |= {(right, "nlp") for right in ("patch jobs", "delete jobs", "get pods/log")} | {("patch nodes", "*")}
    provider = connect()
    assert (api.job(uid(kube.train))["actions"], api.job(uid(theirs))["actions"]) == (
        ["extend", "shorten", "rerun", "stop"],
        [],
    )
    assert api.node("gpu01")["actions"] == []
    provider.refresh_from_db()
    why = provider.offline_adapter().why_no_log(Job.objects.get(name="theirs").as_report())
    assert "Use kubectl" in why and "may not get pods/log" in why.detail
    kube.denied.remove(("delete jobs", "nlp"))
    poll("rights")
    assert api.job(uid(theirs))["actions"] == ["stop"]


def test_what_cannot_be_extended(kube, connect, api):
    endless, _ = kube.run("endless")
    kube.train["spec"]["template"]["spec"]["activeDeadlineSeconds"] = 600
    connect()
    for item, why in ((endless, "no deadline"), (kube.train, "deadline of their own"), (kube.shell, "only shrink")):
        assert why in api.ask(uid(item), "extend", {"minutes": 5}).json()["detail"]


def test_an_extension_that_comes_too_late_is_not_confirmed(kube, connect, api, work):
    connect()
    kube.fault = on("PATCH", lambda request: kube.train["status"].update(conditions=[make.condition("FailureTarget")]))
    assert work(api.ask(uid(kube.train), "extend", {"minutes": 5})).state == "failed"


def test_a_cron_jobs_job_is_deleted_and_a_job_sets_is_left_alone(kube, connect, api, work):
    part, _ = kube.run("part")
    part["metadata"]["ownerReferences"] = make.owner("JobSet", "whole")
    kube.train["metadata"]["ownerReferences"] = make.owner("CronJob", "nightly")
    connect()
    assert api.job(uid(part))["actions"] == []
    assert work(api.ask(uid(kube.train), "stop")).state == "confirmed"
    assert kube.writes[0].json == {"propagationPolicy": "Background", "preconditions": {"uid": uid(kube.train)}}


def test_a_proxys_404_does_not_confirm_a_stop(kube, connect, api, work):
    connect()
    kube.fault = lambda request: (404, b"no route") if kube.writes and request.method == "GET" else None
    assert work(api.ask(uid(kube.shell), "stop")).state == "sent"


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (invalid("spec.template"), "Invalid at spec.template"),
        (refusal(400, "", 'admission webhook "opa.example" denied the request: PLANTED-x'), '"opa.example" denied'),
        ((400, b"PLANTED-in-plain-text"), "HTTP 400"),
    ],
)
def test_nothing_is_stopped_for_a_copy_that_would_be_refused(kube, connect, api, work, reply, why):
    connect()
    kube.fault = on("POST", lambda request: reply)
    action = work(api.ask(uid(kube.train), "rerun"))
    assert (action.state, why in action.detail) == ("failed", True)
    assert [request.param("dryRun") for request in kube.writes] == ["All"]


def test_a_rerun_whose_answer_is_lost_is_found_and_not_repeated(kube, done, api, work):
    kube.fault = on("POST", lambda request: kube.answer(request) and (504, {}))
    assert work(api.ask(done, "rerun")).state == "confirmed"
    assert "has not ended" in work(api.ask(done, "rerun")).message
    assert len(kube.jobs) == 2


def test_of_two_reruns_at_once_the_server_takes_one(kube, done, api, work):
    def rival_first(request):
        kube.jobs.append(make.job(request.json["metadata"]["name"]))

    kube.fault = on("POST", rival_first)
    action = work(api.ask(done, "rerun"))
    assert (action.state, "already exists" in action.message, len(kube.jobs)) == ("failed", True, 2)


def test_a_running_job_is_copied_only_once_its_pods_have_gone(kube, connect, api, work, monkeypatch):
    connect()
    monkeypatch.setattr(kube, "drop_pods_of", lambda job: None)
    action = work(api.ask(uid(kube.train), "rerun"))
    assert (action.state, len(kube.jobs)) == ("sent", 1)
    kube.pods.remove(kube.train_pod)
    engine.advance(action.pk)
    action.refresh_from_db()
    assert (action.state, len(kube.jobs)) == ("confirmed", 2)


def test_cordon_through_the_page(kube, connect, browse):
    connect()
    client, pk = browse("operator"), Node.objects.get().pk
    assert press(client, "node", pk, "drain", reason="Fan").state == "confirmed"
    page = words(client.get(f"/nodes/{pk}/"))
    assert all(text in page for text in ("Uncordon", "Fan", "Ready=True", "3 of 4 GPUs in use"))
    assert press(client, "node", pk, "resume").state == "confirmed"
    assert not kube.nodes[0]["spec"]["unschedulable"]
