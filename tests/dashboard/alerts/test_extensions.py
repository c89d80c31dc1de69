import pytest

from dashboard.alerts.models import ExtensionRequest
from fleet.actions import engine
from fleet.models import Action
from jobs.models import Job
from tests.support.fake_slurm import boxed
from tests.support.web import dialog, words

pytestmark = pytest.mark.usefixtures("mail", "provider")


@pytest.fixture
def ask(api_of, monkeypatch):
    monkeypatch.setattr(engine, "FIRST_CHECK_DELAYS", [0])
    alice = api_of("researcher", "alice")
    return lambda minutes=600, reason="A deadline", **more: alice.ask(
        1, "request_extension", {"minutes": minutes, "reason": reason, **more}
    )


def test_asking_from_the_dialog_and_approving_in_one_click(ask, browse, run_worker, mail):
    alice, olga, job = browse("researcher", "alice"), browse("operator", "olga"), Job.objects.get()
    assert f'hx-get="/jobs/{job.pk}/ask/"' in dialog(alice, "job", job.pk, "extend").content.decode()
    given = {"amount": 10, "unit": 60, "reason": "A deadline", "attempt": job.attempt}
    for _ in range(2):
        assert "Request sent" in words(alice.post(f"/jobs/{job.pk}/ask/", given, follow=True))
    run_worker()
    assert mail.subjects("olga") == ["alice asks for 10 h more: Job 1 train-1"]
    for page in ("/alerts/requests/", f"/jobs/{job.pk}/"):
        assert "A deadline" in words(olga.get(page))
        assert "A deadline" not in words(browse("researcher", "bob").get(page))

    approve = f"/alerts/requests/{ExtensionRequest.objects.get().pk}/approve/"
    assert [olga.post(approve, headers={"HX-Request": "true"}).status_code for _ in range(2)] == [204, 409]
    run_worker()
    assert mail.subjects("alice") == []  # until the time is really added
    engine.advance(Action.objects.get(actor="olga").pk)
    run_worker()
    run_worker()
    assert Job.objects.get().time_limit == 720
    assert mail.subjects("alice") == mail.subjects("olga")[1:] == ["Approved: 10 h more for Job 1 train-1"]
    assert "olga approved the request for 10 h more" in words(alice.get(f"/jobs/{job.pk}/"))


def test_both_are_notified_of_a_decline(ask, api_of, run_worker, mail):
    api_of("operator", "olga").post(f"extension_requests/{ask().json()['id']}/decline", {"note": "The queue is long."})
    run_worker()
    assert mail.subjects("alice") == mail.subjects("olga")[-1:] == ["Declined: 10 h more for Job 1 train-1"]
    assert ("The queue is long." in mail.messages[-1].get_content(), Action.objects.count()) == (True, 0)


def test_an_approval_that_the_provider_refuses_is_not_called_a_success(ask, api, slurm, run_worker, mail):
    approved = api.post(f"extension_requests/{ask().json()['id']}/approve").json()
    slurm.token = "changed"
    engine.advance(approved["action"]["id"])
    run_worker()
    assert mail.subjects("alice") == ["Approved, but not added: 10 h more for Job 1 train-1"]


def test_passing_the_partitions_limit_takes_an_override(ask, api, browse):
    approve = f"extension_requests/{ask(3000).json()['id']}/approve"
    assert "Approve past the limit" in words(browse("operator").get("/alerts/requests/"))
    assert (api.post(approve).status_code, ExtensionRequest.objects.get().state) == (409, "pending")
    assert api.post(approve, {"override": True}).status_code == 202


@pytest.mark.parametrize("noticed_by", ["worker", "approval"])
@pytest.mark.parametrize("change", [{"job_state": ["COMPLETED"]}, {"restart_cnt": 1}], ids=["ended", "requeued"])
def test_a_request_lapses(ask, api, slurm, poll, run_worker, mail, change, noticed_by):
    asked = ask().json()
    slurm.jobs[0] |= change | {"submit_time": boxed(slurm.jobs[0]["submit_time"]["number"] + ("restart_cnt" in change))}
    poll("jobs")
    if noticed_by == "worker":
        run_worker()
    assert api.post(f"extension_requests/{asked['id']}/approve").status_code == 409
    run_worker()
    assert (ExtensionRequest.objects.get().state, Action.objects.count()) == ("lapsed", 0)
    assert mail.subjects("alice") == ["Lapsed: 10 h more for Job 1 train-1"]


def test_bad_requests(ask, api_of):
    for wrong in ({"minutes": 0}, {"minutes": 10**12}, {"reason": " "}, {"reason": "x" * 501}):
        assert ask(**wrong).status_code == 422
    assert ask(attempt="another").status_code == 409
    first = ask().json()
    assert "Withdraw that one first" in ask(30).json()["detail"]
    assert api_of("researcher", "bob").post(f"extension_requests/{first['id']}/withdraw").status_code == 403
    assert api_of("researcher", "bob").items("extension_requests") == []
    api_of("researcher", "alice").post(f"extension_requests/{first['id']}/withdraw")
    assert ask(30).status_code == 201


def test_the_job_page_offers_to_ask_once_the_allowance_is_spent(api_of, browse):
    alice, page = browse("researcher", "alice"), f"/jobs/{Job.objects.get().pk}/"
    assert "Ask for more time" not in words(alice.get(page))
    api_of("researcher", "alice").ask(1, "extend", {"minutes": 240})
    assert "Ask for more time" in words(alice.get(page))
