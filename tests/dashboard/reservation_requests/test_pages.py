import html

from dashboard.reservation_requests.models import ReservationRequest
from dashboard.reservations.forms import wall_clock
from fleet.models import Provider, Reservation
from tests.dashboard.reservation_requests.helpers import page_of, stored
from tests.dashboard.reservations.helpers import at
from tests.support.web import _Fields, form_values, words


def form(response, name):
    return _Fields(response.text.partition(f'<form id="{name}"')[2].partition("</form>")[0]).values


def test_from_the_form_to_the_line_to_submit(alice, browse, settle, slurm, poll):
    hers, operator = browse("researcher", "alice"), browse("operator")
    typed = {"gpus": 2, "starts_at": wall_clock(at(1)), "ends_at": wall_clock(at(5)), "project": "vision"}
    typed = form_values(hers.get("/requests/gpus/ask/")) | typed
    wrong = hers.post("/requests/gpus/ask/", typed | {"gpus": 99, "reason": "x"})
    assert wrong.status_code == 422 and "Ask for 1 to 8 GPUs" in wrong.text
    page = hers.post("/requests/gpus/ask/", typed | {"reason": "<b>Due</b>"}).url
    assert "Nothing is reserved until" in words(hers.get(page))
    for path in (page, "/requests/gpus/", f"{page}review/"):
        assert html.escape("<b>Due</b>") in operator.get(path).text

    review = operator.get(f"{page}review/")
    assert "Approving reserves gpu02" in words(review) and "gives 4 of these GPUs, and 2 were" in words(review)
    slurm.jobs = []  # gpu01 would now be chosen, but its effect was not shown
    poll()
    assert operator.post(f"{page}review/", form(review, "approve") | {"step": "approve"}).url == page
    assert "has not shown the reservation yet" in words(hers.get(page))
    settle()
    made = Reservation.objects.get()
    assert made.nodes == ["gpu02"] and operator.get(f"{page}review/").url == page
    assert f"--account=vision --reservation={made.name} --nodes=1 --gres=gpu:a100:2" in words(hers.get(page))


def test_the_review_leads_to_a_start_that_has_enough(ask, browse):
    operator, page = browse("operator"), f"{page_of(ask(gpus=8))}review/"
    review, before = operator.get(page), stored()
    assert "Only 4 of these GPUs" in words(review) and "Approve and reserve" not in words(review)
    assert "Approving reserves gpu[01-02]" in words(operator.post(page, form(review, "later")))
    named = operator.post(page, form(review, "change") | {"nodes": "gpu01"})
    assert "hpc can refuse it" in words(named) and "train-1" in words(named)
    wrong = operator.post(page, form(review, "change") | {"nodes": "gpu09", "step": "approve"})
    assert wrong.status_code == 422 and "Unknown node on hpc: gpu09" in wrong.text and stored() == before


def test_declining_and_withdrawing(ask, browse):
    hers, declined, withdrawn = browse("researcher", "alice"), page_of(ask()), page_of(ask(gpus=1))
    browse("operator").post(f"{declined}decline/", {"note": "Next week"})
    assert "operator wrote: Next week" in words(hers.get(declined))
    assert "no longer waiting" in words(hers.post(f"{declined}withdraw/", follow=True))
    hers.post(f"{withdrawn}withdraw/")
    assert [item.state for item in ReservationRequest.objects.order_by("pk")] == ["declined", "withdrawn"]


def test_the_button_shows_only_where_it_leads_somewhere(script, browse, request):
    def offered(role):
        return "Ask for GPUs" in words(browse(role).get("/requests/gpus/"))

    assert not offered("researcher")
    request.getfixturevalue("hpc")
    assert offered("researcher") and not offered("viewer")


def test_those_of_an_archived_provider_are_hidden(ask, browse):
    page = page_of(ask())
    Provider.objects.update(archived_at=at(0))
    assert browse("operator").get(f"{page}review/").status_code == 404


def test_the_overview_tells_operators_of_those_that_wait(ask, browse):
    ask()
    assert "1 request for reserved GPUs" in words(browse("operator").get("/"))
    assert "for reserved GPUs" not in words(browse("researcher", "bob").get("/"))
