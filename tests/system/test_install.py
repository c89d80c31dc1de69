"""Installed away from the checkout, from a wheel and from a git URL, `gpudeck up` works."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import httpx
import pytest

from tests.support.proxied import DEPLOY
from tests.support.tools import ROOT, program, wait_for

pytestmark = pytest.mark.embedded  # the same on any database


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of just what the Dockerfile copies, which shows that to be enough."""
    folder = tmp_path_factory.mktemp("source")
    copied = re.findall(r"^COPY ([^-].*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    for name in " ".join(copied).split():
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    git = [program("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in ("init", "add .", "commit --no-gpg-sign -m all"):
        run(*git, *step.split())
    return folder


def check_up(deck, slurm, executable):
    deck.executable = str(executable)
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):  # uv leaves compiling to the first run
        deck.env.pop(name, None)
    deck.apply(hpc=slurm.settings())
    page = httpx.get(re.search(r"http\S+/setup/\S+", deck.up().output)[0], timeout=60).text
    assert "Create the first admin" in page
    for asset in [*re.findall(r'href="(/static/[^"]+)"', page), "/static/js/live.js", "/static/admin/css/base.css"]:
        assert httpx.get(deck.url + asset).status_code == 200
    wait_for(lambda: httpx.get(f"{deck.url}/readyz").status_code == 200, "beat and the workers")
    wait_for(lambda: slurm.requests, "a poll")
    assert deck.stop() == 0 and "Traceback" not in deck.output


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_with_pip(origin, source, empty_deck, slurm, tmp_path):
    deck = empty_deck
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    # Our dependencies are borrowed. The checkout is not: a .pth file inside a borrowed folder is not followed.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    wanted = f"git+{source.as_uri()}"
    if origin == "wheel":  # by way of the source distribution
        run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source)
        [wanted] = tmp_path.glob("*.whl")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", *offline, wanted)
    [licence] = packages.glob("gpudeck-*.dist-info/licenses/LICENSE")
    assert licence.read_text().startswith("MIT")
    check_up(deck, slurm, tmp_path / "venv/bin/gpudeck")


@pytest.mark.skipif(not os.environ.get("CI"), reason="it downloads the dependencies: set CI=true")
def test_with_uv_and_only_the_declared_dependencies(source, empty_deck, slurm, tmp_path):
    deck = empty_deck
    folders = {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
    options = ["--python", sys.executable, "--constraints", source / "requirements.txt"]
    run(sys.executable, "-m", "uv", "tool", "install", *options, f"git+{source.as_uri()}", env=os.environ | folders)
    check_up(deck, slurm, tmp_path / "bin/gpudeck")
