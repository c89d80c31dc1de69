from fleet.providers.hydra.quotas import parse_capacity
from tests.fleet.providers.hydra.helpers import pick


def test_a_quota_with_no_date_for_its_refresh_has_no_forecast(hydra, connect):
    provider = connect("quotas")
    assert provider.quotas.get(key="workspace/7").trail
    del hydra.quotas[0]["nextRefreshTime"]
    assert not connect("quotas").quotas.get(key="workspace/7").trail


def test_quotas_have_no_unit_and_storages_no_use(hydra, connect, api):
    hydra.quotas.append({"workspace": 12})
    hydra.storages[1]["status"] = {"phase": "PvcPhasePending", "reason": "no such class"}
    connect("quotas", "storages")
    fields = ("subject", "unit", "limit", "unlimited", "used", "remaining", "window")
    assert {quota["key"]: pick(quota, *fields) for quota in api.items("quotas")} == {
        "workspace/7": ("nlp", None, 5_000_000, False, 1_250_000, 3_750_000, "each month"),
        "workspace/9": ("vision", None, None, True, 0, None, None),
        "workspace/12": ("workspace 12", None, 0, False, 0, 0, None),
        "storage/gpu-a/models": ("models on gpu-a", "GiB", 2048, False, None, None, None),
        "storage/gpu-a/7/datasets": ("datasets on gpu-a", "GiB", 500, False, None, None, None),
    }
    assert api.quota("workspace/7")["resets_at"] == hydra.quotas[0]["nextRefreshTime"]
    storage = api.quota("storage/gpu-a/7/datasets")
    assert (*pick(storage["details"], "Status", "Reason"), storage["actions"]) == ("Pending", "no such class", [])


def test_a_storage_in_two_lists_counts_once(hydra, connect, api):
    hydra.storages.append({**hydra.storages[0], "_workspace": 9})
    hydra.add_storage("datasets", 9, "1Gi")  # only the name is the same
    connect("storages")
    keys = {quota["key"].removeprefix("storage/gpu-a/") for quota in api.items("quotas")}
    assert keys == {"models", "7/datasets", "9/datasets"}


def test_capacities():
    texts = {"512Mi": (0.5, "GiB"), "1G": (10**9 / 2**30, "GiB"), "100": (100, ""), "": (None, ""), "1e99": (None, "")}
    assert {text: parse_capacity(text) for text in texts} == texts
