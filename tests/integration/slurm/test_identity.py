from fleet import config
from fleet.models import Node, Provider


def test_slurmrestd_and_the_commands_are_one_cluster(each_lab, add_provider, poll):
    rest = add_provider(each_lab.rest, "rest")
    poll("nodes")
    alone = Node.objects.current().count()
    assert config.already_connected(rest.adapter_class, each_lab.commands) == [rest]
    add_provider(each_lab.commands, "commands")
    poll("nodes")
    assert set(Provider.objects.values_list("cluster", flat=True)) == {rest.cluster}
    assert Node.objects.current().count() == alone > 0
