"""The API's root: its routers, documentation page and error responses.

Generated clients use the operation ids, which ninja derives from each view's module and name. So a view that is moved
or renamed keeps its released id through `operation_id`.
"""

import json
import logging
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import RequestDataTooBig
from django.db import OperationalError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from ninja import NinjaAPI, Swagger
from ninja.errors import AuthenticationError, ValidationError

from dashboard.api import (
    actions,
    alerts,
    announcements,
    attention,
    billing,
    calendar,
    capacity,
    causes,
    demand,
    digests,
    finder,
    gpu_models,
    jobs,
    nodes,
    people,
    projects,
    providers,
    queue,
    quotas,
    reclaim,
    reliability,
    replays,
    reservation_requests,
    reservations,
    settings,
    statements,
    sweep_actions,
    sweeps,
    usage,
)
from dashboard.api.auth import TokenAuth, token_notice, with_token_notice
from dashboard.api.responses import Renderer
from dashboard.middleware import CONTENT_POLICY, DATABASE_FAILED
from fleet.actions.targets import Refusal
from jobs.usage.reports import NotReady

logger = logging.getLogger(__name__)


class LocalDocs(Swagger):
    """Swagger UI from our own static files, never from a CDN."""

    def render_page(self, request: HttpRequest, api: NinjaAPI, **kwargs: Any) -> HttpResponse:
        options = {**self.settings, "url": self.get_openapi_url(api, kwargs), "validatorUrl": None}
        return render(request, self.template, {"swagger_settings": json.dumps(options), "api": api})


def _require_session_or_token(view: Callable[..., HttpResponse]) -> Any:
    @wraps(view)
    def guarded(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if not (request.user.is_authenticated or TokenAuth()(request)):
            return redirect_to_login(request.get_full_path())
        response = view(request, *args, **kwargs)
        response["Content-Security-Policy"] = f"{CONTENT_POLICY}; style-src 'self' 'unsafe-inline'"  # for Swagger UI
        return response

    return guarded


api = NinjaAPI(
    title="gpudeck",
    version="1",
    urls_namespace="api",
    auth=TokenAuth(),
    renderer=Renderer(),
    docs=LocalDocs({"deepLinking": False, "defaultModelsExpandDepth": -1}),  # its deep links are inside buttons
    docs_decorator=_require_session_or_token,
)
api.add_decorator(with_token_notice, mode="view")
for router in (
    providers.router,
    jobs.router,
    jobs.training_router,
    causes.router,
    sweeps.router,
    sweep_actions.router,
    nodes.router,
    nodes.gpu_router,
    reliability.router,
    calendar.router,
    finder.router,
    queue.router,
    gpu_models.router,
    quotas.router,
    billing.router,
    usage.router,
    projects.router,
    people.router,
    demand.router,
    replays.router,
    capacity.router,
    digests.router,
    announcements.router,
    alerts.router,
    attention.router,
    statements.router,
    reclaim.router,
    reservations.router,
    reservation_requests.router,
    actions.router,
    settings.router,
):
    api.add_router("", router)


@api.exception_handler(Refusal)
def refused(request: HttpRequest, refusal: Refusal) -> HttpResponse:
    response = api.create_response(request, {"detail": str(refusal)}, status=refusal.status)
    if refusal.status == 429:
        response["Retry-After"] = 60 - int(time.time()) % 60
    return response


@api.exception_handler(NotReady)
def not_ready(request: HttpRequest, error: NotReady) -> HttpResponse:
    return api.create_response(request, {"detail": str(error)}, status=503)


@api.exception_handler(OperationalError)
def database_failed(request: HttpRequest, error: OperationalError) -> HttpResponse:
    logger.error("The database failed: %s", error)
    return api.create_response(request, {"detail": DATABASE_FAILED}, status=503)


@api.exception_handler(RequestDataTooBig)
def too_big(request: HttpRequest, error: RequestDataTooBig) -> HttpResponse:
    return api.create_response(request, {"detail": "A request may hold 2.5 MB at most."}, status=413)


@api.exception_handler(ValidationError)
def invalid(request: HttpRequest, error: ValidationError) -> HttpResponse:
    detail = " ".join(f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors[:10])
    return api.create_response(request, {"detail": detail}, status=422)


@api.exception_handler(AuthenticationError)
def unauthenticated(request: HttpRequest, error: AuthenticationError) -> HttpResponse:
    detail = "Send 'Authorization: Bearer TOKEN' with a token that is neither expired, revoked nor only for reporting."
    response = api.create_response(request, {"detail": token_notice(request) or detail}, status=401)
    response["WWW-Authenticate"] = "Bearer"
    return response
