from typing import Any

from django import forms

from jobs.capacity.replay import questions
from jobs.capacity.replay.pools import Place, places


class QuestionForm(forms.Form):
    """`questions.ask` checks what the values mean."""

    first = forms.DateField(label="From", widget=forms.DateInput({"type": "date"}, "%Y-%m-%d"))
    last = forms.DateField(label="To", widget=forms.DateInput({"type": "date"}, "%Y-%m-%d"))
    add_gpus = forms.IntegerField(
        label="GPUs to add",
        required=False,
        min_value=1,
        max_value=questions.MOST_GPUS,
        widget=forms.NumberInput({"placeholder": "16"}),
    )
    place = forms.ChoiceField(
        label="Model and place",
        required=False,
        error_messages={"invalid_choice": "The fleet no longer has these GPUs. Choose others."},
    )
    remove_nodes = forms.CharField(
        label="Nodes to remove",
        required=False,
        max_length=questions.MOST_CHARACTERS,
        widget=forms.TextInput({"placeholder": "gpu[01-04],gpu17", "spellcheck": "false", "autocapitalize": "none"}),
    )
    provider = forms.ChoiceField(label="Their provider", required=False)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.places: dict[str, Place] = {
            f"{it.provider.pk}/{''.join(it.partitions[:1])}/{it.model}": it for it in places()
        }
        self.providers = list(dict.fromkeys(it.provider.name for it in self.places.values()))
        self.fields["place"].choices = [  # type: ignore[attr-defined]
            (key, f"{it.label}{f' at {it.provider.name}' * (len(self.providers) > 1)} (has {it.gpus:,})")
            for key, it in self.places.items()
        ]
        self.fields["provider"].choices = [("", "Any"), *((it, it) for it in self.providers)]  # type: ignore[attr-defined]

    def clean(self) -> None:
        given = self.cleaned_data
        place = self.places.get(given.get("place", "")) if given.get("add_gpus") else None
        if place and given.get("remove_nodes") and given.get("provider") not in ("", place.provider.name):
            raise forms.ValidationError("The GPUs to add and the nodes to remove must be at one provider.")

    def change(self) -> dict[str, Any]:
        """As `questions.ask` takes it."""
        given = self.cleaned_data
        change = {
            "provider": given["provider"],
            "remove_nodes": given["remove_nodes"],
            "add_gpus": given["add_gpus"] or 0,
        }
        if given["add_gpus"] and (place := self.places.get(given["place"])):
            change |= {
                "provider": place.provider.name,
                "model": place.model,
                "partition": "".join(place.partitions[:1]),
            }
        return change
