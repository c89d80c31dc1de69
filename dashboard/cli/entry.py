"""Where the `gpudeck` command begins. A process that runs for weeks is spared the imports of all other commands."""

import sys

import typer

LONG_RUNNING = ("up", "web", "worker", "beat")


def main() -> None:
    if not sys.argv[1:] or sys.argv[1] not in LONG_RUNNING:
        from dashboard.cli.main import app
    else:
        from dashboard.cli import processes

        app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        for name in LONG_RUNNING:
            app.command()(getattr(processes, name))
    app()


if __name__ == "__main__":
    main()
