from collections.abc import Callable
from importlib import import_module
from typing import Any

from django import forms
from django.apps import apps
from django.contrib import admin, messages
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.forms import AdminPasswordChangeForm, UserChangeForm
from django.contrib.auth.models import Group
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render

from dashboard.accounts.linking import Prospect, offered_names
from dashboard.accounts.models import ApiToken, LastAdmin, User, keeping_an_admin
from dashboard.editing import MergingForm, report_kept
from fleet import audit
from fleet.admin import AuditedAdmin
from fleet.models import ChangeCounter, Identity
from fleet.projects import rights_changed

admin.site.unregister(Group)  # roles replace them
for label in ("account", "socialaccount"):  # allauth's tables stay empty
    import_module(f"allauth.{label}.admin")
    admin.site.unregister(
        [model for model in apps.get_app_config(label).get_models() if admin.site.is_registered(model)]
    )


class RowForm(MergingForm, forms.ModelForm):  # type: ignore[type-arg]
    pass


class PersonForm(MergingForm, UserChangeForm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fields["is_active"].help_text = "Unticking this ends their sessions and revokes their tokens for good."


class IdentityFormSet(forms.BaseInlineFormSet):  # type: ignore[type-arg]
    def _should_delete_form(self, form: Any) -> bool:
        """A name that was unlinked after the page was opened stays so. Django would refuse the page without a cause."""
        gone = form in self.initial_forms and form.instance.pk is None and not form["username"].data
        return gone or bool(super()._should_delete_form(form))  # type: ignore[misc]


class IdentityForm(RowForm):
    prospect: Prospect | None = None  # of a name that is new or changed

    class Meta:
        widgets = {"username": forms.TextInput({"list": "seen-names", "autocomplete": "off"})}

    def clean(self) -> None:
        super().clean()
        if self.errors or self.cleaned_data.get("DELETE") or not {"provider", "username"} & set(self.changed_data):
            return
        self.prospect = Prospect.of(self.cleaned_data["provider"], self.cleaned_data["username"])
        if self.prospect.misspelt:
            self.add_error("username", f"{self.prospect.doubt} Their page in the settings can link it all the same.")


class IdentityInline(admin.TabularInline):  # type: ignore[type-arg]
    formset = IdentityFormSet
    form = IdentityForm
    model = Identity
    extra = 1


class PasswordForm(AdminPasswordChangeForm):  # type: ignore[type-arg]
    @keeping_an_admin()  # it can also take the password away
    def save(self, commit: bool = True) -> Any:
        return super().save(commit)


@admin.register(User)
class PersonAdmin(AuditedAdmin, UserAdmin):  # type: ignore[type-arg]
    target_type = "person"
    list_display = ["username", "role", "is_active", "last_login"]
    list_filter = ["role", "is_active"]
    filter_horizontal = []
    inlines = [IdentityInline]
    form = PersonForm
    change_password_form = PasswordForm
    change_form_template = "people/admin_form.html"
    fieldsets = [
        (None, {"fields": ["username", "password", "role", "is_active", "uses_sso"]}),
        ("About", {"fields": ["first_name", "last_name", "email"]}),
    ]
    add_fieldsets = ((None, {"fields": ["username", "role", "usable_password", "password1", "password2"]}),)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **options: Any) -> Any:
        return super().render_change_form(request, context | {"offered_names": offered_names()}, *args, **options)

    def changeform_view(self, request: HttpRequest, *args: Any, **options: Any) -> Any:
        return self._unless_last_admin(super().changeform_view, request, *args, **options)

    def user_change_password(self, request: HttpRequest, *args: Any, **options: Any) -> Any:
        return self._unless_last_admin(super().user_change_password, request, *args, **options)

    def delete_view(self, request: HttpRequest, *args: Any, **options: Any) -> Any:
        return self._unless_last_admin(super().delete_view, request, *args, **options)

    def response_action(self, request: HttpRequest, *args: Any, **options: Any) -> Any:
        return self._unless_last_admin(super().response_action, request, *args, **options)

    @keeping_an_admin()
    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        obj.save()  # which records the change itself

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        with form.instance.audited():
            super().save_related(request, form, formsets, change)
        for prospect in (row.prospect for formset in formsets for row in formset if row.prospect):
            # Django puts a message's first letter in upper case, so a name cannot come first.
            start, level = ("Linked", messages.SUCCESS) if prospect.seen else ("Check this link", messages.WARNING)
            self.message_user(request, f"{start}: {prospect.outcome(form.instance)}", level)
        if any(formset.has_changed() for formset in formsets):
            ChangeCounter.bump("providers")
        if change:
            report_kept(request, form.kept)

    def describe(self, row: User) -> audit.Values:
        return row.described()

    @keeping_an_admin()
    def delete_model(self, request: HttpRequest, obj: User) -> None:
        super().delete_model(request, obj)
        rights_changed()

    @keeping_an_admin()
    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[User]) -> None:
        super().delete_queryset(request, queryset)
        rights_changed()

    def _unless_last_admin(self, view: Callable[..., Any], request: HttpRequest, *args: Any, **options: Any) -> Any:
        try:
            with transaction.atomic():  # Django logs a deletion before it deletes
                return view(request, *args, **options)
        except LastAdmin as refusal:
            self.message_user(request, f"Nothing was changed. {refusal}", messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())


@admin.register(ApiToken)
class ApiTokenAdmin(AuditedAdmin):
    target_type = "token"
    form = RowForm
    list_display = ["prefix", "user", "name", "status", "created_at", "expires_at"]
    fields = ["prefix", "user", "name", "created_at", "expires_at", "revoked_at"]
    readonly_fields = ["prefix", "user", "created_at", "revoked_at"]
    actions = ["revoke"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False  # a token is shown once, to whoever makes it

    def describe(self, row: ApiToken) -> audit.Values:
        return row.described()

    @admin.action(description="Revoke selected tokens", permissions=["change"])
    def revoke(self, request: HttpRequest, tokens: QuerySet[ApiToken]) -> HttpResponse | None:
        if "confirmed" not in request.POST:
            return render(request, "accounts/revoke_tokens.html", {"tokens": tokens.select_related("user")})
        self.message_user(request, f"{ApiToken.revoke(tokens)} revoked.")
        return None
