from jobs.usage.models import Budget, Price
from tests.dashboard.views.routes import ADMIN, OPERATOR, SIGNED_IN

ROUTES = {f"GET {path}": SIGNED_IN for path in ("/usage/", "/usage/usage.csv", "/api/v1/usage", "/api/v1/usage.csv")}
ROUTES["GET /admin/usage/"] = ADMIN
for name in ("price", "budget"):
    listing, one = f"/admin/usage/{name}", f"/admin/usage/{name}/{{{name}}}"
    ROUTES |= {f"GET {listing}/": ADMIN, f"GET {listing}/add/": ADMIN, f"POST {listing}/add/": ADMIN}
    ROUTES |= {f"GET {one}/{page}/": ADMIN for page in ("change", "history", "delete")}
    ROUTES |= {f"GET {one}/": OPERATOR, f"POST {one}/change/": ADMIN}  # the first only redirects


def prepare(ids, person):
    ids["price"] = Price.objects.create(model="a100", per_hour=2, currency="EUR").pk
    ids["budget"] = Budget.objects.create(project="vision", gpu_hours=10).pk
