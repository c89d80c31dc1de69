from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST, require_safe

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.announcements import forms
from dashboard.announcements.forms import AnnouncementForm, HelpLinkForm
from dashboard.announcements.models import Announcement, HelpLink, posted
from dashboard.editing import atomic_post, report_kept


@require_safe
def banner(request: SignedInRequest) -> HttpResponse:
    """For a page that stays open."""
    return render(request, "announcements/banner.html", {"posted": posted()})


def _page(
    request: SignedInRequest, form: AnnouncementForm | None = None, link_form: HelpLinkForm | None = None
) -> HttpResponse:
    stored = Announcement.objects.first()
    context = {
        "stored": stored,
        "form": form or AnnouncementForm(instance=stored),
        "link_form": link_form or HelpLinkForm(prefix="link"),
        "links": HelpLink.objects.all(),
    }
    return render(request, "announcements/settings.html", context)


@atomic_post
def edit_announcement(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    if request.method != "POST":
        return _page(request)
    form = AnnouncementForm(request.POST, instance=Announcement.objects.select_for_update().first())
    if not form.is_valid():
        return _page(request, form)
    forms.save(form.instance)
    messages.success(request, "The announcement is posted. Open pages show it within a minute.")
    report_kept(request, form.kept)
    return redirect("announcement")


@require_POST
def remove_announcement(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    forms.remove(Announcement())
    messages.success(request, "The announcement is removed.")
    return redirect("announcement")


@require_POST
@atomic_post
def add_link(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    form = HelpLinkForm(request.POST, prefix="link")
    if not form.is_valid():
        return _page(request, link_form=form)
    forms.save(form.instance)
    messages.success(request, "The link is added, at the foot of every page.")
    return redirect("announcement")


@require_POST
def remove_link(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    forms.remove(get_object_or_404(HelpLink, pk=pk))
    messages.success(request, "The link is removed.")
    return redirect("announcement")
