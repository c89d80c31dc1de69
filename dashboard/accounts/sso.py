"""Single sign-on with OpenID Connect: from the claims to one of our people, and the two steps through allauth.

allauth loads an HTTP stack, so this is imported only when it is used.
"""

import logging
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NoReturn
from urllib.parse import quote_plus, urlsplit

from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter, get_adapter
from allauth.socialaccount.providers.oauth2.client import OAuth2Error
from allauth.socialaccount.providers.oauth2.views import OAuth2CallbackView
from allauth.socialaccount.providers.openid_connect.views import OpenIDConnectOAuth2Adapter
from django.conf import settings
from django.contrib.auth import login
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import IntegrityError, transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from dashboard.accounts.models import User, digest
from dashboard.runtime.environment import SSO_PROVIDER_ID, SingleSignOn
from fleet import audit
from fleet.providers.utils.text import clean
from fleet.sign_on_groups import store_groups

logger = logging.getLogger(__name__)

# requests' errors are OSErrors; the others come from a reply that is not what the standard describes.
_PROVIDER_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError)


class NotAdmitted(Exception):
    """Its text is for the person who tried."""


def admit(sso: SingleSignOn, claims: Mapping[str, Any]) -> User:
    """A person is known by the issuer's subject: a name or an address can pass to someone else."""
    subject = digest(f"{sso.issuer} {claims['sub']}")
    groups = _groups(_claim(claims, sso.groups_claim))
    role = sso.role_of(groups)
    try:
        with transaction.atomic(), audit.acting_as(audit.Author(sso.name, "sso")):
            person = User.objects.select_for_update().filter(sso_subject=subject).first()
            if role:
                person = person or _account_for_first_sign_in(sso, claims)
                if not person.is_active:
                    raise NotAdmitted("Your account here is deactivated. Ask an admin.")
                person.sso_subject, person.uses_sso, person.sso_refused, person.role = subject, True, False, role
                _copy_profile(person, claims)
                person.save()
                store_groups(person, groups)
                return person
            if person:
                person.sso_refused = True
                person.end_sessions()
                person.save()
    except IntegrityError:
        raise NotAdmitted("Another sign-in with your name was under way. Try again.") from None
    if _claim(claims, sso.groups_claim) is None:
        raise NotAdmitted(f"{sso.name} named no groups for you (the claim '{sso.groups_claim}'). Ask an admin.")
    raise NotAdmitted("None of your groups has access here. Ask an admin.")


def _account_for_first_sign_in(sso: SingleSignOn, claims: Mapping[str, Any]) -> User:
    name = _claim(claims, sso.username_claim)
    if not (isinstance(name, str) and name):
        raise NotAdmitted(f"{sso.name} gave no user name (the claim '{sso.username_claim}'). Ask an admin.")
    if sso.username_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise NotAdmitted(f"Verify your e-mail address with {sso.name} first.")
    try:
        User._meta.get_field("username").run_validators(name)
        usable = name == User.normalize_username(name)  # a look-alike must not become someone else's name
    except ValidationError:
        usable = False
    if not usable:
        raise NotAdmitted(f"'{clean(name, 60)}' cannot be a user name here: only letters, digits and @ . + - _ can.")
    namesakes = list(User.objects.select_for_update().filter(username__iexact=name))
    if not namesakes:
        return User(username=name)
    if len(namesakes) == 1 and namesakes[0].uses_sso and namesakes[0].sso_subject is None:
        return namesakes[0]
    raise NotAdmitted(
        f"There is another account named {name} here. If it is yours, ask an admin to switch it to single sign-on."
    )


def _copy_profile(person: User, claims: Mapping[str, Any]) -> None:
    for field, claim in (("first_name", "given_name"), ("last_name", "family_name")):
        if isinstance(claims.get(claim), str):
            setattr(person, field, clean(claims[claim], 150))
    address = claims.get("email")
    if isinstance(address, str) and len(address) <= 254 and claims.get("email_verified") not in (False, "false"):
        try:
            validate_email(address)
        except ValidationError:
            return
        person.email = address


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """By its whole name, which may be an address with dots, or else by a path such as realm_access.roles."""
    if name in claims:
        return claims[name]
    first, _, rest = name.partition(".")
    return _claim(claims[first], rest) if rest and isinstance(claims.get(first), dict) else None


def _groups(claim: Any) -> list[str]:
    # Some providers send a lone group as text, and some a table whose keys are the groups.
    return [group for group in (claim if isinstance(claim, list | dict) else [claim]) if isinstance(group, str)]


def begin(request: HttpRequest, next_url: str) -> HttpResponse:
    _use_public_host(request)
    try:
        response: HttpResponse = (
            get_adapter().get_provider(request, SSO_PROVIDER_ID).redirect(request, "login", next_url)
        )
    except _PROVIDER_ERRORS as error:
        return _provider_failed(request, error)
    return response


def finish(request: HttpRequest) -> HttpResponse:
    _use_public_host(request)
    try:
        response: HttpResponse = OAuth2CallbackView.adapter_view(_TokenExchange(request, SSO_PROVIDER_ID))(request)
    except _PROVIDER_ERRORS as error:
        return _provider_failed(request, error)
    return response


def _use_public_host(request: HttpRequest) -> None:
    """allauth makes the redirect address from the Host header, which a proxy need not pass on."""
    if settings.PUBLIC_URL:
        request.META["HTTP_HOST"] = urlsplit(settings.PUBLIC_URL).netloc


class _TokenExchange(OpenIDConnectOAuth2Adapter):  # type: ignore[misc]
    """Discovery lists the provider's ways to take a secret, and not the one that this client is registered for.

    So HTTP Basic, the standard's default, goes first, and then the form. allauth alone would use only the form.
    """

    def get_access_token_data(self, request: HttpRequest, app: Any, client: Any, **options: Any) -> Any:
        offered = self.openid_config.get("token_endpoint_auth_methods_supported", ())
        refusal = ""
        if "client_secret_basic" in offered or "client_secret_post" not in offered:
            basic = self.get_client(request, app)
            basic.basic_auth = True
            basic.consumer_key, basic.consumer_secret = quote_plus(app.client_id), quote_plus(app.secret)  # RFC 6749
            try:
                return super().get_access_token_data(request, app, basic, **options)
            except OAuth2Error as error:
                refusal = f"With HTTP Basic: {error}. In the form: "
        client.basic_auth = False
        try:
            return super().get_access_token_data(request, app, client, **options)
        except OAuth2Error as error:
            raise OAuth2Error(f"{refusal}{error}") from None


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
            logger.info("Single sign-on refused subject %s: %s", clean(str(token["sub"])), refusal)
            raise ImmediateHttpResponse(_refused(request, str(refusal), 403)) from None
        login(request, person)
        logger.info("%s signed in through single sign-on, as %s", person, person.role)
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
    cause, secret = f"{type(error).__name__}: {error.__cause__ or error}", settings.OIDC.client_secret
    cause = cause.replace(secret, "[secret]").replace(quote_plus(secret), "[secret]")
    logger.warning("Single sign-on failed: %s", clean(cause, 800))
    why = f"{settings.OIDC.name} could not be reached, or did not accept gpudeck. The cause is in gpudeck's log."
    return _refused(request, why, 502)


def _refused(request: HttpRequest, why: str, status: int) -> HttpResponse:
    return render(request, "accounts/not_admitted.html", {"why": why[:1].upper() + why[1:]}, status=status)
