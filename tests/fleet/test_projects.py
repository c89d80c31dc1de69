import random

import pytest

from fleet.models import ProjectSettings, Provider
from fleet.projects import Source, Tree, project_tree
from tests.support.projects import WAYS, list_project, make_lead, state_project


def source(name, provider=1, parent="", coordinators=()):
    return Source(provider, name, True, "account", "", parent, [], list(coordinators))


def stated(name, **values):
    return ProjectSettings(key=name.casefold(), name=name, **values)


def parents(tree):
    return {project.name: project.parent and project.parent.name for project in tree.projects}


def test_a_name_is_one_project_in_any_case_at_any_provider():
    tree = Tree([source("Straße"), source("STRASSE", 2), source("other")], [])
    assert tree.get("strasse").reach == {(1, "Straße"), (2, "STRASSE")}
    assert [project.name for project in tree.projects] == ["other", "Straße"]
    assert tree.get("") is None


def test_a_project_is_found_in_what_was_made_from_an_earlier_reading():
    earlier, later = (Tree([source("a"), source("b")], []) for _ in range(2))
    assert [project in {earlier.get("a")} for project in later.projects] == [True, False]


def test_reach_and_cost_centre_follow_the_tree():
    sources = [source("cs"), source("vision", parent="cs"), source("video", parent="vision"), source("bio")]
    tree = Tree(sources, [stated("Faculty", cost_centre="F1"), stated("cs", parent="faculty")])
    assert [project.name for project in tree.get("faculty").subtree()] == ["Faculty", "cs", "vision", "video"]
    assert tree.get("vision").reach == {(1, "vision"), (1, "video")}
    assert (tree.get("video").cost_centre, tree.get("bio").cost_centre) == ("F1", "")


@pytest.mark.parametrize(("chosen", "parent"), [(None, None), ("", None), ("b", "b"), ("gone", None), ("x", None)])
def test_where_providers_disagree_only_an_admin_gives_a_parent(chosen, parent):
    sources = [source("a"), source("b", 2), source("x", parent="a"), source("x", 2, parent="b")]
    tree = Tree(sources, [stated("x", parent=chosen)])
    assert parents(tree)["x"] == parent
    assert [parent.name for parent in tree.parents_given(tree.get("x"))] == ["a", "b"]


def test_a_provider_without_parents_does_not_disagree():
    assert parents(Tree([source("a"), source("x", parent="a"), source("x", 2)], []))["x"] == "a"


def test_a_joined_name_brings_its_children_and_a_parent_only_if_there_is_none():
    sources = [source("a"), source("b"), source("old", parent="a"), source("child", parent="old")]
    rows = [stated("old", joined_to="new"), stated("new")]
    assert parents(Tree(sources, rows)) == {"a": None, "b": None, "child": "new", "new": "a"}
    assert parents(Tree([*sources, source("new", parent="b")], rows))["new"] == "b"


def test_an_admins_parent_wins_a_circle():
    tree = Tree([source("a"), source("b", parent="a")], [stated("a", parent="b")])
    assert parents(tree) == {"a": "b", "b": None} and tree.get("b").in_circle


def test_a_coordinator_leads_down_their_own_providers_tree_only():
    sources = [source("cs", coordinators=["carol"]), source("vision", parent="cs"), source("cs", 2)]
    tree = Tree([*sources, source("moved")], [stated("moved", parent="cs"), stated("vision", parent="")])
    assert tree.coordinated_by(1, {"carol"}) == {"cs", "vision"}
    assert tree.coordinated_by(2, {"carol"}) == tree.coordinated_by(1, {"Carol"}) == set()


def test_any_stored_rows_make_a_sound_tree():
    for seed in range(300):
        pick, names = random.Random(seed).choice, ["a", "b", "c", "d", "e", "f"]
        sources = [source(name, pk, pick(["", "", *names]), ["x"]) for name in names[:4] for pk in (1, 2)]
        rows = [stated(it, joined_to=pick(["", "", "gone", *names]), parent=pick([None, "", *names])) for it in names]
        tree = Tree(sources, rows)
        assert sorted(key for project in tree.projects for key in project.keys) == names
        assert all(tree.get(key) is project for project in tree.projects for key in {project.key, *project.keys})
        assert sorted(it.key for root in tree.roots for it in root.subtree()) == [it.key for it in tree.projects]
        assert sum(len(root.reach) for root in tree.roots) == len(sources)
        assert tree.coordinated_by(1, {"x"}) == set(names[:4])
        assert all(tree.source_line(item)[0] is item for item in sources)


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_lead_leads_all_below_unless_deactivated_or_joined_away(way, person):
    provider, carol = Provider.objects.create(name="hpc", kind="slurm"), person("researcher", "carol")
    make_lead(carol, "cs", provider, way)
    list_project(provider, "vision", parent="cs")
    led = {(provider.pk, "cs"), (provider.pk, "vision")}
    assert project_tree().led_by(carol.pk) == led
    state_project("cs", joined_to="larger")
    assert project_tree().led_by(carol.pk) == set()
    state_project("cs", joined_to="")
    assert project_tree().led_by(carol.pk) == led
    type(carol).objects.update(is_active=False)
    state_project("cs")
    assert project_tree().led_by(carol.pk) == set()
