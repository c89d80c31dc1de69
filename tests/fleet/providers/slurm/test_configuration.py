"""Priority parts, racks and access. The texts are as Slurm's commands print them."""

import pytest

from fleet.providers.slurm import access, priorities, schemas
from tests.support.fake_slurm import node

COMMANDS = """cd "$(dirname "$0")"; echo "$1" >> calls
case "$*" in
    "scontrol show config") cat config;;
    "scontrol --oneliner show topology") cat topology;;
    sprio*) echo "sprio: not found" >&2; exit 127;;
esac"""


@pytest.fixture
def both(slurm, add_provider, tmp_path):
    (tmp_path / "slurm.sh").write_text(COMMANDS)
    return lambda **more: add_provider(slurm.settings(command_prefix=["sh", str(tmp_path / "slurm.sh")], **more))


def test_the_parts_of_each_job():
    lines = [
        "Welcome to the cluster",
        "10|4449|0|0|2857|86|222|0|0|50|cpu=1,gres/gpu=1333",
        "10|6894|0|0|2857|86|2000|0|0|50|cpu=2,gres/gpu=2000",
        "10|5000|0|0|2857|86|773|0|0|50|cpu=1,gres/gpu=1333",
        "11|130|5|10|0|0|0|20|-5|-100|",
        "12|777|0|0|0|0|0|0|0|0|",
        "13|1|7|0|0|0|0|0|0|9000|",
        "14|nan|0|0|0|0|0|0|0|0|",
    ]
    assert priorities.read_parts(lines) == {
        "10": {"fair_share": 2857, "size": 86, "partition": 2000, "nice": -50, "resources": 2002},
        "11": {"age": 5, "association": 10, "qos": 20, "site": -5, "nice": 100},
        "13": {"age": 7, "nice": -9000},
    }


@pytest.mark.parametrize(("tres", "weights"), [("(null)", {}), ("cpu=100,gres/gpu:a100=4000", {"resources": 4100})])
def test_the_weights(tres, weights):
    config = {"PriorityWeightAge": "1000", "PriorityWeightQOS": "0", "PriorityWeightTRES": tres}
    assert priorities.read_weights(config) == {"age": 1000, **weights}


def test_a_provider_has_only_the_feeds_that_can_answer(slurm, add_provider, both):
    def extra(provider):
        return set(provider.feeds.values_list("name", flat=True)) - {"nodes", "jobs", "history", "quotas", "projects"}

    assert extra(both()) == {"priorities", "topology"}
    assert extra(both(rack_feature="rack-")) == {"priorities"}
    assert extra(add_provider(slurm.settings())) == set()


@pytest.mark.parametrize("plugin", ["basic", "multifactor"])
def test_without_parts_or_without_sprio_the_feed_is_not_offered(plugin, both, poll, tmp_path, caplog):
    (tmp_path / "config").write_text(f"PriorityType            = priority/{plugin}\n")
    provider = both()
    poll("priorities")
    assert (provider.feeds.get(name="priorities").status, caplog.text) == ("not offered", "")
    assert ("sprio" in (tmp_path / "calls").read_text()) == (plugin == "multifactor")


def test_racks_outlast_an_unreadable_topology_and_cost_the_nodes_feed_no_command(slurm, both, poll, tmp_path):
    def racks(topology):
        (tmp_path / "topology").write_text(topology)
        poll("topology")
        poll("nodes")
        return [node.rack for node in provider.nodes.order_by("name")]

    provider = both()
    leaves = "SwitchName=s1 Level=0 LinkSpeed=1 Nodes=gpu01\nSwitchName=s2 Level=0 LinkSpeed=1 Nodes=(null)\n"
    assert racks(f"{leaves}SwitchName=top Level=1 LinkSpeed=1 Nodes=gpu[01-02] Switches=s[1-2]") == ["s1", ""]
    assert racks("SwitchName=s1 Level=0 LinkSpeed=1 Nodes=gpu[1-999999999]") == ["s1", ""]
    assert "Cannot read Slurm's topology" in provider.feeds.get(name="topology").error
    assert racks("") == ["", ""]
    assert len((tmp_path / "calls").read_text().split()) == 3


def test_a_nodes_own_topology(slurm, add_provider, poll):
    racks = {"t:top:s2": "s2", "t:7": "7", "t:b1,u:b2": "", "t:ring0:3": "", "t:torus:1:0:2": "", "": ""}
    slurm.nodes = [node(f"n{index}", topology=text) for index, text in enumerate(racks)]
    provider = add_provider(slurm.settings())
    poll("nodes")
    assert [node.rack for node in provider.nodes.order_by("name")] == list(racks.values())


def test_a_list_of_those_allowed_sets_aside_the_list_of_those_denied():
    partitions = [
        schemas.Partition("a", allowed_accounts="vision", denied_accounts="nlp", allowed_qos="ALL", denied_qos="low"),
        schemas.Partition("none", maximum_nodes_per_job=0),
        schemas.Partition("open", allowed_groups="ALL", maximum_nodes_per_job=-1, minimum_nodes_per_job=1),
    ]
    assert access.partition_rules(partitions) == {
        "a": {"allow_accounts": ["vision"], "deny_qos": ["low"]},
        "none": {"max_nodes": 0},
        "open": {},
    }
