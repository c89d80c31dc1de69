"""The GPU catalog: every spelling seen, and mapping one to a model."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.editing import MergingForm, report_kept
from fleet import catalog
from fleet.actions.targets import Invalid
from fleet.cards import CARDS
from fleet.models import GpuSpelling
from jobs import spellings


class MappingForm(MergingForm, forms.Form):
    spelling = forms.CharField(max_length=255, help_text="As the provider writes it. Case does not matter.")
    name = forms.CharField(
        max_length=80,
        label="Model",
        help_text="Choose a known card, or type a new name. For a slice, give the card that it is a part of.",
        widget=forms.TextInput({"list": "known-models"}),
    )
    memory_gib = forms.IntegerField(
        min_value=1,
        max_value=spellings.MAX_MEMORY_GIB,
        required=False,
        label="Memory in GB",
        help_text="Of one GPU or slice. Leave it empty if the model's name settles it, or you do not know.",
    )
    share = forms.CharField(
        max_length=24,
        required=False,
        label="Share of a card",
        help_text="Such as 1/7 or 0.25. Leave it empty for a whole card or a MIG profile.",
    )

    def clean_share(self) -> float | None:
        try:
            return spellings.parse_share(self.cleaned_data["share"])
        except Invalid as refusal:
            raise forms.ValidationError(str(refusal)) from None


def spelling_list(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    rows = spellings.seen()
    unknown = sum(not row.model.known for row in rows)
    return render(request, "gpu_models/list.html", {"rows": rows, "unknown": unknown})


def map_spelling(request: SignedInRequest) -> HttpResponse:
    require_admin(request)
    actor, spelling = request.user.as_actor(), request.GET.get("spelling", "")[:255]
    stored = GpuSpelling.objects.filter(spelling=spelling.strip().casefold()).first()
    form = MappingForm(request.POST if request.method == "POST" else None, initial=_initial(spelling, stored))
    form.fields["spelling"].disabled = bool(spelling)
    try:
        if "remove" in request.POST:
            spellings.remove_mapping(actor, spelling)
            messages.success(request, f"The mapping of {spelling} is removed.")
            return redirect("gpu_models")
        if form.is_valid():
            spellings.save_mapping(actor, **form.cleaned_data)
            saved = form.cleaned_data["spelling"]
            messages.success(request, f"{saved} now counts as {catalog.current().label(saved)}.")
            report_kept(request, form.kept)
            return redirect("gpu_models")
    except Invalid as refusal:
        form.add_error(None, str(refusal))
    names = {card.name for card in CARDS}.union(GpuSpelling.objects.values_list("name", flat=True))
    context = {"form": form, "spelling": spelling, "stored": stored, "names": sorted(names, key=str.casefold)}
    return render(request, "gpu_models/form.html", context)


def _initial(spelling: str, stored: GpuSpelling | None) -> dict[str, Any]:
    if stored:
        share = catalog.share_text(stored.share) if stored.share else ""
        return {"spelling": spelling, "name": stored.name, "memory_gib": stored.memory_gib, "share": share}
    model = catalog.current().model(spelling)
    return {"spelling": spelling, "name": model.name if model.known else "", "memory_gib": model.memory_gib}
