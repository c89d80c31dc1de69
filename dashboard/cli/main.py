"""The `gpudeck` command. Django is imported only once a command runs, so that `--help` is quick."""

import typer

from dashboard.cli import acting, backups, displays, doctor, looking, people, processes, providers, report
from dashboard.demo import commands as demo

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
    doctor.doctor,
    backups.backup,
    backups.restore,
    looking.free,
    looking.jobs,
    acting.stop,
    acting.extend,
    acting.rerun,
    report.report,
    processes.web,
    processes.worker,
    processes.beat,
    demo.simulate,
):
    app.command()(command)
app.command(hidden=True)(demo.backfill)
app.add_typer(people.users, name="user")
app.add_typer(people.tokens, name="token")
app.add_typer(displays.displays, name="display")
app.add_typer(backups.keys, name="key")

if __name__ == "__main__":
    app()
