from dashboard.reservation_requests.models import ReservationRequest
from tests.dashboard.reservations import helpers
from tests.dashboard.reservations.helpers import at


def wish(gpus=4, start=1, end=5, **more):
    times = {"starts_at": at(start).isoformat(), "ends_at": at(end).isoformat()}
    return {"gpus": gpus, "reason": "A paper is due"} | times | more


def page_of(route):
    return f"/requests/gpus/{route.rpartition('/')[2]}/"


def stored():
    return [list(ReservationRequest.objects.values()), *helpers.stored()]
