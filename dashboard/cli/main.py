"""The `gpudeck` command. Django is imported only once a command runs, so that `--help` is quick."""

import typer

from dashboard.cli import (
    accounts,
    demo,
    displays,
    finder,
    job_actions,
    jobs,
    onboarding,
    ops,
    processes,
    providers,
    report,
    reservation_requests,
    reservations,
    sweep_actions,
)

app = typer.Typer(
    help="A dashboard for GPU fleets and their jobs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    processes.up,
    providers.apply,
    providers.poll,
    ops.doctor,
    ops.backup,
    ops.restore,
    finder.free,
    jobs.jobs,
    job_actions.stop,
    job_actions.extend,
    job_actions.shorten,
    job_actions.hold,
    job_actions.unhold,
    job_actions.rerun,
    sweep_actions.rerun_failed,
    report.report,
    processes.web,
    processes.worker,
    processes.beat,
    demo.simulate,
):
    app.command()(command)
app.command(hidden=True)(processes.prepare)
app.command(hidden=True)(demo.backfill)
for name, subcommand in onboarding.COMMANDS.items():
    accounts.users.command(name)(subcommand)
app.add_typer(accounts.users, name="user")
app.add_typer(accounts.tokens, name="token")
app.add_typer(providers.providers, name="provider")
reservations.reservations.add_typer(reservation_requests.requests)
app.add_typer(reservations.reservations, name="reservation")
app.add_typer(displays.displays, name="display")
app.add_typer(ops.keys, name="key")

if __name__ == "__main__":
    app()
