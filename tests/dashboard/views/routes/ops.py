from tests.dashboard.views.routes import ANYONE, NOBODY, SIGNED_IN

ROUTES = {
    "GET /readyz": ANYONE,
    "GET /metrics": NOBODY,  # with a session; tests/ops tries tokens
    "GET /api/v1/jobs/preview?verb=stop&job=1": SIGNED_IN,
}


def prepare(ids, person):
    """No heartbeats: they could expire before /readyz is asked, and its 503 is an answer too."""
