from django.utils import timezone

from dashboard.reservations.forms import wall_clock
from fleet.actions import engine
from fleet.models import Action, Provider, Reservation
from tests.dashboard.reservations.helpers import at, made_outside, stored, window
from tests.support.fake_slurm import job
from tests.support.projects import make_lead
from tests.support.web import form_values, words

PLAN = "/reservations/plan/"


def review(client, path=PLAN, **typed):
    return client.post(path, form_values(client.get(path)) | typed)


def confirm(client, reviewed, work=True):
    done = client.post(reviewed.request["PATH_INFO"], form_values(reviewed) | {"step": "confirm"})
    assert done.status_code == 302, done.context["form"].errors
    if work:
        engine.advance(Action.objects.latest("pk").pk)
    return client.get(done.url)


def typed(**more):
    return {"nodes": "gpu[01-02]", "name": "fix", "starts_at": wall_clock(at(1)), "ends_at": wall_clock(at(3))} | more


def test_an_operator_plans_moves_and_cancels(hpc, slurm, browse, settings):
    settings.TIME_ZONE = "Asia/Kolkata"
    operator, start = browse("operator"), at(1)
    assert "in the time zone Asia/Kolkata" in words(operator.get(PLAN))
    before, reviewed = stored(), review(operator, **typed(reason="<b>firmware</b>", starts_at=wall_clock(start)))
    assert "Running jobs hit 1" in words(reviewed) and "train-1 1 alice 2" in words(reviewed) and stored() == before
    assert "<b>firmware" not in reviewed.text
    assert "Asked for" in words(confirm(operator, reviewed, work=False))
    assert "Maintenance: fix Coming" in words(confirm(operator, reviewed))  # a double click
    row = Reservation.records.get()
    assert row.starts_at == start and len(slurm.writes) == 1

    end = at(5)
    confirm(operator, review(operator, f"/reservations/{row.pk}/move/", ends_at=wall_clock(end)))
    assert Reservation.objects.values_list("starts_at", "ends_at").get() == (start, end)
    assert "Cancelled" in words(confirm(operator, operator.get(f"/reservations/{row.pk}/cancel/")))
    assert "Nothing is planned" in words(operator.get("/reservations/")) and slurm.reservations == []


def test_a_mistake_is_shown_beside_its_field_and_nothing_typed_is_lost(hpc, browse, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    operator = browse("operator")
    for field, value, problem in [
        ("nodes", "gpu[01-09]", "Unknown nodes: gpu03, gpu04, gpu05, gpu06, gpu07 and 2 more."),
        ("ends_at", "2030-10-27T02:30", "comes twice"),
        ("ends_at", "tomorrow", "Give a date and a time"),
        ("name", "a/b", "letters, digits"),
    ]:
        reply = review(operator, **typed(**{field: value}))
        assert reply.status_code == 422 and problem in reply.context["form"].errors[field][0] and value in reply.text
    back = operator.post(PLAN, form_values(review(operator, **typed())) | {"step": "edit"})
    assert back.context["form"].initial.items() >= {"nodes": "gpu[01-02]", "name": "fix"}.items()
    assert not Reservation.records.exists()


def test_a_selection_fills_the_form_in(hpc, browse):
    Provider.objects.update(settings=hpc.settings | {"racks": "A1: gpu02"})
    operator = browse("operator")
    form = operator.post(PLAN, {"id": list(hpc.nodes.values_list("pk", flat=True))}).context["form"]
    assert (form["provider"].value(), form["nodes"].value(), form.is_bound) == ("hpc", "gpu[01-02]", False)
    opened = operator.get(PLAN, {"rack": "A1", "start": at(1).isoformat(), "end": "junk", "id": "x"})
    assert form_values(opened).items() >= {"racks": "A1", "starts_at": wall_clock(at(1)), "ends_at": ""}.items()
    reviewed = operator.post(PLAN, form_values(opened) | typed(nodes=""))
    assert form_values(reviewed)["nodes"] == "gpu02" and "racks" not in form_values(reviewed)


def test_a_failure_is_shown_with_a_way_to_try_again(hpc, slurm, browse):
    slurm.overrides["POST slurm/reservation"] = (500, {"errors": [{"error_number": 2016, "error": "nodes are busy"}]})
    operator = browse("operator")
    page = words(confirm(operator, review(operator, **typed(maintenance="no", projects="vision"))))
    assert "Not made" in page and "Choose a later start" in page and "Running jobs hit" not in page
    again = form_values(operator.get(PLAN, {"again": Reservation.records.get().pk}))
    assert (again["name"], again["projects"], again["maintenance"]) == ("fix", "vision", "no")


def test_where_slurm_cannot_be_told_the_page_gives_the_line(provider, slurm, poll, browse):
    slurm.reservations = [made_outside()]
    poll("nodes")
    Provider.objects.update(settings=provider.settings | {"read_only": True})
    operator = browse("operator")
    reviewed = review(operator, **typed())
    assert "scontrol create reservation" in words(reviewed) and 'value="confirm"' not in reviewed.text
    cancelling = words(operator.get(f"/reservations/{Reservation.objects.get().pk}/cancel/"))
    assert "read only" in cancelling and "scontrol delete ReservationName=course" in cancelling


def test_a_move_keeps_the_seconds_of_a_start_that_has_passed(kube, api, browse):
    pk = api.post("reservations", window(starts_at=None)).json()["target_id"]
    operator, start = browse("operator"), Reservation.objects.get().starts_at
    confirm(operator, review(operator, f"/reservations/{pk}/move/", ends_at=wall_clock(at(1))))
    assert Reservation.objects.get().starts_at == start <= timezone.now()


def test_under_privacy_a_page_shows_only_ones_own_jobs(hpc, slurm, poll, api, work, person, browse, settings):
    slurm.jobs.append(job(2, user_name="zelda", name="zelda-run"))
    poll("jobs")
    body = window("zelda-paper", maintenance=False, users=["zelda"], reason="For zelda")
    path = f"/reservations/{work(api.post('reservations', body)).target_id}/"
    alice = browse("researcher", "alice")
    assert "zelda-run" in alice.get(path).text
    settings.PRIVATE_JOBS = True
    assert "zelda" not in alice.get(path).text + alice.get("/reservations/").text + alice.get("/actions/").text
    assert "train-1" in words(alice.get(path)) and "1 of other people" in words(alice.get(path))
    assert "kept for you" in words(browse("researcher", "zelda").get(path))
    make_lead(person("researcher", "alice"), "vision", hpc)
    assert "zelda-run" in alice.get(path).text and "zelda-paper" not in alice.get(path).text
