import shutil
import subprocess
import sys

import pytest

from tests.support.fake_slurm import TOKEN
from tests.support.ports import free_port
from tests.support.tools import ROOT


@pytest.mark.both_databases
def test_commands_work_on_an_empty_home_and_poll_tells_failure(empty_deck, slurm):
    deck = empty_deck
    shutil.rmtree(deck.folder / "home")
    assert deck.apply(hpc=slurm.settings()).stdout == "hpc: created\n"
    assert deck.run("poll").stdout.count(": ok in ") == 4
    assert "Did you mean 'hpc'?" in deck.run("poll", "hcp", check=False).stderr
    slurm.overrides["GET slurm/jobs"] = (502, b"")
    failed = deck.run("poll", "hpc", check=False)
    assert failed.returncode == 1 and "hpc/jobs: failed" in failed.stderr
    stored = b"".join(path.read_bytes() for path in (deck.folder / "home").iterdir() if path.is_file())
    assert TOKEN.encode() not in stored


def test_apply_can_test_before_it_saves(deck, slurm):
    deck.apply(hpc=slurm.settings())
    file = deck.folder / "providers.toml"
    file.write_text(file.read_text().replace(TOKEN, "wrong"))
    refused = deck.run("apply", "--test", "providers.toml", check=False)
    assert refused.returncode == 1 and "refused the token" in refused.stderr
    assert deck.run("poll").returncode == 0


def test_people_and_tokens(deck, slurm):
    deck.apply(hpc=slurm.settings())
    deck.run("user", "add", "ann", "--role", "researcher")
    assert "already exists" in deck.run("user", "add", "ann", "--role", "admin", check=False).stderr
    assert "now owns" in deck.run("user", "link", "ann", "hpc", "alice").stdout
    [token] = deck.run("token", "add", "ann", "--days", "7").stdout.split()
    deck.run("token", "revoke", token)
    assert deck.run("token", "list", "ann").stdout.split()[:2] == [token[:10], "revoked"]


@pytest.mark.both_databases
def test_first_commands_may_run_at_the_same_time(empty_deck):
    deck = empty_deck
    commands = [[deck.executable, "user", "add", name, "--role", "viewer"] for name in "abc"]
    running = [subprocess.Popen(command, env=deck.env, stdin=subprocess.DEVNULL) for command in commands]
    assert [process.wait() for process in running] == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATABASE_URL", "mysql://u:planted@127.0.0.1/x"),
        ("DATABASE_URL", "postgres://u:planted@127.0.0.1:{port}/x"),
        ("GPUDECK_RETENTION_DAYS", "long"),
        ("GPUDECK_HOME", "/dev/null/home"),
    ],
)
def test_a_wrong_setting_is_named(deck, name, value):
    deck.env[name] = value.format(port=free_port())
    done = deck.run("poll", check=False)
    assert done.returncode == 1 and name in done.stderr
    assert "Traceback" not in done.stderr and "planted" not in done.stderr


def test_manage_py_works(deck):
    done = subprocess.run([sys.executable, ROOT / "manage.py", "check"], env=deck.env, capture_output=True, text=True)
    assert "no issues" in done.stdout
