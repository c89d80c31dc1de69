from importlib import import_module

from django.apps import apps
from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.contrib.auth.models import Group
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User
from fleet.models import Identity

admin.site.unregister(Group)  # roles stand in their place
for label in ("account", "socialaccount"):  # allauth's tables stay empty
    import_module(f"allauth.{label}.admin")
    admin.site.unregister(
        [model for model in apps.get_app_config(label).get_models() if admin.site.is_registered(model)]
    )


class Identities(admin.TabularInline):  # type: ignore[type-arg]
    model = Identity
    extra = 1


@admin.register(User)
class People(UserAdmin):  # type: ignore[type-arg]
    list_display = ["username", "role", "is_active", "last_login"]
    list_filter = ["role", "is_active"]
    filter_horizontal = []
    inlines = [Identities]
    fieldsets = [
        (None, {"fields": ["username", "password", "role", "is_active", "uses_sso"]}),
        ("About", {"fields": ["first_name", "last_name", "email"]}),
    ]
    add_fieldsets = ((None, {"fields": ["username", "role", "usable_password", "password1", "password2"]}),)


@admin.register(ApiToken)
class Tokens(admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ["prefix", "user", "name", "status", "created_at", "expires_at"]
    fields = ["prefix", "user", "name", "created_at", "expires_at", "revoked_at"]
    readonly_fields = ["prefix", "user", "created_at", "revoked_at"]
    actions = ["revoke"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False  # a token is shown once, to whoever makes it

    @admin.action(description="Revoke selected tokens", permissions=["change"])
    def revoke(self, request: HttpRequest, tokens: QuerySet[ApiToken]) -> None:
        revoked = tokens.filter(revoked_at=None).update(revoked_at=timezone.now())
        self.message_user(request, f"{revoked} revoked.")
