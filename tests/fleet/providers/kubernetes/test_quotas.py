from fleet.models import Quota
from tests.fleet.providers.kubernetes.helpers import SLICE
from tests.support import kube_objects as make
from tests.support.kube_objects import GPU


def test_unlimited_zero_and_unknown_quotas_differ(kube, connect):
    entry = f"requests.{GPU}"
    kube.add_pod("free-rider", namespace="open")
    kube.resourcequotas += [
        make.quota("closed", {entry: "0", "requests.memory": "2Ti"}, {entry: "0", "requests.memory": "512Mi"}),
        make.quota("new", {f"requests.{SLICE}": "1k", "secrets": "5"}, None, scopes=["Terminating"]),
        make.quota("web", {"pods": "5"}, {"pods": "1"}),
    ]
    connect()
    assert set(Quota.objects.values_list("subject", "title", "limit", "unlimited", "used")) == {
        ("vision", "GPUs at once", 8, False, 3),
        ("closed", "GPUs at once", 0, False, 0),
        ("closed", "Memory requests", 2048, False, 0.5),
        ("new", "1g.5gb MIG slices at once (Terminating)", 1000, False, None),
        ("open", "GPUs at once", None, True, None),
    }
