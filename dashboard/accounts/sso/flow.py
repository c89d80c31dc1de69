"""The two steps of a sign-in, through allauth. It loads an HTTP stack, so it is imported only when used."""

import logging
from datetime import timedelta
from typing import Any, NoReturn
from urllib.parse import urlsplit

from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter, get_adapter
from allauth.socialaccount.providers.openid_connect.views import callback
from django.conf import settings
from django.contrib.auth import login
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from dashboard.accounts.sso.admission import NotAdmitted, admit
from dashboard.accounts.sso.config import PROVIDER_ID
from fleet.providers.text import clean

log = logging.getLogger(__name__)

# requests' errors are OSErrors; the others come from a reply that is not what the standard describes.
_TROUBLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


def begin(request: HttpRequest, then: str) -> HttpResponse:
    _use_public_host(request)
    try:
        response: HttpResponse = get_adapter().get_provider(request, PROVIDER_ID).redirect(request, "login", then)
    except _TROUBLE as error:
        return _provider_failed(request, error)
    return response


def finish(request: HttpRequest) -> HttpResponse:
    _use_public_host(request)
    try:
        response: HttpResponse = callback(request, PROVIDER_ID)
    except _TROUBLE as error:
        return _provider_failed(request, error)
    return response


def _use_public_host(request: HttpRequest) -> None:
    """allauth makes the redirect address from the Host header, which a proxy need not pass on."""
    if settings.PUBLIC_URL:
        request.META["HTTP_HOST"] = urlsplit(settings.PUBLIC_URL).netloc


class Adapter(DefaultSocialAccountAdapter):  # type: ignore[misc]
    """Takes over once allauth has the claims, so its own sign-up and account pages are never reached."""

    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> NoReturn:
        assert settings.OIDC
        token, about = (sociallogin.account.extra_data.get(part, {}) for part in ("id_token", "userinfo"))
        if not token.get("sub") or token["sub"] != about.get("sub", token["sub"]):
            raise ValueError("its ID token is missing, or names another person than its user info")
        try:
            person = admit(settings.OIDC, token | about)
        except NotAdmitted as refusal:
            log.info("Single sign-on refused subject %s: %s", clean(str(token["sub"])), refusal)
            raise ImmediateHttpResponse(_refused(request, str(refusal), 403)) from None
        login(request, person)
        log.info("%s signed in through single sign-on, as %s", person, person.role)
        # A fixed moment, when groups are read again. A number of seconds would start anew at each write to the session.
        request.session.set_expiry(timedelta(hours=settings.OIDC.session_hours))
        raise ImmediateHttpResponse(redirect(sociallogin.state.get("next") or "overview"))

    def on_authentication_error(
        self, request: HttpRequest, provider: Any, exception: Exception | None = None, **details: Any
    ) -> NoReturn:
        if exception:
            raise ImmediateHttpResponse(_provider_failed(request, exception))
        if "state" not in details["extra_context"]:
            why = "This sign-in took too long, was used already, or began in another browser."
        elif request.GET.get("error") == "access_denied":
            why = "The sign-in was cancelled or denied."
        else:
            why = f"{provider.name} answered with the error '{clean(request.GET.get('error', 'no code'), 60)}'."
        raise ImmediateHttpResponse(_refused(request, why, 400))


def _provider_failed(request: HttpRequest, error: Exception) -> HttpResponse:
    assert settings.OIDC
    cause = clean(f"{type(error).__name__}: {error.__cause__ or error}", 400)
    log.warning("Single sign-on failed: %s", cause.replace(settings.OIDC.client_secret, "[secret]"))
    why = f"{settings.OIDC.name} could not be reached, or did not accept gpudeck. The cause is in gpudeck's log."
    return _refused(request, why, 502)


def _refused(request: HttpRequest, why: str, status: int) -> HttpResponse:
    return render(request, "accounts/not_admitted.html", {"why": why[:1].upper() + why[1:]}, status=status)
