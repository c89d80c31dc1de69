import hashlib
import secrets
from datetime import timedelta
from typing import Any, ClassVar

from django.contrib.auth.models import AbstractUser, UserManager
from django.db import models
from django.utils import timezone

from fleet.actions.request import withdraw_action
from fleet.models import Action, ActionState
from fleet.people import Actor, Role

MAX_TOKEN_DAYS = 3650


def digest(secret: str) -> str:
    # A fast hash is enough: these secrets are random, not chosen by people.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Users(UserManager["User"]):
    def create_superuser(
        self, username: str, email: str | None = None, password: str | None = None, **fields: Any
    ) -> "User":
        return super().create_superuser(username, email, password, **{"role": Role.ADMIN, **fields})


class User(AbstractUser):
    role = models.CharField(max_length=16, choices=Role, default=Role.VIEWER)
    uses_sso = models.BooleanField("signs in through single sign-on", default=False)
    # A digest of the issuer and its id for this person. Null until their first sign-in there.
    sso_subject = models.CharField(max_length=64, null=True, unique=True, editable=False)
    sso_refused = models.BooleanField(default=False, editable=False)  # no group gave them a role at the last sign-in
    session_epoch = models.PositiveIntegerField(default=0, editable=False)

    objects: ClassVar[Users] = Users()

    class Meta:
        verbose_name = "person"
        verbose_name_plural = "people"

    def save(self, **options: Any) -> None:
        if not self.uses_sso:
            self.sso_subject, self.sso_refused = None, False
        elif self.has_usable_password():  # a password would outlast the loss of their groups
            self.set_unusable_password()
        # The role is the only source of rights; Django's flags follow it. Operators' messages go by the first.
        self.is_staff = self.role in (Role.OPERATOR, Role.ADMIN) and not self.sso_refused
        self.is_superuser = self.is_staff and self.is_admin
        if "role" in (options.get("update_fields") or ()):
            options["update_fields"] = {*options["update_fields"], "is_staff", "is_superuser"}
        if self.pk and not self.is_active:
            self._shut_out()
        if "is_active" in (options.get("update_fields") or ()):
            options["update_fields"] = {*options["update_fields"], "session_epoch"}
        super().save(**options)

    def _shut_out(self) -> None:
        """For good: activating them again brings none of it back."""
        self.end_sessions()
        self.tokens.filter(revoked_at=None).update(revoked_at=timezone.now())
        for action in Action.objects.filter(user=self.pk, state=ActionState.REQUESTED):
            withdraw_action(action, f"{self} was deactivated.")

    def end_sessions(self) -> None:
        """Takes effect when saved."""
        self.session_epoch += 1

    def get_session_auth_hash(self) -> str:
        return digest(f"{super().get_session_auth_hash()} {self.session_epoch}")

    @property
    def status(self) -> str:
        return "deactivated" if not self.is_active else "no group" if self.sso_refused else "active"

    @property
    def is_admin(self) -> bool:
        return self.role == Role.ADMIN

    @property
    def sees_everyone(self) -> bool:
        return self.as_actor().sees_everyone

    def as_actor(self) -> Actor:
        return Actor(self.pk, self.username, Role(self.role))


class ApiToken(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=80, blank=True)
    digest = models.CharField(max_length=64, unique=True)
    prefix = models.CharField("starts with", max_length=12)
    report_only = models.BooleanField("only reports training progress", default=False)
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        verbose_name = "API token"

    def __str__(self) -> str:
        return f"{self.prefix}…"

    @classmethod
    def issue(cls, user: User, name: str = "", days: int | None = None, report_only: bool = False) -> str:
        """Returns the token itself, which is not stored."""
        secret = f"gpd_{secrets.token_urlsafe(32)}"
        expires_at = timezone.now() + timedelta(days=days) if days else None
        cls.objects.create(
            user=user,
            name=name,
            digest=digest(secret),
            prefix=secret[:10],
            expires_at=expires_at,
            report_only=report_only,
        )
        return secret

    @classmethod
    def holder(cls, secret: str, *, to_report: bool = False) -> User | None:
        token = cls.objects.select_related("user").filter(digest=digest(secret)).first()
        if token is None or (token.report_only and not to_report):
            return None
        return token.user if token.status == token.user.status == "active" else None

    @property
    def status(self) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= timezone.now() else "active"


class SetupLink(models.Model):
    """Lets its holder create the first admin, once."""

    digest = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()

    @classmethod
    def needed(cls) -> bool:
        return not User.objects.filter(role=Role.ADMIN, is_active=True).exists()

    @classmethod
    def issue(cls) -> str:
        secret = secrets.token_urlsafe(24)
        cls.objects.all().delete()
        cls.objects.create(digest=digest(secret), expires_at=timezone.now() + timedelta(days=1))
        return secret

    @classmethod
    def matching(cls, secret: str) -> "models.QuerySet[SetupLink]":
        links = cls.objects.filter(digest=digest(secret), expires_at__gt=timezone.now())
        return links if cls.needed() else links.none()


class SignInAttempt(models.Model):
    """A sign-in that has not succeeded. The name is hashed, since people type passwords there by mistake."""

    name_digest = models.CharField(max_length=64, db_index=True)
    address = models.CharField(max_length=64, db_index=True)
    at = models.DateTimeField(default=timezone.now)
