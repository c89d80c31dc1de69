"""What can be checked of deploy/ with neither a running systemd nor Docker. tests/integration runs its commands."""

import json
import re
import subprocess
import sys
from pathlib import Path

import typer
import yaml

from dashboard.cli.main import app
from tests.support.proxied import DEPLOY
from tests.support.tools import program


def test_systemd_accepts_the_units(tmp_path):
    for unit in [*DEPLOY.glob("systemd/*.service"), *DEPLOY.glob("systemd/*.timer")]:
        (tmp_path / unit.name).write_text(
            unit.read_text().replace("/opt/gpudeck/bin", str(Path(sys.executable).parent))
        )
    units = [str(unit).replace("@.", "@polls.") for unit in tmp_path.iterdir()]
    done = subprocess.run([program("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    # A misspelled key is only a warning.
    assert (len(units), done.returncode, [line for line in done.stderr.splitlines() if "gpudeck" in line]) == (6, 0, [])


def test_the_containers_run_commands_that_exist():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    lines = [service["command"] for service in services.values() if "build" in service]
    lines.append(json.loads(re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]))
    commands = typer.main.get_command(app).commands
    parsed = {(name, commands[name].make_context(name, rest).params.get("queue")) for name, *rest in lines}
    assert parsed == {("up", None), ("web", None), ("beat", None), ("worker", "polls"), ("worker", "actions")}
