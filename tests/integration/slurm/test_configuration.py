"""Priorities, racks and access on each real Slurm. The first two need a second controller, which runs no job."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleet.polling.engine import online_adapter
from tests.support.lab import become
from tests.support.ports import free_port, listening
from tests.support.tools import wait_for

PARTITIONS = """
PartitionName=open Nodes=n[1-4] Default=YES PriorityJobFactor=1
PartitionName=fast Nodes=n[1-4] PriorityJobFactor=4
"""
MULTIFACTOR = """
PriorityType=priority/multifactor
PriorityWeightPartition=2000
PriorityWeightJobSize=400
PriorityWeightTRES=cpu=800,mem=1
"""
TREE = (
    "SwitchName=s1 Nodes=n[1-2]\nSwitchName=s2 Nodes=n[2-3]\nSwitchName=s3 Nodes=n4\nSwitchName=top Switches=s[1-3]\n"
)
BLOCKS = "BlockName=b1 Nodes=n[1-2]\nBlockName=b2 Nodes=n[3-4]\nBlockSizes=2,4\n"


def kill_with_children(server):
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)


@contextmanager
def controller(lab, settings, topology, last_node=""):
    port = free_port(3)
    folder = lab.folder / "state" / f"second-{port}"
    folder.mkdir()
    lines = (lab.folder / "state" / "slurm.conf").read_text().splitlines()
    shared = "\n".join(line for line in lines if line.startswith(("Auth", "Communi", "SlurmUser", "Select", "Mail")))
    (folder / "topology.conf").write_text(topology)
    (folder / "slurm.conf").write_text(f"""{shared}
ClusterName=second
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
StateSaveLocation={folder}
SlurmctldPidFile={folder}/pid
NodeName=DEFAULT CPUs=2 Port={port + 2} State=DOWN
NodeName=n[1-3] NodeAddr=127.0.0.1,127.0.0.1,127.0.0.1 Features=ib,rack-A1
NodeName=n4 NodeAddr=127.0.0.1 {last_node}
{PARTITIONS}{settings}""")
    inside = ["env", f"SLURM_CONF={folder}/slurm.conf"]
    restd = ["SLURM_JWT=daemon", *become("restd"), "slurmrestd", "-a", "rest_auth/jwt"]
    restd += ["-s", "v0.0.38" if lab.release == "22.05" else "slurmctld", f"127.0.0.1:{port + 1}"]  # no accounting
    with ExitStack() as stack:
        for its_port, command in enumerate((["slurmctld", "-D"], restd), port):
            log = stack.enter_context((folder / f"{its_port}.log").open("w"))
            server = subprocess.Popen([*lab.prefix, *inside, *command], stdout=log, stderr=log, start_new_session=True)
            stack.enter_context(server)
            stack.callback(kill_with_children, server)
            wait_for(lambda: listening(its_port) or server.poll() is not None, "the server")  # noqa: B023
            assert server.poll() is None, Path(log.name).read_text()
        yield SimpleNamespace(
            run=lambda *command: lab.run(*inside, *command).strip(),
            commands={"command_prefix": [*lab.prefix, *inside]},
            rest={"url": f"http://127.0.0.1:{port + 1}", "user": "root", "token": lab.env["ROOT_TOKEN"]},
        )


@pytest.fixture
def racks(add_provider, poll):
    def read(settings):
        provider = add_provider(settings)
        poll("topology")
        poll("nodes")
        assert not provider.feeds.exclude(error="").exists()
        return [node.rack for node in provider.nodes.order_by("name")]

    return read


def test_priorities_and_racks(each_lab, racks, add_provider, poll):
    with controller(each_lab, f"{MULTIFACTOR}TopologyPlugin=topology/tree\n", TREE) as second:
        assert racks(second.commands) == ["s1", "", "s2", "s3"]
        assert racks(second.rest) == [""] * 4
        for route in ("rest", "commands"):
            assert racks(getattr(second, route) | {"rack_feature": "rack-"}) == ["A1", "A1", "A1", ""]

        options = (["--nice=70"], ["-popen,fast"], ["--array=0-9"], ["--hold"], [])
        nice, both, array, _, favoured = (second.run("sbatch", "--parsable", "--wrap=true", *it) for it in options)
        second.run("scontrol", "update", f"JobId={favoured}", "Priority=9000")
        wait_for(lambda: array in second.run("sprio", "-h", "-o%i").split(), "the scheduler to find the array eligible")
        provider = add_provider(second.commands)
        poll("jobs", "priorities")
        report = online_adapter(provider, 60).fetch("priorities")
        assert report.weights == {"partition": 2000, "size": 400, "resources": 801}
        assert set(report.parts) == {nice, both, array} < set(provider.jobs.values_list("native_id", flat=True))
        assert [report.parts[job]["partition"] for job in (nice, both, array)] == [500, 2000, 500]
        assert report.parts[nice]["nice"] == -70 and report.parts[nice]["resources"] >= 100
        assert sum(report.parts[nice].values()) == pytest.approx(int(second.run("squeue", "-hj", nice, "-o%Q")), abs=2)


def test_blocks_and_priorities_without_parts(each_lab, racks, add_provider, poll):
    has_blocks, has_field = each_lab.release != "22.05", each_lab.release == "26.05"
    settings = "PriorityType=priority/basic\n" + "TopologyPlugin=topology/block\n" * has_blocks
    with controller(each_lab, settings, BLOCKS, "Topology=default:b2" * has_field) as second:
        assert racks(second.rest) == ["", "", "", "b2" * has_field]
        assert racks(second.commands) == (["b1", "b1", "b2", "b2"] if has_blocks else [""] * 4)
        poll("priorities")
        feed = add_provider(second.commands).feeds.get(name="priorities")
        assert (feed.status, feed.failures, feed.stale) == ("not offered", 0, False)


def test_who_may_submit_where(each_lab, add_provider, poll):
    partitions = {
        "fast": "DenyAccounts=nlp DenyQos=normal",
        "own": "AllowAccounts=vision,ops AllowQos=normal AllowGroups=lab MinNodes=2 MaxNodes=3 ReqResv=YES",
    }
    with ExitStack() as undo:
        for name, rules in partitions.items():
            each_lab.run("scontrol", "create", f"PartitionName={name}", "Nodes=gpu[01-03]", *rules.split())
            undo.callback(each_lab.run, "scontrol", "delete", f"PartitionName={name}")
        each_lab.run("sacctmgr", "-i", "add", "user", "carol", "account=ops", "partition=gpu", "defaultqos=normal")
        undo.callback(each_lab.run, "sacctmgr", "-i", "delete", "user", "carol", "account=ops")
        for route in ("rest", "commands"):
            provider = add_provider(getattr(each_lab, route))
            poll("nodes", "quotas")
            provider.refresh_from_db()
            facts = provider.facts
            flag = {} if (each_lab.release, route) == ("24.11", "rest") else {"needs_reservation": True}
            lists = {"allow_accounts": ["ops", "vision"], "allow_qos": ["normal"], "allow_groups": ["lab"]}
            assert facts["access"] == {
                "gpu": {},
                "fast": {"deny_accounts": ["nlp"], "deny_qos": ["normal"]},
                "own": {**lists, "min_nodes": 2, "max_nodes": 3, **flag},
            }
            assert facts["association_qos"]["normal;normal"] == "ops/carol/gpu"
            assert "vision/carol/" in facts["association_qos"][";normal"].split()
            assert [facts["default_accounts"][name] for name in ("vision", "ops")] == [
                "alice,carol",
                "dashboard,viewer",
            ]


def test_a_controller_that_is_away_is_not_taken_for_one_without_a_topology(each_lab, add_provider, poll):
    with each_lab.without("SlurmctldPort") as settings:
        provider = add_provider(settings["commands"])
        poll("topology")
    provider.refresh_from_db()
    assert "controller" in provider.feeds.get(name="topology").error and "topology" not in provider.facts
