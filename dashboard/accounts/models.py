"""People, their API tokens, and the records that guard signing in."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime, timedelta
from typing import Any, ClassVar

from django.conf import settings
from django.contrib.auth.models import AbstractUser, UserManager
from django.core.exceptions import PermissionDenied
from django.db import models, transaction
from django.utils import timezone
from django.utils.crypto import salted_hmac

from fleet import audit
from fleet.actions.request import withdraw_action
from fleet.models import Action, ActionState
from fleet.permissions import Actor, Role
from fleet.projects import rights_changed
from fleet.sign_on_groups import store_groups

MAX_TOKEN_DAYS = 3650
TOKEN_PREFIX_PATTERN = r"^gpd_[A-Za-z0-9_-]{6}\Z"
# Single sign-on never says that someone has left, so their tokens last only so long after their last sign-in.
TOKENS_LAPSE_AFTER = timedelta(days=30)
LAPSE_NOTICE = timedelta(days=7)
LAPSE_GRACE = timedelta(days=14)  # for those who are switched to single sign-on, however long ago they signed in


def digest(secret: str) -> str:
    # A fast hash is enough: these secrets are random, not chosen by people.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def new_token_prefix() -> str:
    return f"gpd_{secrets.token_urlsafe(6)[:6]}"


class LastAdmin(PermissionDenied):
    pass


@contextmanager
def keeping_an_admin() -> Iterator[None]:
    """Undoes a change that leaves no admin, or none who can sign in. Two such changes wait for each other.

    Single sign-on is exempt, because its groups alone decide a role.
    """
    admins = User.objects.filter(role=Role.ADMIN, is_active=True, sso_refused=False).order_by("pk")
    with transaction.atomic():
        before = list(admins.select_for_update(no_key=True))
        yield
        after = list(admins.all())
        if (before and not after) or (any(a.can_sign_in for a in before) and not any(a.can_sign_in for a in after)):
            raise LastAdmin("That would leave no admin who can sign in. Make someone else an admin first.")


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
    lapse_grace_until = models.DateTimeField(null=True, editable=False)
    lapse_mailed_for = models.DateTimeField(null=True, editable=False)  # the `tokens_lapse_at` of the last reminder

    _password: str | None  # Django's: a password that was set, until it is saved

    objects: ClassVar[Users] = Users()

    AUDITED = ("username", "role", "first_name", "last_name", "email", "uses_sso")

    class Meta:
        verbose_name = "person"
        verbose_name_plural = "people"

    def save(self, **options: Any) -> None:
        # Signing in stores the time, and can store the same password under a stronger hash.
        only = set(options.get("update_fields") or ())
        signing_in = only == {"last_login"} or (only == {"password"} and self._password is None)
        with nullcontext() if signing_in else self.audited():
            self._save(options)
            if not signing_in and (self.sso_refused or not (self.sso_subject and self.is_active)):
                store_groups(self, ())

    def audited(self, verb: str = "") -> AbstractContextManager[None]:
        return audit.changing("person", self, User.described, verb)

    def described(self) -> audit.Values:
        return audit.values_of(self, self.AUDITED) | {
            "status": self.status,
            "password": audit.Secret(self.password if self.has_usable_password() else None),
            "identity at single sign-on": audit.Secret(self.sso_subject),
            "linked names": sorted(map(str, self.identities.select_related("provider"))),
        }

    def _save(self, options: dict[str, Any]) -> None:
        if self.uses_sso and User.objects.filter(pk=self.pk, uses_sso=False).exists():
            self.lapse_grace_until = timezone.now() + LAPSE_GRACE
        if not self.uses_sso:
            self.sso_subject, self.sso_refused = None, False
        elif self.has_usable_password():  # a password would outlast the loss of their groups
            self.set_unusable_password()
        # The role is the only source of rights; Django's flags follow it. Operators' messages go to staff.
        self.is_staff = self.role in (Role.OPERATOR, Role.ADMIN) and not self.sso_refused
        self.is_superuser = self.is_staff and self.is_admin
        if "role" in (options.get("update_fields") or ()):
            options["update_fields"] = {*options["update_fields"], "is_staff", "is_superuser"}
        if self.pk and not self.is_active:
            self._revoke_access()
        elif self._outdates_invitation():  # for good, even if the change is undone or a backup restored
            self.end_sessions()
        if {"is_active", "email", "uses_sso"} & set(options.get("update_fields") or ()):
            options["update_fields"] = {*options["update_fields"], "session_epoch"}
        super().save(**options)
        if not self.is_active and self.leads.all().delete()[0]:
            rights_changed()

    def _outdates_invitation(self) -> bool:
        if not self.pk or self.has_usable_password():
            return False
        invited = User.objects.filter(pk=self.pk, invitation__isnull=False, sso_subject=None)
        return invited.exclude(email=self.email, uses_sso=self.uses_sso).exists()

    def _revoke_access(self) -> None:
        """For good: activating them again brings none of it back."""
        self.end_sessions()
        ApiToken.revoke(self.tokens.all())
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
    def can_sign_in(self) -> bool:
        return bool(settings.OIDC) if self.uses_sso else self.has_usable_password()

    @property
    def awaits_first_sign_in(self) -> bool:
        """They have no password yet, or single sign-on has never named them."""
        return self.sso_subject is None if self.uses_sso else not self.has_usable_password()

    @property
    def tokens_lapse_at(self) -> datetime | None:
        if not self.uses_sso:
            return None
        usual = (self.last_login or self.date_joined) + TOKENS_LAPSE_AFTER
        return max(usual, self.lapse_grace_until or usual)

    @property
    def tokens_lapsed(self) -> bool:
        return (moment := self.tokens_lapse_at) is not None and moment <= timezone.now()

    @property
    def lapse_notice(self) -> str:
        """Empty until their tokens are about to lapse."""
        moment = self.tokens_lapse_at
        if moment is None or timezone.now() < moment - LAPSE_NOTICE:
            return ""
        when = f"{timezone.localtime(moment):%d %b %Y, %H:%M %Z}"
        if self.tokens_lapsed:
            return f"Your API tokens lapsed on {when}. Sign in to gpudeck in a browser, and they work again."
        return f"Your API tokens lapse on {when}. To keep them working, sign in to gpudeck in a browser."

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

    @property
    def audit_label(self) -> str:
        return f"{self} of {self.user}"

    def described(self) -> audit.Values:
        return audit.values_of(self, ("name", "report_only", "expires_at"))

    @classmethod
    @transaction.atomic
    def revoke(cls, tokens: "models.QuerySet[ApiToken]") -> int:
        """Returns how many of them were not revoked already."""
        found = list(cls.objects.select_for_update().filter(pk__in=tokens.values("pk"), revoked_at=None))
        for token in found:
            before, after = {"status": token.status}, {"status": "revoked"}
            audit.record("revoke", "token", token, before, after, concerns=token.user_id)
        return cls.objects.filter(pk__in=[token.pk for token in found]).update(revoked_at=timezone.now())

    @classmethod
    def issue(
        cls, user: User, name: str = "", days: int | None = None, report_only: bool = False, starts_with: str = ""
    ) -> str:
        """Returns the token itself, which is not stored."""
        secret = (starts_with or new_token_prefix()) + secrets.token_urlsafe(32)
        expires_at = timezone.now() + timedelta(days=days) if days else None
        token = cls(
            user=user,
            name=name,
            digest=digest(secret),
            prefix=secret[:10],
            expires_at=expires_at,
            report_only=report_only,
        )
        with audit.changing("token", token, cls.described, concerns=user.pk):
            token.save()
        return secret

    @classmethod
    def holder(cls, secret: str, *, to_report: bool = False, or_lapsed: bool = False) -> User | None:
        """The person for whom this token acts, or None if it is not valid for that use."""
        token = cls.objects.select_related("user").filter(digest=digest(secret)).first()
        if token is None or (token.report_only and not to_report) or token.user.status != "active":
            return None
        return token.user if token.status == "active" or (or_lapsed and token.status == "lapsed") else None

    @property
    def status(self) -> str:
        if self.revoked_at:
            return "revoked"
        if self.expires_at and self.expires_at <= timezone.now():
            return "expired"
        return "lapsed" if self.user.tokens_lapsed else "active"

    @property
    def lapses_at(self) -> datetime | None:
        """Unless it is revoked, or expires before that."""
        moment = self.user.tokens_lapse_at
        return moment if moment and not self.revoked_at and (self.expires_at or moment) >= moment else None


class Revocation(models.Model):
    """Some access that was taken away, and that restoring a backup must not give back."""

    grant = models.CharField(max_length=64, primary_key=True)  # a digest
    at = models.DateTimeField(default=timezone.now)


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
    """A sign-in that has not succeeded. The name is hashed, since people type passwords there by mistake.

    These are counted in the database, so the limits hold across processes and restarts.
    """

    WINDOW = timedelta(minutes=15)
    MAX_PER_NAME_AND_ADDRESS = 5
    MAX_PER_NAME = 30
    MAX_PER_ADDRESS = 100

    name_digest = models.CharField(max_length=64, db_index=True)
    address = models.CharField(max_length=64, db_index=True)
    at = models.DateTimeField(default=timezone.now)

    @classmethod
    def begin(cls, username: str, address: str) -> "SignInAttempt | None":
        """None if that would pass a limit. Call it before checking the password, so that parallel guesses count too."""
        name = salted_hmac("sign-in", username.casefold(), algorithm="sha256").hexdigest()
        attempt = cls.objects.create(name_digest=name, address=address)
        recent = cls.objects.filter(at__gt=timezone.now() - cls.WINDOW)
        by_name = recent.filter(name_digest=name)
        if (
            by_name.filter(address=address).count() > cls.MAX_PER_NAME_AND_ADDRESS
            or by_name.count() > cls.MAX_PER_NAME
            or recent.filter(address=address).count() > cls.MAX_PER_ADDRESS
        ):
            attempt.delete()  # a refused attempt does not prolong the wait
            return None
        return attempt

    def succeeded(self) -> None:
        """Also clears the earlier failures of this name from this address."""
        SignInAttempt.objects.filter(name_digest=self.name_digest, address=self.address).delete()
