from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_GET


# A link, not a form: the content policy would stop a form's redirect to the identity provider.
@login_not_required
@require_GET
def begin(request: HttpRequest) -> HttpResponse:
    _require_sso()
    from dashboard.accounts.sso import flow

    then = request.GET.get("next", "")
    ours = then.startswith("/") and url_has_allowed_host_and_scheme(then, None)
    return flow.begin(request, then if ours else reverse("overview"))


@login_not_required
@require_GET
def finish(request: HttpRequest, provider_id: str) -> HttpResponse:
    _require_sso()
    from dashboard.accounts.sso import flow

    return flow.finish(request)


def _require_sso() -> None:
    if not settings.OIDC:
        raise Http404("Single sign-on is not set up.")
