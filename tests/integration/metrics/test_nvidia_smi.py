"""The nvidia-smi adapter over a real sshd."""

import os
import shutil
from pathlib import Path

import pytest

from fleet.providers.errors import Cause, ProviderError
from tests.fleet.providers.nvidia_smi.helpers import adapter, script, sleeping_process
from tests.support.fake_nvidia_smi import card, install, process, report
from tests.support.ports import free_port
from tests.support.sshd import loopback_sshd


@pytest.fixture
def sleeper(tmp_path):
    with sleeping_process(tmp_path) as child:
        yield child


def test_over_ssh_with_a_banner_and_a_dead_host(tmp_path, sleeper):
    stand_in = install(tmp_path / "bin", report(card(1, process(sleeper.pid))))
    path = os.pathsep.join([str(stand_in.parent), str(Path(shutil.which("ps")).parent), os.defpath])
    script(tmp_path / "login", f'echo "Welcome <guest> & co"; PATH={path}; eval "$SSH_ORIGINAL_COMMAND"')
    with loopback_sshd(tmp_path, f"ForceCommand={tmp_path}/login") as options:
        config = tmp_path / "ssh_config"
        config.write_text(f"Host dead*\nPort {free_port()}\n{config.read_text()}")
        remembered = {"7": {"birth": "one:250", "started": 1002, "owner": "alice"}}
        source = adapter({"processes": {"dead": remembered}}, hosts=["root@dead", "root@ws[1-2]"], ssh_options=options)
        metrics, listing, findings = source.fetch("metrics"), source.fetch("jobs"), source.test_connection()
        with pytest.raises(ProviderError, match="All 2 hosts failed") as caught:
            adapter(hosts=["dead[1-2]"], ssh_options=options).fetch("metrics")
    assert caught.value.cause is Cause.UNREACHABLE
    assert [(node.node, node.source) for node in metrics.readings] == [("ws1", "root@ws1"), ("ws2", "root@ws2")]
    assert all(node.gpus[0].in_use and node.host.mem_total_mib for node in metrics.readings)
    [failure] = metrics.failures
    assert failure.source == "root@dead" and "refused" in failure.message
    assert [(job.native_id, job.owner) for job in listing.jobs] == [(f"ws{n}:{sleeper.pid}", "root") for n in (1, 2)]
    assert (listing.unreached, source.facts["processes"]["dead"]) == ({"dead"}, remembered)
    assert [finding.level for finding in findings] == ["warning", "ok", "ok"]
