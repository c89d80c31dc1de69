from datetime import date, timedelta

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from dashboard.accounts.models import User
from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.alerts.notifications import why_unreachable
from dashboard.digests import subscriptions
from dashboard.digests.contents import WEEK, digest_for, last_week
from dashboard.digests.sending import SENT_AT_HOUR
from dashboard.digests.wording import notes_of, sections_of, subject_of
from dashboard.links import with_prefix
from fleet import audit
from jobs.usage.periods import EARLIEST
from jobs.usage.reports import NotReady


class PreviewForm(forms.Form):
    week = forms.DateField(required=False, error_messages={"invalid": "Give a day of the week, as in 2030-01-31."})
    person = forms.CharField(required=False, max_length=150)

    def clean_week(self) -> date:
        day: date = self.cleaned_data["week"] or last_week()
        if not EARLIEST + 2 * WEEK <= day < last_week() + WEEK:
            raise forms.ValidationError("A digest is about a week that has ended.")
        return day - timedelta(days=day.weekday())

    def clean_person(self) -> User | None:
        name = self.cleaned_data["person"]
        if name and not (person := User.objects.filter(username=name).first()):
            raise forms.ValidationError(f"There is no account named {name}.")
        return person if name else None

    @property
    def problem(self) -> str:
        return " ".join(str(errors[0]) for errors in self.errors.values())


@require_safe
def preview(request: SignedInRequest) -> HttpResponse:
    if request.GET.get("person"):
        require_admin(request)
    form = PreviewForm(request.GET)
    reader = (form.is_valid() and form.cleaned_data["person"]) or request.user
    context = {
        "reader": reader,
        "subscribed": subscriptions.is_subscribed(reader),
        "unreachable": why_unreachable(reader),
        "hour": SENT_AT_HOUR,
    }
    if not form.is_valid():
        return render(request, "digests/preview.html", context | {"problem": form.problem}, status=400)
    try:
        digest = digest_for(reader.as_actor(), form.cleaned_data["week"])
    except NotReady as error:
        return render(request, "digests/preview.html", context | {"problem": str(error)}, status=503)
    sections = [section._replace(path=with_prefix(section.path)) for section in sections_of(digest)]
    shown = {"subject": subject_of(digest), "sections": sections, "notes": notes_of(digest)}
    return render(request, "digests/preview.html", context | shown)


@require_POST
def choose(request: SignedInRequest) -> HttpResponse:
    subscriptions.choose(request.user, wanted := request.POST.get("wanted") == "1")
    messages.success(request, "You get the digest from next Monday on." if wanted else "You get no more digests.")
    return redirect("digest")


@login_not_required
@csrf_exempt  # the link is the proof, and mail programs post to it
@require_http_methods(["GET", "HEAD", "POST"])
def stop(request: HttpRequest, pk: int, signature: str) -> HttpResponse:
    """Opening it changes nothing, because mail scanners open links."""
    user = subscriptions.owner_of_link(pk, signature)
    if user and request.method == "POST":
        with audit.acting_as(audit.Author(user.username, "web", user.pk)):
            subscriptions.choose(user, False)
    context = {"valid": bool(user), "subscribed": user and subscriptions.is_subscribed(user)}
    return render(request, "digests/stop.html", context, status=200 if user else 404)
