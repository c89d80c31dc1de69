"""Saving a form that was opened a while ago, without undoing what has been changed since.

The page carries digests of the values that it was opened with. A field that its user left alone takes the value that
is stored now. If both have changed one field, nothing is saved until the user has seen the other value.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import wraps
from typing import Any, TypeVar

from django import forms
from django.contrib import messages
from django.db import models, transaction
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import Truncator

M = TypeVar("M", bound=models.Model)

OPENED_WITH = "opened_with"


class MergingForm(forms.BaseForm):
    """A mixin for a form whose `initial` is what is stored now. Its template shows `form.opened_with`."""

    redrawn = True  # False if the page keeps its fields as they are after a save that was refused

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.kept: list[str] = []  # the labels of the fields that took a change made since
        self._still_shown: dict[str, set[str]] = {}

    def insists_on(self, field: forms.BoundField) -> bool:
        """Whether the user relies on the value that they saw, although they left it alone."""
        return False

    def opened_with(self) -> SafeString:
        _ = self.errors  # merges
        digests = {name: _digests(stored) for _, name, stored in self._inputs()}
        digests |= {} if self.redrawn else self._still_shown
        text = " ".join(f"{name}:{digest}" for name, each in digests.items() for digest in sorted(each))
        return format_html('<input type="hidden" name="{}" value="{}">', self.add_prefix(OPENED_WITH), text)

    def full_clean(self) -> None:
        conflicts = self._merge() if self.add_prefix(OPENED_WITH) in self.data else {}
        super().full_clean()
        for name, problem in conflicts.items():
            self.add_error(name, problem)

    def _inputs(self) -> Iterator[tuple[forms.BoundField, str, list[str]]]:
        for field in self:
            if not field.field.disabled:
                value = field.field.prepare_value(field.initial)
                for name, stored in _as_sent(field.field.widget, field.html_name, value):
                    yield field, name, stored

    def _merge(self) -> dict[str, str]:
        """Puts the changes made since into the data, and returns the conflicts by field."""
        assert isinstance(self.data, QueryDict)
        self.data = data = self.data.copy()
        opened: dict[str, set[str]] = {}
        for word in str(data[self.add_prefix(OPENED_WITH)]).split():
            name, _, digest = word.rpartition(":")
            opened.setdefault(name, set()).add(digest)
        conflicts = {}
        for field, name, stored in self._inputs():
            typed, seen = data.getlist(name), opened.get(name, set())
            if _digests(stored) in (seen, _digests(typed)):
                continue
            if getattr(field.field.widget, "allow_multiple_selected", False):  # each tick is a field of its own
                merged = [item for item in typed if item in stored or _digest(item) not in seen]
                merged += [item for item in stored if item not in typed and _digest(item) not in seen]
            elif _digests(typed) == seen and not self.insists_on(field):
                merged = stored
            else:
                conflicts[field.name] = _conflict(field, stored)
                continue
            data.setlist(name, merged)
            self.kept.append(str(field.label))
            self._still_shown[name] = seen
        return conflicts


def _as_sent(widget: forms.Widget, name: str, value: Any) -> Iterator[tuple[str, list[str]]]:
    """What a browser sends for a widget that shows this value, by input."""
    if isinstance(widget, forms.MultiWidget):
        for part in widget.get_context(name, value, None)["widget"]["subwidgets"]:
            yield part["name"], [part["value"] or ""]
    elif isinstance(widget, forms.CheckboxInput):
        yield name, ["on"] if value else []
    else:
        shown: Any = widget.format_value(value)
        yield name, shown if isinstance(shown, list) else [shown or ""]


def _digest(text: str) -> str:
    """Browsers rewrite line ends."""
    return hashlib.blake2b(" ".join(text.split()).encode(errors="replace"), digest_size=8).hexdigest()


def _digests(texts: Iterable[str]) -> set[str]:
    return {_digest(text) for text in texts if text.strip()}


def _conflict(field: forms.BoundField, stored: list[str]) -> str:
    labels = {str(value): str(label) for value, label in getattr(field.field, "choices", ())}
    value = Truncator(", ".join(labels.get(item, item) for item in stored)).chars(200)
    change = f"changed to “{value}”" if value else "emptied"
    return f"This was {change} after you opened the form, so nothing is saved yet. Save again to replace it with yours."


def report_kept(request: HttpRequest, labels: Iterable[str]) -> None:
    if kept := ", ".join(dict.fromkeys(labels)):
        messages.info(request, f"What was changed after you opened the form is kept: {kept}.")


def atomic_post(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """A POST reads and saves in one transaction. A GET takes none, which on SQLite would be the write lock."""

    @wraps(view)
    def handle(request: HttpRequest, *args: Any, **options: Any) -> HttpResponse:
        with transaction.atomic() if request.method == "POST" else nullcontext():
            return view(request, *args, **options)

    return handle


def row_to_edit(request: HttpRequest, model: type[M], pk: int) -> M:
    """Under `atomic_post`, nobody else can change it between the merge and the save."""
    rows = model._default_manager.all()
    return get_object_or_404(rows.select_for_update(no_key=True) if request.method == "POST" else rows, pk=pk)
