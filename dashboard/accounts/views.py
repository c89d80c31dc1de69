"""Signing in, a person's own account, and the admins' pages for people, their names at providers and their tokens."""

import logging
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login, update_session_auth_hash
from django.contrib.auth import views as auth_views
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import UsernameField
from django.contrib.messages.views import SuccessMessageMixin
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db import transaction
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse, reverse_lazy
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_GET, require_POST

from dashboard.accounts import linking
from dashboard.accounts.forms import FirstAdminForm, LinkForm, PersonForm, TokenForm
from dashboard.accounts.models import ApiToken, SetupLink, SignInAttempt, User, keeping_an_admin
from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.editing import atomic_post, report_kept, row_to_edit
from fleet import audit
from fleet.models import ChangeCounter, Identity, Provider
from fleet.permissions import Role
from jobs.usage.people import everyone

logger = logging.getLogger(__name__)

PAGE_SIZE = 50


class SignIn(auth_views.LoginView):
    template_name = "accounts/login.html"

    def get_context_data(self, **context: Any) -> dict[str, Any]:
        sso_name = settings.OIDC and settings.OIDC.name
        return super().get_context_data(no_admin=not sso_name and SetupLink.needed(), sso_name=sso_name, **context)

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        # Normalised as the form will, or each spelling of a name would get its own allowance.
        username = UsernameField(max_length=150).to_python(request.POST.get("username", "")) or ""
        attempt = SignInAttempt.begin(username, _client_address(request))
        if attempt is None:
            context = self.get_context_data(form=self.get_form_class()(request), throttled=True)
            response = self.render_to_response(context, status=429)
            response["Retry-After"] = int(SignInAttempt.WINDOW.total_seconds())
            return response
        form = self.get_form()
        if not form.is_valid():
            return self.form_invalid(form)
        attempt.succeeded()
        return self.form_valid(form)


def _client_address(request: HttpRequest) -> str:
    # Each trusted proxy appends the address that it saw; anything before those is the client's own claim.
    forwarded = request.headers.get("X-Forwarded-For", "").replace(",", " ").split()
    chain = [*forwarded, str(request.META.get("REMOTE_ADDR", ""))]
    return chain[max(0, len(chain) - 1 - int(settings.TRUSTED_PROXIES))][:64]


class ChangePassword(SuccessMessageMixin, auth_views.PasswordChangeView):  # type: ignore[type-arg]
    template_name = "accounts/password.html"
    success_url = reverse_lazy("account")
    success_message = "Your password is changed."


# A link, not a form: the content policy would stop a form's redirect to the identity provider.
@login_not_required
@require_GET
def sso_login(request: HttpRequest) -> HttpResponse:
    _require_sso()
    from dashboard.accounts import sso

    next_url = request.GET.get("next", "")
    ours = next_url.startswith("/") and url_has_allowed_host_and_scheme(next_url, None)
    return sso.begin(request, next_url if ours else reverse("overview"))


@login_not_required
@require_GET
def sso_callback(request: HttpRequest, provider_id: str) -> HttpResponse:
    _require_sso()
    from dashboard.accounts import sso

    return sso.finish(request)


def _require_sso() -> None:
    if not settings.OIDC:
        raise Http404("Single sign-on is not set up.")


def admin_sign_in(request: SignedInRequest) -> HttpResponse:
    """Replaces Django admin's own sign-in form, which is not throttled."""
    if not request.user.is_staff:
        raise PermissionDenied("Administration is for operators and admins.")
    return redirect(reverse("admin:index"))


@login_not_required
def setup(request: HttpRequest, secret: str) -> HttpResponse:
    form = FirstAdminForm(request.POST if request.method == "POST" else None)
    if not SetupLink.matching(secret).exists():
        return render(request, "accounts/setup.html", status=404)
    if not form.is_valid():
        return render(request, "accounts/setup.html", {"form": form})
    with transaction.atomic(), audit.acting_as(audit.Author(form.instance.username, "web")):
        if not SetupLink.matching(secret).delete()[0]:
            return render(request, "accounts/setup.html", status=404)
        form.instance.role = Role.ADMIN
        user = form.save()
    login(request, user)
    return redirect("overview")


@atomic_post
def account(request: SignedInRequest) -> HttpResponse:
    form = TokenForm(request.POST if request.method == "POST" else None)
    secret = None
    if form.is_valid():
        row_to_edit(request, User, request.user.pk)  # so that the second of a double click waits
        if made := request.user.tokens.filter(prefix=form.cleaned_data["starts_with"]).first():
            advice = "It is shown only once. If you have not copied it, revoke it and make another."
            messages.info(request, f"This form has made the token {made} already. {advice}")
            return redirect("account")
        secret = ApiToken.issue(request.user, **form.cleaned_data)
        form = TokenForm()
    actor = request.user.as_actor()
    providers = Provider.objects.filter(archived_at=None, feeds__name="jobs")  # nobody has a name at an exporter
    context = {
        "form": form,
        "secret": secret,
        "tokens": request.user.tokens.order_by("-pk"),
        "names": [(provider, sorted(actor.names_at(provider))) for provider in providers],
    }
    return render(request, "accounts/account.html", context)


@require_POST
def revoke_token(request: SignedInRequest, pk: int) -> HttpResponse:
    token = get_object_or_404(ApiToken.objects if request.user.is_admin else request.user.tokens, pk=pk)
    ApiToken.revoke(ApiToken.objects.filter(pk=pk))
    messages.success(request, f"The token {token} is revoked.")
    return redirect("account") if token.user == request.user else redirect("person", token.user_id)


def person_list(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    text, role = request.GET.get("q", "").strip()[:200], request.GET.get("role", "")
    people = User.objects.filter(role=role) if role else User.objects.all()
    for word in text.split():
        described = Q(username__icontains=word) | Q(first_name__icontains=word) | Q(last_name__icontains=word)
        linked = Identity.objects.filter(username__icontains=word).values("user")
        people = people.filter(described | Q(email__icontains=word) | Q(pk__in=linked))
    people = people.order_by("-is_active", "username").prefetch_related("identities__provider", "tokens")
    page = Paginator(people, PAGE_SIZE).get_page(request.GET.get("page"))
    rows = [(person, sum(token.status == "active" for token in person.tokens.all())) for person in page]
    context: dict[str, Any] = {"page": page, "rows": rows, "q": text, "role": role, "roles": Role.choices}
    context["without_account"] = sum(not known.user_id for known in everyone().by_key.values())
    return render(request, "people/list.html", context)


def add_person(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    form = PersonForm(request.POST or None, by=request.user, initial={"role": Role.RESEARCHER})
    if not form.is_valid():
        return render(request, "people/person.html", {"form": form})
    person = form.save()
    logger.info("%s added %s as %s", request.user, person, person.role)
    messages.success(request, f"{person} is added.")
    return redirect("person", person.pk)


def edit_person(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    if request.method != "POST":
        return _person_page(request, pk)
    with keeping_an_admin():
        form = PersonForm(request.POST, instance=row_to_edit(request, User, pk), by=request.user)
        if not form.is_valid():
            return _person_page(request, pk, form=form)
        person = form.save()
    if person == request.user:
        update_session_auth_hash(request, person)
    logger.info("%s changed [%s] of %s, who is %s", request.user, ", ".join(form.changed_data), person, person.role)
    messages.success(request, f"{person} is saved.")
    report_kept(request, form.kept)
    return redirect("person", pk)


@require_POST
def set_active(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    person = get_object_or_404(User, pk=pk)
    if person == request.user:
        raise PermissionDenied("You cannot deactivate yourself. Another admin can.")
    person.is_active = request.POST.get("active") == "yes"
    with keeping_an_admin():
        person.save(update_fields=["is_active"])
    logger.info("%s %s %s", request.user, "activated" if person.is_active else "deactivated", person)
    now = "can sign in again" if person.is_active else "is signed out everywhere, and their tokens are revoked"
    messages.success(request, f"{person} {now}.")
    return redirect("person", pk)


@require_POST
def link_name(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    person, form = get_object_or_404(User, pk=pk), LinkForm(request.POST)
    if not (form.is_valid() and (prospect := form.prospect)):
        return _person_page(request, pk, link_form=form)
    former = linking.link(person, prospect)
    logger.info("%s linked %s on %s to %s", request.user, prospect.name, prospect.provider, person)
    messages.success(request, f"{prospect.outcome(person)} {former}".strip())
    return redirect("person", pk)


@require_POST
def unlink_name(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    link = get_object_or_404(Identity, pk=pk)
    with link.user.audited("unlink"):
        link.delete()
    ChangeCounter.bump("providers")
    logger.info("%s unlinked %s from %s", request.user, link, link.user)
    messages.success(request, f"{link} is no longer linked.")
    return redirect("person", link.user_id)


def _person_page(
    request: SignedInRequest, pk: int, form: PersonForm | None = None, link_form: LinkForm | None = None
) -> HttpResponse:
    person = get_object_or_404(User, pk=pk)  # afresh: a form that failed has changed its own copy
    links = list(person.identities.filter(provider__archived_at=None).select_related("provider"))
    providers, actor = list(Provider.objects.filter(archived_at=None)), person.as_actor()
    linked = {(link.provider_id, link.username) for link in links}
    context = {
        "person": person,
        "form": form or PersonForm(instance=person, by=request.user),
        "link_form": link_form or (LinkForm() if providers else None),
        "links": links,
        "offered_names": linking.offered_names(),
        "key": (known := everyone().by_user.get(pk)) and known.key,
        "namesakes": [
            linking.Prospect.of(provider, person.username)
            for provider in providers
            if person.username in actor.names_at(provider) and (provider.pk, person.username) not in linked
        ],
        "tokens": person.tokens.order_by("-pk"),
    }
    return render(request, "people/person.html", context)
