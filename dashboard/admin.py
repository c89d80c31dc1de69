"""Jobs, nodes and the audit trail in Django admin: read only, with actions that lead to the usual confirmation."""

from collections.abc import Callable
from typing import Any, cast

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from dashboard.accounts.permissions import SignedInRequest
from dashboard.pagination import MAX_SELECTION
from dashboard.views.actions import confirmation
from fleet.actions.targets import Verb, targets_named
from fleet.models import Action, Node
from jobs.models import Job


def _admin_action(target_type: str, verb: Verb) -> Callable[..., HttpResponse]:
    def act(model_admin: Any, request: HttpRequest, selected: QuerySet[Any]) -> HttpResponse:
        items = list(selected[: MAX_SELECTION + 1])
        return confirmation(cast(SignedInRequest, request), targets_named(target_type), verb, items, source="admin")

    act.__name__ = verb.name
    return admin.action(description=f"{verb.label}…")(act)


class ReadOnly(admin.ModelAdmin):  # type: ignore[type-arg]
    list_select_related = ["provider"]
    show_full_result_count = False

    def has_module_permission(self, request: HttpRequest) -> bool:
        return request.user.is_staff

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.is_staff

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


@admin.register(Job)
class Jobs(ReadOnly):
    list_display = ["label", "name", "provider", "owner", "state", "gpus", "submitted_at"]
    list_filter = ["provider", "state"]
    search_fields = ["=native_id", "=label", "name", "owner"]
    exclude = ["fingerprint", "recorded_outcome"]
    actions = [_admin_action("job", verb) for verb in targets_named("job").bulk_verbs]


@admin.register(Node)
class Nodes(ReadOnly):
    list_display = ["name", "provider", "state", "gpus_total", "gpus_free", "reason", "retired_at"]
    list_filter = ["provider", "state"]
    search_fields = ["name"]
    ordering = ["sort_name"]
    exclude = ["fingerprint", "sort_name"]
    actions = [_admin_action("node", verb) for verb in targets_named("node").bulk_verbs]


@admin.register(Action)
class Actions(ReadOnly):
    list_display = ["requested_at", "actor", "verb", "target_label", "provider", "state", "message"]
    list_filter = ["provider", "state", "verb"]
    exclude = ["lease", "leased_until", "due_at", "idempotency_key", "detail", "answer"]
