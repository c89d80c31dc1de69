import json
from datetime import timedelta

import pytest
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from dashboard.accounts.models import ApiToken
from dashboard.cli.report import read_points
from dashboard.views.jobs import StepChart
from fleet.models import ChangeCounter
from jobs import training as training_
from jobs.models import Job, Training
from tests.support.web import dialog, form_values, words


@pytest.fixture
def job(provider):
    return Job.objects.get()


@pytest.fixture
def send(api, job):
    def post(*points):
        response = api.post(f"jobs/{job.pk}/metrics", json.dumps({"points": points}))
        assert response.status_code == 200, response.content
        return api.get(f"jobs/{job.pk}/metrics")

    return post


def age(seconds):
    """As if what is stored had been reported that long ago."""
    training, past = Training.objects.get(), timedelta(seconds=seconds)
    training.marks = [[at - seconds, step] for at, step in training.marks]
    training.moved_at, training.created_at = training.moved_at - past, training.created_at - past
    training.save()


def test_the_sample_files_give_their_answers(samples, send, job, browse):
    expected = json.loads((samples / "expected.json").read_text())
    names = [name for name, answers in expected.items() if answers["kind"].startswith("trainer_")]
    assert len(names) == 5
    for name in names:
        Training.objects.all().delete()
        points, skipped = read_points(samples / name)
        got = send(*points)
        assert ({key: got.get(key) for key in expected[name]} | {"kind": expected[name]["kind"]}, skipped) == (
            expected[name],
            [],
        )
        page = words(browse("viewer").get(f"/jobs/{job.pk}/"))
        assert f"{got['step']:,} of {got['total_steps']:,}" in page
        assert ("NaN from step 480" in page) == got["has_nan"]
        assert "Learning rate" in page


def test_repeats_change_nothing(send):
    points = [{"step": step, "loss": 1 / step, "total_steps": 100} for step in range(1, 11)]
    first = send(*points)
    version = ChangeCounter.objects.get(topic="training").value
    assert send(*points[:4]) == send(*points) == first
    assert ChangeCounter.objects.get(topic="training").value == version


def test_a_run_that_goes_back_to_a_checkpoint_forgets_the_later_steps(send):
    send(*({"step": step, "loss": 1.0} for step in (10, 20, 30)), {"step": 40, "loss": "NaN"})
    got = send({"step": 20, "loss": 0.9})
    assert (got["step"], got["has_nan"], got["curves"]["loss"]) == (20, False, [[10, 1.0], [20, 0.9]])


def test_points_may_come_in_any_order_and_twice(send):
    losses = [{"step": step, "loss": 1 / step} for step in (40, 10, 20)]
    got = send(*losses, {"step": 10, "eval_loss": 0.5}, losses[1])
    assert got["step"] == 40
    assert got["curves"] == {"loss": [[10, 0.1], [20, 0.05], [40, 0.025]], "eval_loss": [[10, 0.5]]}


def test_going_back_within_one_report(send):
    got = send(*({"step": step, "loss": 1.0} for step in (10, 20, 30)), {"step": 20, "loss": 0.9})
    assert (got["step"], got["curves"]["loss"]) == (20, [[10, 1.0], [20, 0.9]])


@pytest.mark.both_databases
def test_a_long_curve_is_thinned_and_keeps_its_nan_and_its_end(send, monkeypatch):
    monkeypatch.setattr(training_, "MAX_CURVE", 50)
    points = [{"step": step, "loss": float("nan") if step == 333 else 2.0} for step in range(1, 1000)]
    got = send(*points)
    assert 25 < got["loss_points"] <= 52
    assert [333, None] in got["curves"]["loss"]
    assert got["curves"]["loss"][-1] == [999, 2.0]
    assert send(*points) == got


def test_a_run_that_will_miss_its_deadline_offers_the_shortfall(send, job, browse):
    left = (job.deadline - timezone.now()).total_seconds()
    assert send({"step": 1, "total_steps": 9, "remaining_seconds": left - 60})["shortfall_minutes"] is None
    assert send({"step": 2, "remaining_seconds": left + 44.5 * 60})["shortfall_minutes"] == 45
    alice = browse("researcher", "alice")
    page = alice.get(f"/jobs/{job.pk}/")
    assert "needs 45 min more than its deadline gives it, and 15 min for a last checkpoint. Extend by 1 h" in words(
        page
    )
    assert f"?id={job.pk}&amp;minutes=60" in page.text
    fields = form_values(dialog(alice, "job", f"{job.pk}&minutes=60", "extend"))
    assert (fields["amount"], fields["unit"]) == ("1", "60")


def test_a_shortfall_past_a_limit_leads_to_an_operator_or_an_override(send, job, browse, api_of):
    def step(role, name=None):
        return api_of(role, name).get(f"jobs/{job.pk}/metrics")["suggestion"]["step"]

    left = (job.deadline - timezone.now()).total_seconds()
    send({"step": 1, "total_steps": 9, "remaining_seconds": left + 229.5 * 60})  # the margin passes the allowance
    alice = browse("researcher", "alice")
    page = words(alice.get(f"/jobs/{job.pk}/"))
    assert "Ask an operator for 4 h 5 min" in page and "Extend by" not in page
    assert form_values(alice.get(reverse("ask_for_time", args=[job.pk]), {"minutes": 245}))["amount"] == "245"
    assert [step("researcher", "alice"), step("researcher", "bob"), step("operator")] == ["ask", "", "extend"]
    api_of("researcher", "alice").post(f"jobs/{job.pk}/request_extension", {"minutes": 245, "reason": "slow"})
    assert step("researcher", "alice") == "wait"
    send({"step": 2, "remaining_seconds": 3 * 86_400})
    assert step("operator") == "override"


def test_without_the_trainers_estimate_the_pace_is_what_we_saw_after_the_backlog(send):
    send({"step": 100, "total_steps": 1100})
    assert send({"step": 500})["finishes_at"] is None
    age(600)
    finishes_at = timezone.datetime.fromisoformat(send({"step": 600})["finishes_at"])
    assert (finishes_at - timezone.now()).total_seconds() == pytest.approx(3000, abs=30)


def test_a_stall_is_judged_by_the_runs_own_rhythm(send, job, browse):
    slow = [{"step": 5 * n, "total_steps": 99, "elapsed_seconds": 2000 * n, "remaining_seconds": 9e5} for n in (1, 2)]
    send(*slow)
    age(3000)
    assert send(*slow)["stalled_since"] is None
    age(3100)
    got = send(*slow)
    assert (bool(got["stalled_since"]), got["finishes_at"]) == (True, None)
    assert "stopped moving" in words(browse("viewer").get(f"/jobs/{job.pk}/"))
    send({"step": 99})
    age(10**6)
    assert send({"step": 99})["stalled_since"] is None


def test_a_report_token_does_nothing_else(job, person):
    client = Client(headers={"Authorization": f"Bearer {ApiToken.issue(person('admin'), report_only=True)}"})

    def post(route, body):
        return client.post(f"/api/v1/{route}", body, content_type="application/json").status_code

    assert post("jobs/metrics?provider=hpc&native_id=1", {"step": 1}) == 200
    assert post("jobs/metrics?provider=hpc&native_id=2", {"step": 1}) == 404
    assert post(f"jobs/{job.pk}/stop", "") == 401
    routes = ("jobs", f"jobs/{job.pk}/metrics", f"jobs/{job.pk}/log", "providers", "openapi.json")
    assert [client.get(f"/api/v1/{route}").status_code for route in routes] == [401, 401, 401, 401, 302]


def test_size_and_rate_are_limited(api, job, monkeypatch):
    route = f"jobs/{job.pk}/metrics"
    assert "1000" in api.post(route, {"points": [{"step": 1}] * 1001}).json()["detail"]
    assert "los" in api.post(route, {"step": 1, "los": 2}).json()["detail"]
    assert api.post(route, " " * 3_000_000 + "{}").status_code == 413
    monkeypatch.setattr(training_, "REPORTS_A_MINUTE", 1)
    refused = [reply for reply in (api.post(route, {"step": 1}) for _ in range(3)) if reply.status_code == 429]
    assert 1 <= int(refused[0]["Retry-After"]) <= 60


@pytest.mark.both_databases
def test_extreme_figures_still_draw(send, job, browse):
    send(
        {"step": 0, "loss": 1e308, "reward": -1e308},
        {"step": 1, "loss": -1e308, "accuracy": 0, "remaining_seconds": 1e300},
    )
    page = browse("viewer").get(f"/jobs/{job.pk}/")
    assert "Reward" in words(page)
    assert "nan" not in page.text.partition('id="training"')[2].partition("</section>")[0]


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        ([9.98e-6, 1e-7], ["1e-05", "5e-06", "0"]),
        ([3e-4], ["0.0003", "0.00015", "0"]),
        ([2.31, None], ["3", "1.5", "0"]),
        ([-0.7, 3.2], ["4", "1.6", "-0.8"]),
        ([0.0], ["1", "0.5", "0"]),
        ([1.7e308], ["1.7e+308", "8.5e+307", "0"]),
    ],
)
def test_a_chart_s_axis_ends_on_round_numbers(values, levels):
    assert StepChart("Loss", list(enumerate(values)), 2).levels == levels
