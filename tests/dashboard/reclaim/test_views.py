import pytest

from dashboard.reclaim.models import Mode, Policy
from fleet.models import Provider
from jobs.models import Job
from tests.dashboard.alerts.fixtures import save
from tests.support.web import words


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


@pytest.mark.both_databases
def test_a_policy_starts_as_a_trial_with_the_defaults_and_keeps_its_scope(provider, browse):
    admin, add = browse("admin"), "/alerts/reclaim/add/"
    for wrong, error in (
        ({}, "Choose a provider, name a project, or both"),
        ({"project": "nlp", "mode": "enforce"}, "not one of the available choices"),
        ({"project": "nlp", "stop_after": 100}, "later than the one before"),
        ({"project": "nlp", "warn_after": 0}, "greater than or equal to 0.1"),
    ):
        assert error in words(save(admin, add, **wrong))
    save(admin, add, provider=provider.pk, exempt_owners=" root, ci ,")
    assert "already" in words(save(admin, add, provider=provider.pk))
    assert Policy.objects.get().mode == "trial"
    save(admin, f"/alerts/reclaim/{Policy.objects.get().pk}/", mode="enforce", project="nlp")
    policy = Policy.objects.get()
    assert (policy.mode, policy.project, policy.exempt_owners) == ("enforce", "", ["root", "ci"])
    assert (policy.windows(from_start=True), policy.later_stop_after) == ((3600, 6300, 7200), 18_000)
