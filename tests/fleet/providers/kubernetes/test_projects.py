import pytest

from fleet.models import ProjectSource
from fleet.polling import engine, rounds
from tests.support import kube_objects as make
from tests.support.kube_objects import GPU


@pytest.fixture(autouse=True)
def namespaces(kube):
    """vision has a GPU quota and work, nlp a GPU quota, default work, and web neither."""
    notes = {"kubernetes.io/description": "Seeing things"}
    kube.namespaces = [{"metadata": make.meta(name, "")} for name in ("nlp", "default", "web", "kube-system")]
    kube.namespaces.append({"metadata": make.meta("vision", "", annotations=notes)})
    kube.resourcequotas += [make.quota("nlp", {f"requests.{GPU}": "2"}, {}), make.quota("web", {"cpu": "2"}, {})]
    kube.add_pod("stray", namespace="default")


def listed():
    return dict(ProjectSource.objects.filter(listed=True).values_list("name", "description"))


def test_a_namespace_with_a_gpu_quota_or_gpu_work_is_a_project_while_it_exists(kube, connect, poll):
    connect()
    assert listed() == {"vision": "Seeing things", "nlp": "", "default": ""}
    kube.clear()
    poll()
    assert listed().keys() == {"vision", "nlp", "default"}
    del kube.namespaces[1]
    poll()
    assert listed().keys() == {"vision", "nlp"}


def test_the_chosen_namespaces_are_the_projects(connect):
    connect(namespaces="vision, web")
    assert listed().keys() == {"vision", "web"}


@pytest.mark.parametrize(("denied", "more"), [(["namespaces"], {"nlp": ""}), (["namespaces", "resourcequotas"], {})])
def test_a_token_with_fewer_rights_lists_what_it_sees_and_nothing_fails(kube, connect, denied, more):
    kube.denied = {(f"list {resource}", "*") for resource in denied}
    feed = connect().feeds.get(name="projects")
    assert (feed.status, feed.notices, listed()) == ("current", [], {"vision": "", "default": ""} | more)


def test_an_unreadable_quota_unlists_nothing(kube, connect, poll):
    connect()
    kube.resourcequotas[1]["spec"]["hard"] = kube.resourcequotas[1]["status"]["hard"] = ["odd"]
    poll()
    assert "nlp" in listed()


def test_the_quotas_are_downloaded_once_for_both_feeds(kube, connect):
    feeds = connect().feeds
    kube.requests.clear()
    for turn, downloads in rounds.of(feeds.get(name="quotas"), feeds.all()):
        engine.poll(turn.pk, force=True, downloads=downloads)
    assert [request.path for request in kube.requests] == ["/api/v1/resourcequotas", "/api/v1/namespaces"]
