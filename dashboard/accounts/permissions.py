"""Everything needs a sign-in, unless its view says otherwise, and some pages need an admin."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django_htmx.middleware import HtmxDetails

from dashboard.accounts.models import User


class SignedInRequest(HttpRequest):
    user: User
    htmx: HtmxDetails


class SignInRequired(LoginRequiredMiddleware):
    def process_view(
        self,
        request: HttpRequest,
        view_func: Callable[..., HttpResponseBase],
        view_args: tuple[Any, ...],
        view_kwargs: dict[Any, Any],
    ) -> HttpResponseBase | None:
        if request.resolver_match and request.resolver_match.namespace == "api":
            return None  # it checks tokens itself
        refusal = super().process_view(request, view_func, view_args, view_kwargs)
        if refusal is None or "HX-Request" not in request.headers:
            return refusal
        # A redirect would be followed, and the sign-in page swapped into the fragment's place.
        page = urlsplit(request.headers.get("HX-Current-URL", "/"))._replace(scheme="", netloc="").geturl()
        return HttpResponse(status=401, headers={"HX-Redirect": redirect_to_login(page).url})


def require_admin(request: SignedInRequest) -> None:
    if not request.user.is_admin:
        raise PermissionDenied("Only admins can do this.")
