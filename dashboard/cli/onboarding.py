"""`gpudeck user import`, `unlinked`, `invite` and `invitations`."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dashboard.cli.accounts import user_named
from dashboard.cli.startup import fail, start_django

if TYPE_CHECKING:
    from dashboard.exports import Cells
    from dashboard.people.onboarding.forms import RosterForm
    from dashboard.people.onboarding.plans import Plan

_STORED = "Default: as last time."


def import_people(
    file: Annotated[Path | None, typer.Argument(help="A CSV file. Without one, the users of --provider.")] = None,
    provider: Annotated[str, typer.Option(help="Whose user names they are.")] = "",
    pattern: Annotated[str | None, typer.Option(help=f"Of addresses, as in {{name}}@uni.example. {_STORED}")] = None,
    leave_out: Annotated[str | None, typer.Option(help=f"Names of services, as in 'root,svc-*'. {_STORED}")] = None,
    automatic: Annotated[bool | None, typer.Option(help=f"Link later owners by the pattern too. {_STORED}")] = None,
    owners_only: Annotated[bool, typer.Option("--owners-only", help="Only those who have had a job.")] = False,
    invite: Annotated[bool, typer.Option("--invite", help="Invite them to sign in.")] = False,
    namesakes: Annotated[bool, typer.Option("--namesakes", help="Link accounts that have the same name.")] = False,
    apply: Annotated[str, typer.Option(metavar="FINGERPRINT", help="Apply the preview that printed this.")] = "",
) -> None:
    """Link or invite many people. It shows a preview, and changes nothing until you confirm that."""
    start_django()
    from dashboard.people.onboarding import applying
    from dashboard.people.onboarding.plans import plan
    from fleet.actions.targets import Refusal

    of_provider = {
        "pattern": pattern,
        "left_out": leave_out,
        "automatic": automatic,
        "owners_only": owners_only or None,
    }
    of_provider = {name: value for name, value in of_provider.items() if value is not None}
    try:
        form = _form(file, {"provider": provider, "invite": invite, "namesakes": namesakes}, of_provider)
        fingerprint = apply or _confirmed(plan(form.roster, form.options))
        if not fingerprint:
            return
        done = applying.apply(form.roster, form.options, fingerprint)
    except Refusal as refusal:
        fail(str(refusal))
    typer.echo(f"Done: {done.summary}.")
    if done.counts["invitations"]:
        typer.echo("See how the invitations fare: gpudeck user invitations")


def _form(file: Path | None, given: dict[str, Any], of_provider: dict[str, Any]) -> "RosterForm":
    from dashboard.cli.providers import provider_named
    from dashboard.people.onboarding import files
    from dashboard.people.onboarding.forms import FileForm, ProviderUsersForm

    form: RosterForm
    if file is None:
        provider = provider_named(given["provider"] or fail("give a CSV file, or --provider."))
        form = ProviderUsersForm(ProviderUsersForm.stored_for(provider) | given | of_provider)
    elif of_provider:
        fail("--pattern, --leave-out, --automatic and --owners-only are for a provider's users, and not for a file.")
    else:
        try:
            with file.open("rb") as opened:
                form = FileForm(given | {"text": files.decode(opened.read(files.MAX_BYTES + 1))})
        except OSError as error:
            fail(f"cannot read {file}: {error.strerror}.")
    form.require_valid()
    return form


def _confirmed(plan: "Plan") -> str:
    """Prints the preview, and returns its fingerprint if the admin wants it applied now."""
    from dashboard.people.onboarding.plans import BAD, CHANGE, LEFT_OUT, UNCHANGED
    from fleet.providers.utils.text import counted

    for row in (row for outcome in (CHANGE, UNCHANGED, LEFT_OUT, BAD) for row in plan.by_outcome[outcome]):
        what = f"{row.outcome}."
        if row.account and row.steps:
            what = f"{', '.join(row.steps)}: {row.account} <{row.account.email}>, {row.account.role}."
        if row.steps or row.notes:
            typer.echo(" ".join([f"{row.label}: {what}", *row.notes]))
    for notice in plan.notices:
        typer.echo(notice)
    if plan.counts["bad"]:
        fail(f"nothing was done, because of {counted(plan.counts['bad'], 'bad row')}.")
    typer.echo(
        f"Preview: {plan.summary}. {plan.counts['unchanged']:,} unchanged, {plan.counts['left_out']:,} left out."
    )
    if not plan.changes_anything:
        return ""
    if sys.stdin.isatty():
        return plan.fingerprint if typer.confirm("Apply this?") else ""
    typer.echo(f"Nothing was changed. To apply it, repeat the command with: --apply {plan.fingerprint}")
    return ""


def list_unlinked() -> None:
    """Print the providers' names that have no account, as a CSV file to fill in and import."""
    start_django()
    from dashboard.people.onboarding import files
    from dashboard.people.onboarding.forms import providers_with_users

    _print_csv(files.to_fill_in(list(providers_with_users())))


def invite_user(name: str) -> None:
    """Invite a person who has no password, or invite them again. Where no mail reaches them, it prints their link."""
    start_django()
    from dashboard.people import invitations
    from fleet.actions.targets import Refusal

    try:
        mailed = invitations.invite([person := user_named(name)])
    except Refusal as refusal:
        fail(f"cannot invite them. {refusal}")
    made = invitations.unanswered().get(user=person)
    passing_on = f"{invitations.trouble_of(made)} Pass this link on: {invitations.link_to_pass_on(made)}"
    typer.echo(f"Invited {name}. {'A running gpudeck sends their mail.' if mailed else passing_on}")


def list_invitations(
    links: Annotated[bool, typer.Option("--links", help="Print the links that no mail has brought, as CSV.")] = False,
) -> None:
    """List the unanswered invitations."""
    start_django()
    from dashboard.people import invitations

    if links:
        _print_csv(iter(invitations.to_pass_on()))
        return
    for item in invitations.unanswered():
        typer.echo(f"{item.user.username:24} {invitations.state_of(item):10}  {invitations.trouble_of(item)}".rstrip())


def _print_csv(rows: Iterator["Cells"]) -> None:
    from dashboard.exports import encoded

    for part in encoded(rows):
        typer.echo(part, nl=False)


COMMANDS: dict[str, Callable[..., None]] = {
    "import": import_people,
    "unlinked": list_unlinked,
    "invite": invite_user,
    "invitations": list_invitations,
}
