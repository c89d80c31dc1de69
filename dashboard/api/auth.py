"""Bearer tokens for the API, and the notice that a token is about to lapse."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from ninja.security import HttpBearer

from dashboard.accounts.models import ApiToken
from fleet.actions.targets import Forbidden
from fleet.permissions import Actor, Role


class ApiRequest(HttpRequest):
    auth: Actor


def require_admin(request: ApiRequest) -> None:
    if request.auth.role is not Role.ADMIN:
        raise Forbidden("Only admins can do this.")


class TokenAuth(HttpBearer):
    to_report = False

    def authenticate(self, request: HttpRequest, token: str) -> Actor | None:
        if (user := ApiToken.holder(token.strip(), to_report=self.to_report, or_lapsed=True)) is None:
            return None
        vars(request)["token_notice"] = user.lapse_notice
        return None if user.tokens_lapsed else user.as_actor()


class ReportTokenAuth(TokenAuth):
    """Also takes the tokens that can do nothing else."""

    to_report = True


def token_notice(request: HttpRequest) -> str:
    """The message that the request's token has lapsed or soon will, if either is so."""
    return getattr(request, "token_notice", "")


def with_token_notice(view: Callable[..., HttpResponseBase]) -> Callable[..., HttpResponseBase]:
    @wraps(view)
    def noted(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        response = view(request, *args, **kwargs)
        if notice := token_notice(request):
            response["Gpudeck-Notice"] = notice
        return response

    return noted
