"""`gpudeck user` and `token`."""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from dashboard.cli.startup import fail, start_django

if TYPE_CHECKING:
    from dashboard.accounts.models import User

users = typer.Typer(help="Manage people.", no_args_is_help=True)
tokens = typer.Typer(help="Manage API tokens.", no_args_is_help=True)

PasswordStdin = Annotated[bool, typer.Option("--password-stdin", help="Read the password from standard input.")]


class RoleName(StrEnum):
    VIEWER = "viewer"
    RESEARCHER = "researcher"
    OPERATOR = "operator"
    ADMIN = "admin"


@users.command("add")
def add_user(
    name: str,
    role: Annotated[RoleName, typer.Option()],
    email: Annotated[str, typer.Option(help="Where their alerts go.")] = "",
    password_stdin: PasswordStdin = False,
) -> None:
    """Add a person. With no password, from a terminal or standard input, they can use only API tokens."""
    start_django()
    from django.core.exceptions import ValidationError

    from dashboard.accounts.models import User

    user = User(username=name, role=role.value, email=email.strip())
    if User.objects.filter(username__iexact=name).exists():
        fail(f"cannot add '{name}': a person with that name already exists.")
    try:
        user.full_clean(exclude=["password"])
    except ValidationError as error:
        fail(f"cannot add '{name}': {' '.join(error.messages)}")
    user.set_password(_read_password(password_stdin))
    user.save()
    note = "" if user.has_usable_password() else f" To let them sign in: gpudeck user password {name}"
    typer.echo(f"Added {name} as {role}.{note}")


@users.command("password")
def set_password(name: str, password_stdin: PasswordStdin = False) -> None:
    """Set a person's password. Someone who used single sign-on becomes a local account."""
    start_django()
    user = user_named(name)
    user.uses_sso = False
    user.set_password(_read_password(password_stdin) or fail("no password given. Use a terminal, or --password-stdin."))
    user.save()
    typer.echo(f"Set the password of {name}.")


@users.command("deactivate")
def deactivate(name: str) -> None:
    """End a person's sessions, revoke their tokens, withdraw their unsent actions and refuse their sign-ins."""
    _set_active(name, False)
    typer.echo(f"Deactivated {name}.")


@users.command("activate")
def activate(name: str) -> None:
    """Let a deactivated person sign in again. Their old tokens stay revoked."""
    _set_active(name, True)
    typer.echo(f"Activated {name}.")


def _set_active(name: str, active: bool) -> None:
    start_django()
    from dashboard.accounts.models import LastAdmin, keeping_an_admin

    user = user_named(name)
    user.is_active = active
    try:
        with keeping_an_admin():
            user.save(update_fields=["is_active"])
    except LastAdmin as refusal:
        fail(f"cannot deactivate {name}. {refusal} See: gpudeck user add NAME --role admin")


@users.command("link")
def link(
    name: str,
    provider: str,
    provider_username: str,
    exactly: Annotated[bool, typer.Option("--exactly", help="Even if the provider has it in another case.")] = False,
) -> None:
    """Make a person the owner of a provider user's jobs. `gpudeck user unlinked` lists the names that were seen."""
    start_django()
    from dashboard.accounts import linking
    from dashboard.cli.providers import provider_named

    if not 0 < len(theirs := provider_username.strip()) <= linking.MAX_NAME:
        fail("give their name at the provider: 1 to 255 characters.")
    prospect, person = linking.Prospect.of(provider_named(provider), theirs), user_named(name)
    if prospect.misspelt and not exactly:
        fail(f"nothing was linked. {prospect.doubt} To link it as you wrote it, add --exactly.")
    former = linking.link(person, prospect)
    typer.echo(f"{prospect.outcome(person)} {former}".strip())


@tokens.command("add")
def add_token(
    user: str,
    name: Annotated[str, typer.Option(help="What it is for.")] = "",
    days: Annotated[int | None, typer.Option(min=1, max=3650, help="Days valid. Default: no expiry.")] = None,
    report_only: Annotated[bool, typer.Option("--report-only", help="It can only report training progress.")] = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    start_django()
    from dashboard.accounts.models import ApiToken

    if not (holder := user_named(user)).is_active:
        fail(f"{user} is deactivated. See: gpudeck user activate")
    if holder.tokens_lapsed:
        fail(f"{user} uses single sign-on, and their tokens have lapsed. They must sign in first.")
    typer.echo(ApiToken.issue(holder, name[:80], days, report_only))
    _warn_of_token_lapse(holder)


@tokens.command("list")
def list_tokens(user: str) -> None:
    """List a person's tokens by how they start."""
    start_django()
    for token in (holder := user_named(user)).tokens.order_by("pk"):
        expiry = f"{token.expires_at:%Y-%m-%d}" if token.expires_at else "no expiry"
        typer.echo(f"{token.prefix}  {token.status:8} {expiry:10}  {token.name}".rstrip())
    _warn_of_token_lapse(holder)


def _warn_of_token_lapse(holder: "User") -> None:
    if moment := holder.tokens_lapse_at:
        what = f"lapse{'d' if holder.tokens_lapsed else ''} on {moment:%Y-%m-%d}"
        typer.echo(f"gpudeck: the tokens of {holder} {what}. Signing in through single sign-on renews them.", err=True)


@tokens.command("revoke")
def revoke_token(token: Annotated[str, typer.Argument(help="The token, or its first 10 characters.")]) -> None:
    """Revoke a token."""
    start_django()
    from dashboard.accounts.models import ApiToken

    if not ApiToken.revoke(ApiToken.objects.filter(prefix=token.strip()[:10])):
        fail("no unrevoked token starts like that. See: gpudeck token list USER")
    typer.echo("Revoked.")


def user_named(name: str) -> "User":
    from dashboard.accounts.models import User

    return User.objects.filter(username=name).first() or fail(f"there is no user '{name}'. See: gpudeck user add")


def _read_password(from_stdin: bool) -> str | None:
    if from_stdin:
        return sys.stdin.readline().strip("\ufeff\r\n") or fail("the password on standard input is empty.")
    return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True)) if sys.stdin.isatty() else None
