from django import forms
from django.http import HttpResponse

from dashboard.accounts.access import SignedInRequest
from dashboard.pages.live import Context, live_view
from fleet.freshness import Freshness
from jobs.finder import MAX_GPUS, MAX_MEMORY_GB, Need, find


class NeedForm(forms.Form):
    gpus = forms.IntegerField(min_value=1, max_value=MAX_GPUS, required=False, label="GPUs")
    memory_gb = forms.IntegerField(min_value=0, max_value=MAX_MEMORY_GB, required=False, label="GB")
    one_node = forms.BooleanField(required=False)


def find_gpus(request: SignedInRequest) -> HttpResponse:
    form = NeedForm(request.GET)

    def content(sources: list[Freshness]) -> Context:
        if not form.is_valid():
            return {"form": form}
        given = form.cleaned_data
        need = Need(given["gpus"] or 1, given["memory_gb"] or 0, given["one_node"])
        places = find(need, {item.provider.pk for item in sources if not item.stale})
        return {"need": need, "places": places, "fitting": sum(place.fits_now for place in places)}

    return live_view(request, "find/find", ["nodes", "jobs"], content, impersonal=True)
