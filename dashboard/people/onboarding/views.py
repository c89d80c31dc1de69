"""The admins' page that links or invites many people, and its preview."""

from django.contrib import messages
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.views.decorators.http import require_GET

from dashboard.accounts.linking import lifetime_usage, unclaimed
from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.people.onboarding import applying, files
from dashboard.people.onboarding.forms import FileForm, OwnerForm, ProviderUsersForm, RosterForm, providers_with_users
from dashboard.people.onboarding.plans import BAD, CHANGE, LEFT_OUT, UNCHANGED, Plan, plan
from fleet.actions.targets import Refusal

FORMS: dict[str, type[RosterForm]] = {"provider": ProviderUsersForm, "file": FileForm, "owner": OwnerForm}
ROWS_SHOWN = 500  # of each outcome but a change. Every change is shown


def onboard(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    source = request.POST.get("source", "")
    if source not in FORMS:
        return _forms_page(request)
    form = FORMS[source](request.POST, request.FILES, prefix=source)
    if not form.is_valid() or "back" in request.POST:
        owner = form.cleaned_data.get("key")
        return redirect("person_page", owner.key) if owner else _forms_page(request, form)
    problem = ""
    if fingerprint := request.POST.get("fingerprint"):
        try:
            done = applying.apply(form.roster, form.options, fingerprint)
        except Refusal as refusal:
            problem = str(refusal)
        else:
            messages.success(request, f"Done: {done.summary}.")
            return redirect("invitations" if done.counts["invitations"] else "people")
    return _preview_page(request, form, plan(form.roster, form.options), problem)


def _forms_page(request: SignedInRequest, sent: RosterForm | None = None) -> HttpResponse:
    waiting = {provider: len(names) for provider, names in unclaimed(providers_with_users()).items()}
    named = request.POST.get("provider-provider") or request.GET.get("provider")
    chosen = max(waiting, key=lambda provider: (provider.name == named, waiting[provider]), default=None)
    forms: dict[str, RosterForm] = {"file": FileForm(prefix="file")}
    if chosen:
        forms["provider"] = ProviderUsersForm(prefix="provider", initial=ProviderUsersForm.stored_for(chosen))
    if sent:
        forms[str(sent.prefix)] = sent
    context = {"forms": forms, "waiting": waiting, "chosen": chosen, "in_all": sum(waiting.values())}
    return render(request, "people/onboard.html", context)


def _preview_page(request: SignedInRequest, form: RosterForm, found: Plan, problem: str) -> HttpResponse:
    # What needs an admin's eye comes first.
    changes = sorted(found.by_outcome[CHANGE], key=lambda row: (not row.leads, not row.notes))
    names = [(row.entry.provider.pk if row.entry.provider else 0, row.entry.name) for row in changes]
    usage = lifetime_usage(names) or {}
    carried = {field.html_name: field.data for field in form if field.name != "file" and field.data}
    if isinstance(form, FileForm):
        carried[form["text"].html_name] = form.cleaned_data["text"]
    unchanged = [row for row in found.by_outcome[UNCHANGED] if row.notes]
    context = {
        "plan": found,
        "problem": problem,
        "source": form.prefix,
        "carried": carried,
        "changes": [(row, usage.get(name)) for row, name in zip(changes, names, strict=True)],
        "bad": found.by_outcome[BAD][:ROWS_SHOWN],
        "left_out": found.by_outcome[LEFT_OUT][:ROWS_SHOWN],
        "noted": unchanged[:ROWS_SHOWN],
    }
    return render(request, "people/preview.html", context)


@require_GET
def unlinked_file(request: SignedInRequest) -> HttpResponseBase:
    require_admin(request)
    return files.download("people-without-an-account.csv", files.to_fill_in(list(providers_with_users())))
