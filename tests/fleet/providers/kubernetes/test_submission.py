"""The finder on Kubernetes: the asker's namespace, and the resources to copy."""

import yaml

from tests.fleet.providers.kubernetes.helpers import SLICE
from tests.support import kube_objects as make
from tests.support.kube_objects import GPU


def test_the_spec_selects_the_model_and_the_namespaces_quota_counts(kube, connect, api_of):
    taints = [{"key": "dedicated", "effect": "NoSchedule"}]
    kube.nodes += [make.node(f"l{n}", {GPU: "3"}, {"gpu.product": "1e3"}, taints=taints) for n in range(3)]
    kube.nodes.append(make.node("sliced", {SLICE: "7"}, {"gpu.product": "A100", "gpu.count": "1"}))
    kube.add_pod("hers", labels={"owner": "alice"})
    connect(tolerated_taints="dedicated")
    alice, stranger = api_of("researcher", "alice"), api_of("researcher", "zoe")

    def place(api, query, model="1e3"):
        return next(item for item in api.items(f"free?{query}") if item["model"] == model)

    text = place(alice, "gpus=4&minutes=90")["snippet"]["text"]
    assert text.startswith('# The spec of each of 2 pods, in namespace "vision"\n')
    assert yaml.safe_load(text) == {
        "activeDeadlineSeconds": 5400,
        "nodeSelector": {"nvidia.com/gpu.product": "1e3"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "containers": [{"name": "main", "image": "YOUR_IMAGE", "resources": {"limits": {GPU: 2}}}],
    }
    assert place(alice, "gpus=6")["reason"] == "GPUs at once, for namespace vision: 5 of 8 left."
    assert [place(stranger, "gpus=6")[name] for name in ("fits_now", "limits_checked")] == [True, False]
    assert f'"{SLICE}": 1  # each is a MIG slice' in place(alice, "gpus=1", "A100 MIG")["snippet"]["text"]
