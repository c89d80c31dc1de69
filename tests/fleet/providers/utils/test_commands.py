"""Commands that misbehave."""

import sys

import pytest

from fleet.providers.errors import ProviderError
from fleet.providers.utils.commands import Runner, inherited_environment
from fleet.providers.utils.deadline import Deadline
from tests.support.tools import alive, wait_for


def runner(seconds=20.0):
    return Runner(Deadline(seconds), inherited_environment(), {}, max_bytes=2**20)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hanging_command_is_ended_with_its_children(tmp_path):
    with pytest.raises(ProviderError, match="did not finish"):
        runner(1).run(["sh", "-c", f"sleep 300 & echo $! > {tmp_path}/pid; wait"])
    wait_for(lambda: not alive((tmp_path / "pid").read_text().strip()), "the child to end")


@pytest.mark.parametrize(("command", "said"), [(["yes"], "printed more than"), (["no-such-program"], "Cannot run")])
def test_command_failures(command, said):
    with pytest.raises(ProviderError, match=said):
        runner().run(command)


def test_commands_do_not_inherit_our_secrets(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://planted")
    monkeypatch.setenv("SLURM_CONF", "kept")
    printed = runner().run(["env"]).text
    assert "planted" not in printed and "SLURM_CONF=kept" in printed
