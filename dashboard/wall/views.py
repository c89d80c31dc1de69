"""The wall, and the admins' pages for displays."""

import time
from functools import cache
from importlib.metadata import version as package_version
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_not_required
from django.db import IntegrityError
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.safestring import mark_safe
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST, require_safe

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.editing import MergingForm, atomic_post, report_kept, row_to_edit
from dashboard.live.middleware import TRUSTED_SECONDS
from dashboard.live.state import Version, short_hash, state_for
from dashboard.live.views import oldest_data
from dashboard.wall.models import LONGEST_ROTATION, SEEN_EVERY, Display, Panel
from dashboard.wall.rendering import picture_of
from fleet.models import Provider

RELOAD_SECONDS = 15


@cache
def release() -> str:
    """Changes with an upgrade: the version, or the page around the picture, which names its files by digest."""
    return short_hash(package_version("gpudeck"), render_to_string("wall/page.html"))


@login_not_required
@csrf_exempt  # so that a POST gets a plain 405
@require_safe
def wall(request: HttpRequest, secret: str) -> HttpResponse:
    """The page or, with X-Wall-Version, its refresh, which is 204 if that version is still current.

    Its templates get no request, so it is the same whoever is signed in, and it sets no cookie.
    """
    stamp = _stamp(request)  # before the display, so that a change to it in between is not missed
    display = Display.opened_by(secret.removesuffix("/"))
    if display is None:
        return HttpResponse(render_to_string("wall/page.html"), status=404, headers={"X-Wall-Gone": "1"})
    _record_visit(display)
    picture, sources = picture_of(request, display)
    digest = short_hash(picture.digest, display.name, display.theme, display.rotate_seconds, release())
    until = int(min(picture.until, time.time() + TRUSTED_SECONDS))
    status = _status(Version(digest, stamp, until, oldest_data(sources)))
    headers = _headers(status)
    if Version.seen(request).digest == digest:
        return HttpResponse(status=204, headers=headers)
    seen = request.headers.get("X-Wall-Version")
    if seen is None and request.GET.get("release") == release():
        # A display fetches this before it reloads, and then finds it in its cache even if the server is down.
        headers["Cache-Control"] = f"private, max-age={RELOAD_SECONDS}"
    context = {"display": display, "picture": mark_safe(picture.html), "status": status, "simulated": settings.DEMO}
    return HttpResponse(render_to_string(f"wall/{'page' if seen is None else 'frame'}.html", context), headers=headers)


def unchanged_wall(request: HttpRequest) -> HttpResponse | None:
    """Only a display that was given its picture a moment ago can know the stamp, so its link need not be looked up."""
    seen = Version.seen(request)
    if request.method == "GET" and time.time() < seen.until and seen.stamp == _stamp(request):
        return HttpResponse(status=204, headers=_headers(_status(seen)))
    return None


def _stamp(request: HttpRequest) -> str:
    return short_hash(state_for(request).stamp, request.path, release())


def _status(version: Version) -> dict[str, str]:
    live = version.status()
    return {"version": live["version"], "release": release(), "data": live["as_of"], "now": live["now"]}


def _headers(status: dict[str, str]) -> dict[str, str]:
    return {f"X-Wall-{name.capitalize()}": value for name, value in status.items()}


def _record_visit(display: Display) -> None:
    now = timezone.now()
    if display.seen_at is None or now - display.seen_at > SEEN_EVERY:
        Display.objects.filter(pk=display.pk).update(seen_at=now)


# The admins' pages for displays.


class DisplayForm(MergingForm, forms.ModelForm):  # type: ignore[type-arg]
    providers = forms.ModelMultipleChoiceField(
        Provider.objects.defer("facts"), required=False, widget=forms.CheckboxSelectMultiple
    )
    panels = forms.MultipleChoiceField(
        choices=Panel.choices,
        widget=forms.CheckboxSelectMultiple,
        error_messages={"required": "Choose at least one panel."},
    )
    rotate_seconds = forms.IntegerField(
        label="Seconds on each screen",
        min_value=0,
        max_value=LONGEST_ROTATION,
        help_text="The panels fill up to three screens. With 0 they all share one, in smaller type.",
    )

    class Meta:
        model = Display
        fields = ["name", "all_providers", "providers", "panels", "rotate_seconds", "theme", "names"]
        labels = {
            "all_providers": "All of them, and any that is added later",
            "names": "Names of people, jobs and projects",
        }
        help_texts = {"name": "It is the heading on the wall."}
        error_messages = {"name": {"unique": "Another display has this name."}}

    def __init__(self, data: Any, instance: Display) -> None:
        super().__init__(data, instance=instance)
        now = "on, so following it hides" if settings.PRIVATE_JOBS else "off, so following it shows"
        self.fields["names"].help_text = (
            f"Privacy is {now} them. Reasons and messages are hidden with the names. "
            "Providers, nodes and GPU models are always named."
        )

    def clean(self) -> dict[str, Any] | None:
        if "providers" in self.cleaned_data:
            if self.cleaned_data["all_providers"] and self.cleaned_data["providers"]:
                self.add_error("providers", "Tick either all of them or single providers, not both.")
            elif not (self.cleaned_data["all_providers"] or self.cleaned_data["providers"]):
                self.add_error("providers", "Choose at least one provider, or all of them.")
        return super().clean()


def display_list(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    rows = [
        (display, [provider.name for provider in display.providers.all()])
        for display in Display.objects.prefetch_related("providers")
    ]
    return render(request, "wall/displays.html", {"rows": rows, "panel_count": len(Panel)})


@atomic_post
def edit_display(request: SignedInRequest, pk: int | None = None) -> HttpResponse:
    require_admin(request)
    stored = None if pk is None else row_to_edit(request, Display, pk)
    name = stored and stored.name  # validation writes what was typed into the instance
    form = DisplayForm(request.POST if request.method == "POST" else None, stored or Display())
    if form.is_valid():
        try:
            with form.instance.audited():
                display = form.save(commit=False)
                # Never the digest: saving must not undo a revocation made meanwhile.
                display.save(update_fields=stored and [field for field in form.fields if field != "providers"])
                form.save_m2m()
        except IntegrityError:
            form.add_error("name", "Another display has this name.")
        else:
            if not stored:
                return _show_new_link(request, display)
            messages.success(request, f"{display} is saved. Its screen follows in a few seconds.")
            report_kept(request, form.kept)
            return redirect("displays")
    return render(request, "wall/display_form.html", {"form": form, "display": stored, "name": name})


@require_POST
@atomic_post
def change_display(request: SignedInRequest, pk: int, change: str) -> HttpResponse:
    require_admin(request)
    display = row_to_edit(request, Display, pk)
    if change == "link":
        # Reloading the page that shows a link sends its form again, which must not end that link.
        if request.POST.get("replaces", "") == (display.digest or "")[:8]:
            return _show_new_link(request, display)
        messages.success(request, f"{display} got a new link a moment ago, which still stands.")
    elif change == "revoke":
        display.revoke()
        messages.success(request, f"The link of {display} is revoked. Its screen goes blank in a few seconds.")
    elif change == "delete":
        with display.audited():
            display.delete()
        messages.success(request, f"{display} is deleted.")
    else:
        raise Http404
    return redirect("displays")


def _show_new_link(request: SignedInRequest, display: Display) -> HttpResponse:
    """In this response alone: a message or a redirect would put it in a cookie, the session or a log."""
    path = display.new_link()
    link = settings.PUBLIC_URL + path if settings.PUBLIC_URL else request.build_absolute_uri(path)
    return render(request, "wall/display_link.html", {"display": display, "link": link})
