import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dashboard.alerts import evaluation
from dashboard.alerts.context import EvaluationLease, LeaseLost
from dashboard.alerts.models import Alert, Evaluator, Rule, rules_by_kind
from dashboard.reclaim.models import Case, Mode, Policy
from fleet.models import Provider
from fleet.providers.base import Ability
from fleet.providers.reports import JobReading, JobState
from jobs.models import Job
from tests.support.readings import card
from tests.support.scripted import ago, batch, quota, server
from tests.support.web import _Fields, words

WINDOWS = {"warn_after": 60, "warn_again_after": 120, "stop_after": 180}


def save(client, path, **typed):
    fields = _Fields(client.get(path).content.decode()).values
    return client.post(path, fields | typed)


def queries(work):
    with CaptureQueriesContext(connection) as captured:
        work()
    return len(captured)


@pytest.fixture
def grow(clock, script, poll, wait):
    """Adds idle jobs near their deadlines, failed servers and full quotas, and lets four minutes pass."""
    script.abilities = {"stop": Ability(), "extend": Ability()}

    def measure():
        script.readings = [
            JobReading(native_id=job.name, at=timezone.now(), gpus=(card(0, 0.0),)) for job in script.jobs
        ]
        poll("metrics")

    def run(count):
        wait()
        for number in range(len(script.quotas), len(script.quotas) + count):
            script.jobs.append(batch(f"b{number}", started_at=ago(1), deadline=ago(-1860)))
            script.jobs.append(server(f"s{number}", JobState.FAILED, ended_at=timezone.now()))
            script.quotas.append(quota(f"q{number}", limit=1, used=1))
        wait(4, measure)

    Rule.objects.create(kind="idle", thresholds={"idle_for": 1})
    return run


def test_queries_do_not_grow_with_rows(grow, script, mail, browse, api_of):
    Policy.objects.create(provider=Provider.objects.get(), stops_per_hour=1, **WINDOWS)
    admin, alice, counts = browse("admin"), api_of("researcher", "alice"), []
    pages = ["", "?state=all", "requests/", "reclaim/", "destinations/", "notifications/"]
    for count in (2, 6):
        grow(count)
        for job in Job.objects.filter(state="running"):
            alice.post(f"jobs/{job.pk}/request_extension", {"minutes": 600, "reason": "Why not"})
        counts.append([queries(lambda: evaluation.evaluate(everything=True))])
        counts[-1] += [queries(lambda page=page: words(admin.get(f"/alerts/{page}"))) for page in pages]
        counts[-1] += [queries(lambda name=name: alice.items(name)) for name in ("alerts", "extension_requests")]
    assert counts[0] == counts[1]
    kinds = list(Alert.objects.raised().values_list("kind", flat=True))
    assert [kinds.count(kind) for kind in ("idle", "deadline", "quota", "server_failed")] == [8] * 4
    assert Case.objects.filter(held_back__contains="1 stop for this hour").count() == 7


def test_nothing_is_read_while_nothing_changes(clock, provider, django_assert_num_queries):
    clock.now = clock.now.replace(second=0)
    evaluation.evaluate()
    clock.advance(seconds=25)
    with django_assert_num_queries(4):
        evaluation.evaluate()


def test_a_worker_that_lost_its_turn_writes_nothing(clock, db):
    Evaluator.objects.create(pk=1)
    slow = EvaluationLease.take()
    assert EvaluationLease.take() is None
    clock.advance(seconds=91)
    assert EvaluationLease.take()
    with pytest.raises(LeaseLost), slow.writing():
        pass


def test_the_list_filters_and_says_when_nothing_is_checked(grow, clock, mail, browse):
    grow(1)
    alice, bob = browse("researcher", "alice"), browse("researcher", "bob")
    assert "Job b0 is near its deadline" in words(alice.get("/alerts/?mine=1&kind=deadline"))
    assert "Its time is up at <time " in alice.get("/alerts/").text
    assert "No alert matches" in words(bob.get("/alerts/?mine=1"))
    assert ("Acknowledge" in words(alice.get("/alerts/")), "Acknowledge" in words(bob.get("/alerts/"))) == (True, False)
    assert "failed to start" in words(bob.get("/alerts/?state=resolved&q=s0"))
    assert "Alerts were last checked" not in words(bob.get("/alerts/"))
    clock.advance(minutes=4)
    assert "Alerts were last checked" in words(bob.get("/alerts/"))


def test_the_job_page_warns_its_owner_and_takes_a_snooze(grow, mail, browse):
    Policy.objects.create(provider=Provider.objects.get(), mode=Mode.ENFORCE, warn_after=60)
    grow(1)
    alice, page = browse("researcher", "alice"), f"/jobs/{Job.objects.get(name='b0').pk}/"
    assert "it will be stopped on" in words(alice.get(page))
    assert "Still need it" not in words(browse("researcher", "bob").get(page))
    assert alice.get(f"{page}keep/").status_code == 405
    alice.post(f"{page}keep/")
    assert "alice still needs it." in words(alice.get(page))
    browse("operator").post(f"{page}exempt/")
    alice.post(f"{page}keep/")
    assert "operator has exempted it" in words(alice.get(page))


def test_rules_are_saved_all_or_none(browse):
    admin = browse("admin")
    for wrong in ({"quota-warn_at": 101}, {"idle-idle_for": 0}, {"overheating-celsius": "hot"}):
        assert "Nothing was saved" in words(save(admin, "/alerts/rules/", **wrong))
    assert not Rule.objects.exists()
    save(admin, "/alerts/rules/", **{"overheating-celsius": 80, "idle-enabled": ""})
    now = rules_by_kind()
    assert now["overheating"].values == {"celsius": 80, "raise_after": 5, "resolve_after": 5}
    assert [name for name, setting in now.items() if not setting.enabled] == ["idle"]


def test_a_policy_starts_as_a_trial_with_the_defaults_and_keeps_its_scope(provider, browse):
    admin, add = browse("admin"), "/alerts/reclaim/add/"
    for wrong, said in (
        ({}, "Choose a provider, name a project, or both"),
        ({"project": "nlp", "mode": "enforce"}, "not one of the available choices"),
        ({"project": "nlp", "stop_after": 100}, "later than the one before"),
        ({"project": "nlp", "warn_after": 0}, "greater than or equal to 0.1"),
    ):
        assert said in words(save(admin, add, **wrong))
    save(admin, add, provider=provider.pk, exempt_owners=" root, ci ,")
    assert "already" in words(save(admin, add, provider=provider.pk))
    assert Policy.objects.get().mode == "trial"
    save(admin, f"/alerts/reclaim/{Policy.objects.get().pk}/", mode="enforce", project="nlp")
    policy = Policy.objects.get()
    assert (policy.mode, policy.project, policy.exempt_owners) == ("enforce", "", ["root", "ci"])
    assert (policy.windows(from_start=True), policy.later_stop_after) == ((3600, 6300, 7200), 18_000)


def test_open_alerts_list_the_gravest_first_and_the_rest_the_newest(browse):
    now, admin = timezone.now(), browse("admin")
    for title, severity in (("Older", "warning"), ("Gravest", "critical"), ("Newest", "warning")):
        Alert.objects.create(kind="node_down", key=title, title=title, severity=severity, seen_at=now, raised_at=now)
    for state, order in (("open", ["Gravest", "Newest", "Older"]), ("all", ["Newest", "Gravest", "Older"])):
        assert sorted(order, key=words(admin.get(f"/alerts/?state={state}")).index) == order
