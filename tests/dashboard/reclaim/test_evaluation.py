"""Job 1 of alice holds the whole of gpu01, and the policy warns after 2 and 4 minutes and stops after 6."""

from datetime import timedelta

import pytest
from django.utils import timezone

from dashboard.accounts.models import User
from dashboard.alerts.models import Delivery
from dashboard.reclaim import exemptions
from dashboard.reclaim.evaluation import Review
from dashboard.reclaim.models import Case, IndexOrder, Mode, Policy
from fleet.actions import engine
from fleet.actions.targets import Forbidden, Refusal
from fleet.models import Action, Provider
from fleet.providers.base import Ability
from fleet.providers.reports import MigSlice
from jobs.models import Job
from tests.dashboard.reclaim.idle_site import change, go_back_to_work
from tests.support.fake_slurm import boxed, node
from tests.support.loopback import send
from tests.support.readings import card
from tests.support.scripted import server

ENOUGH = 10  # minutes in which an idle job is stopped, as the first test shows
WARNINGS = [f"{which}: Job 1 train-1 is idle and will be stopped" for which in ("Warning", "Last warning")]


def held_back():
    assert not Action.objects.exists()
    return Case.objects.get(closed_at=None).held_back


@pytest.mark.both_databases
def test_an_idle_job_is_warned_twice_and_then_stopped(site, mail):
    site.wait(2)
    assert mail.subjects("alice") == []
    site.wait()
    assert mail.subjects("alice") == WARNINGS[:1]
    assert f"https://deck.example.org/jobs/{Job.objects.get().pk}/" in mail.messages[0].get_content()
    stop, minutes = site.until_stop_is_requested()
    assert (mail.subjects("alice"), 3 + minutes < ENOUGH) == (WARNINGS, True)
    first, second = Delivery.objects.order_by("pk")
    assert stop.requested_at - first.delivered_at >= timedelta(minutes=4)
    assert stop.requested_at - second.delivered_at >= timedelta(minutes=2)
    assert (stop.verb, stop.actor, stop.source) == ("stop", "Reclaim policy", "reclaim")

    engine.advance(stop.pk)
    site.wait(2)
    assert Job.objects.get().state == "stopped"
    assert mail.subjects("alice") == [*WARNINGS, "Job 1 train-1 was stopped for being idle"]
    case = Case.objects.get()
    assert case.outcome == "It was stopped."
    assert case.saved_gpu_hours == pytest.approx(4 * (120 - 3 - minutes) / 60, abs=0.01)


def test_a_trial_only_lists_and_adds_up(site, mail):
    change(site, mode=Mode.TRIAL)
    site.wait(6)
    assert Case.objects.get().stopped_at is None
    site.wait(4)
    case = Case.objects.get()
    assert case.saved_gpu_hours == pytest.approx(4 * 3 / 60, abs=0.01)
    assert (mail.messages, Action.objects.count()) == ([], 0)

    change(site, mode=Mode.ENFORCE)  # its time in the trial is no notice
    _, minutes = site.until_stop_is_requested()
    assert (mail.subjects("alice"), minutes > 5) == (WARNINGS, True)


def test_nothing_happens_without_a_policy_or_under_a_narrower_one_that_is_off(site):
    off = Policy.objects.create(project="Vision", mode=Mode.OFF)
    site.wait(4)
    off.delete()
    site.policy.delete()
    site.wait()
    assert not Case.objects.exists()


@pytest.mark.parametrize("reading", [card(3, 2.0), card(3, None)], ids=["busy", "unmeasured"])
def test_never_unless_every_gpu_is_idle(site, reading):
    site.cards["gpu01"][3] = reading
    site.wait(ENOUGH)
    assert not Case.objects.exists()


def test_never_when_one_of_its_nodes_has_no_readings(make_site, mail):
    make_site(nodes="gpu[01-02]", gres_detail=["gpu:a100:4(IDX:0-3)"] * 2).wait(ENOUGH)
    assert (held_back(), mail.messages) == ("There is no current reading of each of its GPUs.", [])


def test_one_busy_reading_starts_the_longer_window(site):
    site.wait(6)
    site.cards["gpu01"][0] = card(0, 50.0)
    site.wait()
    assert Case.objects.get().outcome.startswith("It went back to work")
    site.cards["gpu01"] = site.idle()
    assert site.until_stop_is_requested()[1] > 16


@pytest.mark.parametrize("cards", [None, {}], ids=["no poll", "node missing"])
def test_never_on_missing_readings_however_near_the_stop(site, mail, cards):
    site.wait(6)
    assert mail.subjects("alice") == WARNINGS
    site.cards = cards
    site.wait(4)
    assert held_back() == "There is no current reading of each of its GPUs."
    site.cards = {"gpu01": site.idle()}  # nobody knows what it did meanwhile
    site.wait(2)
    assert (Case.objects.get().outcome, Action.objects.count()) == (
        "It went back to work, or its readings broke off.",
        0,
    )


def test_never_while_its_scheduler_is_stale(site):
    site.wait(6)
    site.slurm.overrides["GET slurm/jobs.*"] = (500, b"")
    site.wait(4)
    assert held_back() == "Its provider's data is not current."


def test_never_on_an_assumed_index_until_an_admin_confirms_it(make_site, mail):
    site = make_site(gpus=2)
    site.wait(ENOUGH)
    assert ("no admin has confirmed" in held_back(), mail.messages) == (True, [])
    IndexOrder.objects.create(provider=site.provider, confirmed_by="admin")
    assert site.until_stop_is_requested()[1] > 4


def test_a_label_is_certain_unless_the_gpu_is_shared(make_site):
    site = make_site(gpus=1)
    site.cards["gpu01"][2] = card(2, 0.0, workloads=("1", "77"))
    site.wait(ENOUGH)
    assert held_back() == "GPU 2 of gpu01 is shared with other work."
    site.cards["gpu01"][2] = card(2, 0.0, workloads=("1",))
    site.until_stop_is_requested()


@pytest.mark.parametrize("refusal", ["450 Try later", "550 No such user"])
@pytest.mark.parametrize("delivered", [0, 1])
def test_never_without_both_warnings_delivered(site, mail, refusal, delivered):
    site.wait(2 + delivered)
    mail.refusal = refusal
    site.wait(ENOUGH)
    assert held_back().startswith("Its warning has not been delivered. The mail server refused")
    assert mail.subjects("alice") == WARNINGS[:delivered]


def test_a_late_warning_still_gives_the_whole_notice(site, mail):
    mail.refusal = "450 Try later"
    site.wait(5)
    mail.refusal = ""
    stop, _ = site.until_stop_is_requested()
    assert stop.requested_at - Delivery.objects.earliest("pk").delivered_at >= timedelta(minutes=4)


@pytest.mark.parametrize(
    ("values", "why"),
    [({"email": ""}, "alice has no e-mail address."), ({"username": "al"}, "linked to its user name.")],
)
def test_never_if_its_owner_cannot_be_reached(site, values, why):
    User.objects.filter(username="alice").update(**values)
    site.wait(ENOUGH)
    assert held_back().endswith(why)


def test_never_on_a_read_only_provider(site, add_provider, mail):
    add_provider(site.slurm.settings(same_usernames=True, read_only=True))
    site.wait(ENOUGH)
    assert (held_back(), mail.messages) == ("The provider hpc is set to read only.", [])


def test_never_more_than_so_many_in_an_hour(site, clock):
    change(site, stops_per_hour=2)
    site.slurm.nodes.append(node("gpu03"))
    for number in (2, 3):
        site.run(number, node=f"gpu0{number}")
        site.cards[f"gpu0{number}"] = site.idle()
    site.wait(ENOUGH + 2)
    assert Action.objects.count() == 2
    assert Case.objects.get(action=None).held_back == "The policy has made its 2 stops for this hour."
    Case.objects.exclude(action=None).update(stopped_at=clock.now - timedelta(minutes=58))
    site.wait()
    assert Action.objects.count() == 2
    site.wait(2)
    assert Action.objects.count() == 3


def test_exemptions(site):
    exempt = {"owners": ["Alice"], "projects": ["vision"], "partitions": ["gpu"], "qos": ["normal"], "limit": 7200}
    change(site, exempt_limit=7200)
    site.wait(3)
    for name, value in exempt.items():
        change(site, **{f"exempt_{other}": None if other == "limit" else [] for other in exempt})
        change(site, **{f"exempt_{name}": value})
        site.wait()
        assert not Case.objects.exists(), name
    change(site, exempt_limit=7199)
    site.wait()
    assert Case.objects.exists()


def test_a_snooze_closes_the_case_and_warnings_start_anew_after_it(site, mail, person):
    change(site, snooze=300)
    site.wait(6)
    with pytest.raises(Forbidden):
        exemptions.keep(person("researcher", "bob").as_actor(), Job.objects.get())
    with pytest.raises(Forbidden):
        exemptions.keep(person("researcher", "alice").as_actor(), Job.objects.get(), for_good=True)
    exemptions.keep(person("researcher", "alice").as_actor(), Job.objects.get())
    assert Case.objects.get().outcome == "alice still needs it."
    assert site.until_stop_is_requested()[1] >= 5 + 4
    assert mail.subjects("alice") == WARNINGS * 2


@pytest.mark.parametrize("change_made", ["snooze", "work", "no readings", "policy off"])
def test_a_stop_that_has_not_been_sent_is_withdrawn(site, person, change_made):
    stop, _ = site.until_stop_is_requested()
    if change_made == "snooze":
        exemptions.keep(person("researcher", "alice").as_actor(), Job.objects.get())
    site.cards = {"work": {"gpu01": [card(index) for index in range(4)]}, "no readings": {}}.get(
        change_made, site.cards
    )
    change(site, mode=Mode.OFF if change_made == "policy off" else Mode.ENFORCE)
    site.wait()
    engine.advance(stop.pk)
    assert (Action.objects.get().state, site.slurm.writes) == ("failed", [])
    assert Case.objects.filter(stopped_at=None, saved_gpu_hours=None).count() == 1


@pytest.mark.parametrize(
    ("change_made", "why"),
    [
        (go_back_to_work, "It went back to work"),
        (lambda site: site.clock.advance(minutes=4), "not current"),
        (lambda site: site.clock.advance(hours=-1), "no current reading"),
        (lambda site: site.slurm.jobs[0].update(job_state=["SUSPENDED"]), "It was suspended"),
        (lambda site: change(site, mode=Mode.TRIAL), "Its policy changed"),
        (lambda site: change(site, stop_after=3600), "Its policy changed"),
        (lambda site: change(site, exempt_owners=["alice"]), "Its owner is exempt"),
        (lambda site: Policy.objects.create(project="vision", mode=Mode.OFF), "No policy applies"),
    ],
    ids=["work", "outage", "clock set back", "suspended", "trial", "longer window", "exempt", "narrower policy"],
)
def test_a_stop_is_checked_again_as_it_is_sent_with_no_review_between(site, change_made, why):
    stop, _ = site.until_stop_is_requested()
    change_made(site)
    engine.advance(stop.pk)
    stop.refresh_from_db()
    assert (stop.state, site.slurm.writes, why in stop.message) == ("failed", [], True), stop.message
    assert Case.objects.values_list("action", "stopped_at", "saved_gpu_hours").get() == (None, None, None)


def test_a_stop_withdrawn_in_the_middle_of_a_review_is_asked_for_again(site, monkeypatch):
    site.wait(6)
    change(site, stops_per_hour=0)  # so that the review which stops it also has a note to store
    site.wait(3)
    change(site, stops_per_hour=1)
    finish = Review.finish

    def send_first(shared):
        Provider.objects.get(name="gpus").feeds.update(failures=1)
        engine.advance(Action.objects.get().pk)
        finish(shared)

    monkeypatch.setattr(Review, "finish", send_first)
    site.wait()
    monkeypatch.setattr(Review, "finish", finish)
    assert (Action.objects.get().state, site.slurm.writes) == ("failed", [])
    Provider.objects.get(name="gpus").feeds.update(failures=0)
    assert site.until_stop_is_requested()[1] == 1


def test_never_a_part_of_a_heterogeneous_job(make_site, mail):
    make_site(het_job_id=boxed(1)).wait(ENOUGH)
    assert ("heterogeneous" in held_back(), mail.messages) == (True, [])


def test_a_mig_slice_is_judged_by_its_own_reading(make_site):
    site = make_site(gpus=1)

    def sliced(own, other):
        parts = (MigSlice(id=1, util_pct=own, workloads=("1",)), MigSlice(id=2, util_pct=other, workloads=("77",)))
        site.cards["gpu01"][0] = card(0, 0.0, mig=parts, workloads=("1", "77"))

    sliced(None, 0.0)
    site.wait(4)
    assert not Case.objects.exists()
    sliced(0.0, 90.0)
    site.until_stop_is_requested()


def test_a_viewer_is_not_sent_to_a_button_that_refuses_them(site, mail):
    User.objects.filter(username="alice").update(role="viewer")
    site.wait(3)
    assert 'ask an operator to press "Still need it"' in mail.messages[0].get_content()


def test_a_stop_never_hits_the_next_attempt(site):
    stop, _ = site.until_stop_is_requested()
    site.run(1, restart_cnt=1, submit_time=boxed(int(site.clock.now.timestamp())))
    engine.advance(stop.pk)
    site.wait(2)
    assert (Action.objects.get().state, site.slurm.writes) == ("failed", [])
    assert Case.objects.get().saved_gpu_hours is None


def test_a_stop_that_was_sent_is_neither_snoozed_nor_repeated(site, person):
    stop, _ = site.until_stop_is_requested()
    site.slurm.obeys = False
    engine.advance(stop.pk)
    with pytest.raises(Refusal, match="too late"):
        exemptions.keep(person("researcher", "alice").as_actor(), Job.objects.get())
    site.wait(4)
    engine.advance(stop.pk)
    site.wait(3)
    assert (Action.objects.get().state, len(site.slurm.writes)) == ("unknown", 1)
    assert Case.objects.get().held_back.startswith("Its stop was not confirmed, and is not repeated.")


def test_shortening_the_policy_never_stops_sooner_than_the_warning_said(site):
    change(site, warn_again_after=480, stop_after=600)
    site.wait(3)
    expected = Case.objects.get().stop_at
    change(site, warn_again_after=150, stop_after=180)
    assert site.until_stop_is_requested()[0].requested_at >= expected


def test_a_suspended_job_is_left_alone(site):
    site.wait(6)
    site.slurm.jobs[0]["job_state"] = ["SUSPENDED"]
    site.wait(4)
    assert (Case.objects.get().outcome, Action.objects.count()) == ("It was suspended, requeued or is stopping.", 0)


def test_a_server_is_judged_by_the_job_it_runs_as_and_stopped_through_its_hub(site, add_script, mail):
    hub = add_script("hub", site="hpc")
    hub.jobs = [server("bob/", "running", owner="bob", gpus=None, started_at=timezone.now(), runs_as=("1",))]
    hub.abilities = {"stop": Ability()}
    stop, _ = site.until_stop_is_requested()
    engine.advance(stop.pk)
    assert ([order.verb for order in hub.calls], site.slurm.writes) == (["stop"], [])
    assert mail.subjects("bob")[0] == "Warning: Server bob/ is idle and will be stopped"
    assert mail.subjects("alice") == []


@pytest.mark.parametrize("blip", [False, True], ids=["current", "one failed poll"])
def test_a_busy_reading_counts_even_if_the_schedulers_poll_has_just_failed(site, poll, blip):
    site.wait(6)
    if blip:
        site.slurm.overrides["GET slurm/jobs.*"] = (500, b"")
    site.clock.advance(seconds=30)
    poll("jobs", "nodes")
    site.cards["gpu01"] = [card(index, 100.0) for index in range(4)]
    site.measure()
    site.slurm.overrides.clear()
    site.clock.advance(seconds=30)
    poll("jobs", "nodes")
    site.cards["gpu01"] = site.idle()
    site.measure()
    site.wait(3)
    for stop in Action.objects.all():
        engine.advance(stop.pk)
    assert site.slurm.writes == []


def test_a_longer_policy_starts_the_warnings_anew(site, mail):
    site.wait(6)
    assert mail.subjects("alice") == WARNINGS
    change(site, warn_after=900, warn_again_after=1020, stop_after=1140)
    site.wait(5)
    shown = list(Case.objects.filter(closed_at=None, stop_at__lt=timezone.now()).values_list("stop_at"))
    site.until_stop_is_requested()
    assert (shown, mail.subjects("alice")) == ([], WARNINGS * 2)


def test_the_owner_is_notified_of_a_stop_that_showed_late(site, mail):
    stop, _ = site.until_stop_is_requested()

    def cancel_and_go_away(handler):
        site.slurm.act("DELETE slurm/job/1", None)
        site.slurm.overrides = {"GET .*": (500, b"")}
        send(handler, 200, {"errors": []})

    site.slurm.overrides["DELETE .*"] = cancel_and_go_away
    engine.advance(stop.pk)
    site.wait(4)
    engine.advance(stop.pk)
    site.wait()
    site.slurm.overrides = {}
    site.wait(2)
    assert (Job.objects.get().state, Action.objects.get().state) == ("stopped", "unknown")
    assert "was stopped" in mail.subjects("alice")[2]


def test_work_seen_in_a_schedulers_outage_earns_the_longer_windows(site):
    site.wait(1)
    site.slurm.overrides["GET slurm/jobs.*"] = (500, b"")
    site.wait(2)
    site.cards["gpu01"] = [card(index, 100.0) for index in range(4)]
    site.wait(3)
    site.slurm.overrides.clear()
    site.cards["gpu01"] = site.idle()
    _, minutes = site.until_stop_is_requested()
    assert minutes >= 16  # later_stop_after


def writes_after_one_reading(site, cards):
    """The GPUs are idle again after it, until the stop would have been due."""
    site.cards["gpu01"] = cards
    site.clock.advance(seconds=20)
    site.measure()
    site.cards["gpu01"] = site.idle()
    site.wait(3)
    for stop in Action.objects.all():
        engine.advance(stop.pk)
    return site.slurm.writes


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_reading_without_the_jobs_gpu_starts_the_count_again(make_site, gpus):
    site = make_site(gpus=gpus)
    IndexOrder.objects.create(provider=site.provider)
    site.wait(6)
    assert writes_after_one_reading(site, site.idle()[1:]) == []


@pytest.mark.parametrize("flaw", ["none", "a neighbour is missing", "another job's label"])
def test_a_busy_reading_counts_even_if_it_links_no_gpu_to_the_job(make_site, flaw):
    site = make_site(gpus=1)
    IndexOrder.objects.create(provider=site.provider)
    site.wait(6)
    busy = card(0, 100.0, workloads=("99",) if flaw == "another job's label" else ())
    neighbours = site.idle()[1 : 3 if flaw == "a neighbour is missing" else 4]
    assert writes_after_one_reading(site, [busy, *neighbours]) == []
