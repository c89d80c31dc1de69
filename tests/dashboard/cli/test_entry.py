import subprocess
import sys

import pytest

from tests.support.tools import ROOT

SCRIPT = (
    "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); from dashboard.cli.{}; run()"
)


def help_of(command, start):
    script = SCRIPT.format(start)
    done = subprocess.run([sys.executable, "-c", script, command, "--help"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, "httpx" in done.stderr.split()


@pytest.mark.parametrize(("command", "loads_the_rest"), [("up", False), ("jobs", True)])
def test_a_long_running_command_is_the_same_without_the_others_imports(command, loads_the_rest):
    text, _ = help_of(command, "main import app as run")
    assert help_of(command, "entry import main as run") == (text, loads_the_rest)
