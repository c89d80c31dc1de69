from dashboard.wall.models import Display
from tests.dashboard.views.routes import ADMIN, ANYONE, NOBODY

ROUTES = {
    "GET /wall/{wall_secret}/": ANYONE,
    "GET /wall/": NOBODY,
    "GET /wall/wrong/": NOBODY,
    "GET /displays/": ADMIN,
    **{f"{method} /displays/{path}/": ADMIN for method in ("GET", "POST") for path in ("add", "{display}")},
    **{f"POST /displays/{{display}}/{change}/": ADMIN for change in ("link", "revoke", "delete")},
}


def prepare(ids, person):
    ids["wall_secret"] = Display.add("Lobby").split("/")[2]
    ids["display"] = Display.objects.get().pk
