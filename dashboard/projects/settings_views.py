"""The admin's pages for projects. A name can be any text, so it is a parameter, and they lie outside /projects/."""

from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.db.models import Q
from django.http import Http404, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from dashboard.accounts.models import User
from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.editing import report_kept
from dashboard.pagination import MAX_PARAMETER
from dashboard.projects import changes
from dashboard.projects.access import Access
from dashboard.projects.changes import Accept, Effect, Settings
from dashboard.projects.forms import NewProjectForm, SettingsForm, label_of
from fleet.actions.targets import Refusal
from fleet.models import ProjectSettings
from fleet.projects import Project, project_tree

ACCOUNTS_SHOWN = 12


class _NotValid(Exception):
    """The form says why."""


def _confirmed(request: SignedInRequest, *, always_ask: bool = False) -> Accept:
    """A change that gives or takes rights, or moves a project, is shown first."""

    def accept(effect: Effect) -> bool:
        return request.POST.get("confirmed") == effect.stamp or not (always_ask or effect.shifts or effect.notes)

    return accept


@require_http_methods(["GET", "HEAD", "POST"])
def add_project(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    start = Settings(parent=request.GET.get("parent", "")[:255] or None)
    form, effect = NewProjectForm(start, request.POST if request.method == "POST" else None), None
    if form.is_valid():
        try:
            effect = changes.create(form.cleaned_data["name"], form.settings(), _confirmed(request))
        except Refusal as refusal:
            form.add_error(None, str(refusal))
    if effect and effect.saved:
        messages.success(request, f"Added {effect.name}. To put a project below it, change that project's parent.")
        return redirect("project", effect.name)
    return render(request, "projects/settings.html", {"form": form, "effect": effect, "all": project_tree().projects})


@require_http_methods(["GET", "HEAD", "POST"])
def edit_project(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    access = Access(request.user.as_actor())
    project, effect = _asked_for(request), None
    form = SettingsForm(changes.settings_of(access.tree, project))

    def settings_from(stored: Settings) -> Settings:
        nonlocal form
        form = SettingsForm(stored, request.POST)
        if not form.is_valid():
            raise _NotValid
        return form.settings()

    if request.method == "POST":
        try:
            effect = changes.edit(project.name, settings_from, _confirmed(request))
        except _NotValid:
            pass
        except changes.Missing as missing:
            raise Http404(str(missing)) from None
        except Refusal as refusal:
            form.add_error(None, str(refusal))
    if effect and effect.saved:
        messages.success(request, f"Saved {effect.name}.")
        report_kept(request, form.kept)
        return redirect("project", effect.name)
    rows = ProjectSettings.objects.filter(key__in=project.keys).order_by("key")
    context = {
        "form": form,
        "effect": effect,
        "project": project,
        "all": [other for other in access.tree.projects if other is not project],
        "joined": [row.name for row in rows if row.key != project.key],
        "stated": bool(rows),
        "made": not any(source.name.casefold() == project.key for source in project.sources),
        "given": [parent.name for parent in access.tree.parents_given(project)],
        "rivals": access.rival_parents(project),
    }
    return render(request, "projects/settings.html", context)


@require_POST
def join_projects(request: SignedInRequest) -> HttpResponse:
    name, into = request.POST.get("name", "").strip(), request.GET.get("project", "")
    words = {"question": f"Join {name} to {into}?", "button": "Join", "done": f"{name} is now a part of {into}."}
    return _ask_first(request, lambda accept: changes.join(name, into, accept), words)


@require_POST
def separate_project(request: SignedInRequest) -> HttpResponse:
    name = request.GET.get("project", "")
    words = {"question": f"Separate {name}?", "button": "Separate", "done": f"{name} is a project of its own again."}
    return _ask_first(request, lambda accept: changes.separate(name, accept), words)


@require_POST
def remove_project(request: SignedInRequest) -> HttpResponse:
    name = request.GET.get("project", "")
    words = {
        "question": f"Remove what was set for {name}?",
        "button": "Remove",
        "done": f"Removed what was set for {name}.",
    }
    return _ask_first(request, lambda accept: changes.remove(name, accept), words)


def _ask_first(request: SignedInRequest, change: Callable[[Accept], Effect], words: dict[str, str]) -> HttpResponse:
    require_admin(request)
    context: dict[str, Any] = {"project": _asked_for(request), **words}
    try:
        effect = change(_confirmed(request, always_ask=True))
    except Refusal as refusal:
        return render(request, "projects/confirm.html", context | {"problem": str(refusal)})
    if not effect.saved:
        return render(request, "projects/confirm.html", context | {"effect": effect})
    messages.success(request, words["done"])
    return redirect("project", effect.name) if project_tree().get(effect.name) else redirect("projects")


def _asked_for(request: SignedInRequest) -> Project:
    if project := project_tree().get(request.GET.get("project", "")):
        return project
    raise Http404("There is no such project.")


@require_safe
def account_choices(request: SignedInRequest) -> HttpResponse:
    """The picker's few choices for the last name that was typed. Each keeps the names before it."""
    require_admin(request)
    before, comma, typed = request.GET.get("new_leads", "")[:2000].rpartition(",")
    accounts = User.objects.filter(is_active=True).order_by("username")
    for word in typed[:MAX_PARAMETER].split()[:5]:
        accounts = accounts.filter(
            Q(username__icontains=word) | Q(first_name__icontains=word) | Q(last_name__icontains=word)
        )
    choices = [(f"{before}{comma and ', '}{user.username}", label_of(user)) for user in accounts[:ACCOUNTS_SHOWN]]
    return render(request, "projects/account_choices.html", {"choices": choices})
