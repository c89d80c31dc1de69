"""gpudeck as a site installs it: from a wheel, into a new virtual environment, with no development extras."""

import fcntl
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.tools import ROOT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments, **options):
    return run(sys.executable, "-m", "uv", *arguments, **options)


@pytest.fixture(scope="session")
def release_source(tmp_path_factory):
    """Just what the Dockerfile copies, which shows that to be enough."""
    folder = tmp_path_factory.mktemp("source")
    copied = re.findall(r"^COPY ([^-].*) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)
    for name in " ".join(copied).split():
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="session")
def installed_gpudeck(release_source, tmp_path_factory):
    """The path of its `gpudeck` command, for `Deck(folder, installed_gpudeck)`.

    The wheel's own metadata decides what is installed. requirements.txt only picks the versions.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "installed"  # one for all test processes
    folder.mkdir(exist_ok=True)
    command = folder / "venv/bin/gpudeck"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not command.exists():
            run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, release_source)  # by way of the sdist
            [wheel] = folder.glob("*.whl")
            pins = release_source / "requirements.txt"
            uv("venv", "--python", sys.executable, folder / "venv")
            uv("pip", "install", "--python", folder / "venv", "--constraints", pins, wheel)
    return command
