import pytest

from fleet.providers.settings import SettingsError
from tests.support.ports import free_port

DEAD_ADDRESS = f"http://127.0.0.1:{free_port()}"


@pytest.mark.parametrize(
    ("settings", "faulty"),
    [
        ({}, {"url", "token"}),
        ({"in_cluster": True, "url": DEAD_ADDRESS}, {"url"}),
        (
            {"url": DEAD_ADDRESS, "token": "t", "namespaces": "a/b", "gpu_resources": "*"},
            {"namespaces", "gpu_resources"},
        ),
    ],
)
def test_bad_settings(add_provider, settings, faulty):
    with pytest.raises(SettingsError) as raised:
        add_provider(settings, "k8s", "kubernetes")
    assert raised.value.problems.keys() == faulty


def test_in_cluster_outside_a_pod(add_provider, poll, monkeypatch, browse):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    provider = add_provider({"in_cluster": True}, "k8s", "kubernetes")
    poll("jobs")
    assert "this is no pod" in provider.feeds.get(name="jobs").error
    form = browse("admin").get("/providers/add/?kind=kubernetes").content.decode()
    assert ('name="namespaces"' in form, 'name="in_cluster"' in form) == (True, False)
