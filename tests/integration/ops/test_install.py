"""Installed away from the checkout, from a wheel and from a git URL, with only what it declares, gpudeck works."""

import ast
import os
import re
import shutil
import sys
import sysconfig
from contextlib import closing

import httpx
import pytest
from packaging.requirements import Requirement

from tests.support.deck import Deck
from tests.support.install import run, uv
from tests.support.tools import program, wait_for


def check_up(folder, slurm, executable):
    with closing(Deck(folder, executable)) as deck:
        deck.apply(hpc=slurm.settings())
        page = httpx.get(re.search(r"http\S+/setup/\S+", deck.up().output)[0], timeout=60).text
        assert "Create the first admin" in page
        for asset in [*re.findall(r'href="(/static/[^"]+)"', page), "/static/js/live.js", "/static/admin/css/base.css"]:
            assert httpx.get(deck.url + asset).status_code == 200
        font = re.search(r'url\("\.\.(.+?)"\)', httpx.get(f"{deck.url}/static/css/typeface.css").text)[1]
        assert httpx.head(f"{deck.url}/static{font}").status_code == 200
        deck.add_user("op", "operator")
        with deck.api("op") as api:
            [job] = wait_for(lambda: api.get("jobs").json()["items"], "the poll worker")
            action = api.post(f"jobs/{job['id']}/stop").json()
            wait_for(lambda: api.get(f"actions/{action['id']}").json()["state"] == "confirmed", "the action worker")
        assert httpx.get(f"{deck.url}/readyz").status_code == 200
        assert deck.stop() == 0 and "Traceback" not in deck.output


@pytest.mark.both_databases
def test_from_a_wheel(installed_gpudeck, slurm, tmp_path):
    [licence] = installed_gpudeck.parents[1].glob("lib/*/site-packages/gpudeck-*.dist-info/licenses/LICENSE")
    assert licence.read_text().startswith("MIT")
    check_up(tmp_path, slurm, installed_gpudeck)


@pytest.mark.embedded
def test_requirements_txt_is_what_the_wheel_needs(installed_gpudeck, release_source):
    """`make run` and the Dockerfile install from that file."""
    pins = map(Requirement, (release_source / "requirements.txt").read_text().splitlines())
    pinned = {f"{pin.name}{pin.specifier}" for pin in pins if not pin.marker or pin.marker.evaluate()}
    assert pinned == set(uv("pip", "freeze", "--python", installed_gpudeck.parents[1], "--exclude", "gpudeck").split())


@pytest.mark.embedded
def test_every_import_is_installed(installed_gpudeck, release_source):
    """Also those inside a function that no other test here reaches."""
    nodes = [node for path in release_source.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    packages = {name.partition(".")[0] for name in names}
    assert {"apprise", "granian"} < packages
    missing = "import sys, importlib.util; print([name for name in sys.argv[1:] if not importlib.util.find_spec(name)])"
    assert run(installed_gpudeck.with_name("python"), "-I", "-c", missing, *packages) == "[]\n"


@pytest.fixture(scope="module")
def repository(release_source, tmp_path_factory):
    folder = shutil.copytree(release_source, tmp_path_factory.mktemp("git") / "gpudeck")
    git = [program("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in ("init", "add .", "commit --no-gpg-sign -m all"):
        run(*git, *step.split())
    return f"git+{folder.as_uri()}"


@pytest.mark.embedded
def test_from_git_as_a_uv_tool(repository, release_source, slurm, tmp_path):
    folders = {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
    options = ["--python", sys.executable, "--constraints", release_source / "requirements.txt"]
    uv("tool", "install", *options, repository, env=os.environ | folders)
    check_up(tmp_path, slurm, tmp_path / "bin/gpudeck")


@pytest.mark.embedded
def test_from_git_with_pip(repository, slurm, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    # Our dependencies are borrowed. The checkout is not: a .pth file inside a borrowed folder is not followed.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", *offline, repository)
    check_up(tmp_path, slurm, tmp_path / "venv/bin/gpudeck")
