from fleet.models import Identity
from tests.dashboard.views.routes import ADMIN, NOBODY

ROUTES = {
    **{f"GET /accounts/people/{path}": ADMIN for path in ("", "add/", "{user}/")},
    **{f"POST /accounts/people/{path}": ADMIN for path in ("add/", "{user}/", "{user}/active/", "{user}/names/")},
    "POST /accounts/names/{link}/unlink/": ADMIN,
    **{f"GET /accounts/sso/{path}": NOBODY for path in ("", "callback/")},  # unless it is set up
}


def prepare(ids, person):
    ids["link"] = Identity.objects.create(provider_id=ids["provider"], username="b", user_id=ids["user"]).pk
