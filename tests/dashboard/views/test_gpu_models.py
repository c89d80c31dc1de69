import pytest

from dashboard.wall.models import Display
from fleet import catalog
from fleet.models import AuditEntry, GpuSpelling
from tests.support.fake_slurm import job, node
from tests.support.readings import card
from tests.support.web import form_values, words

MODELS = ("a100", "nvidia_a100", "a100_80gb", "a100_40gb", "a100_1g.10gb", "a10", "big")


@pytest.fixture(autouse=True)
def fleet(provider, slurm, poll):
    slurm.nodes = [node(f"n{place}", gres=f"gpu:{model}:2", used="") for place, model in enumerate(MODELS)]
    slurm.jobs = [job(number, "PENDING") for number in range(len(MODELS))]
    poll("nodes", "jobs")
    for number, model in enumerate(MODELS):
        provider.jobs.filter(native_id=number).update(gpu_model=model)


def test_spellings_share_a_pool_and_slices_do_not(browse, client, slurm, poll):
    slurm.nodes.append(node("both", gres="gpu:a100:2,gpu:nvidia_a100:1", used=""))
    poll("nodes")
    pools = browse("viewer").get("/").context["pools"]
    found = [(pool.label, pool.free, pool.most_on_one_node) for pool in pools]
    assert found == [("A10", 2, 2), ("A100", 11, 3), ("A100 1g.10gb", 2, 2), ("big", 2, 2)]
    wall = words(client.get(Display.add("Lobby")))
    assert wall.count("A100 1g.10gb") == 2 and "a100" not in wall  # in the list and in the grid


@pytest.mark.both_databases
def test_filters_and_search_take_any_spelling(api, browse):
    for wanted, places in {
        "NVIDIA A100": "01234",
        "NVIDIA-A100-SXM4-80GB": "0124",
        "tesla_a10": "5",
        "BIG": "6",
    }.items():
        nodes = api.client.get("/api/v1/nodes", {"model": wanted}).json()["items"]
        assert "".join(sorted(item["name"][1] for item in nodes)) == places
        for name in ("model", "q"):
            jobs = api.client.get("/api/v1/jobs", {name: wanted}).json()["items"]
            assert "".join(sorted(item["native_id"] for item in jobs)) == places, (name, wanted)
    assert api.client.get("/api/v1/jobs", {"model": "H100"}).json()["items"] == []
    viewer = browse("viewer")
    assert [row.item.native_id for row in viewer.get("/jobs/?model=A10").context["rows"]] == ["5"]
    assert [item.name for item in viewer.get("/search/?q=nvidia_a10").context["nodes"]] == ["n5"]


def test_the_api_adds_names_and_keeps_spellings(api):
    (queued,) = api.client.get("/api/v1/jobs?model=a100_1g.10gb").json()["items"]
    assert [queued[f"gpu_model{end}"] for end in ("", "_name", "_label")] == ["a100_1g.10gb", "A100", "A100 1g.10gb"]
    (gpu, _) = api.client.get("/api/v1/gpus?node=n1").json()["items"]
    assert (gpu["model"], gpu["model_name"]) == ("nvidia_a100", "A100")
    places = api.client.get("/api/v1/free?memory_gb=24").json()["items"]
    fitting = [(place["model"], place["model_label"]) for place in places if place["fits_now"]]
    assert fitting == [("a10", "A10"), ("a100_40gb", "A100 40 GB"), ("a100_80gb", "A100 80 GB")]
    assert "a10" not in [place["model"] for place in api.client.get("/api/v1/free?memory_gb=25").json()["items"]]


def test_a_watch_counts_only_gpus_that_would_serve(api):
    def refusal(model):
        return api.post("watches", {"model": model, "gpus": 99}).json()["detail"]

    assert "1 to 8:" in refusal("NVIDIA A100") and "1 to 2:" in refusal("A100 80 GB")
    assert "There are: A10, A100, A100 40 GB, A100 80 GB, A100 1g.10gb, big." in refusal("H100")


def test_an_admin_maps_a_spelling_and_removes_the_mapping(browse, measure):
    measure({"n0": [card(0, model="NVIDIA A100-SXM4-80GB")]})
    admin, address = browse("admin"), "/gpu-models/map/?spelling=big"
    rows = admin.get("/gpu-models/").context["rows"]
    assert [(row.spelling, row.gpus, row.jobs) for row in rows[:2]] == [("big", 2, 1), ("a10", 2, 1)]
    assert [row.spelling for row in rows if row.cards] == ["NVIDIA A100-SXM4-80GB"]
    assert "big now counts as A10 1/7." in words(admin.post(address, {"name": "a10", "share": "1/7"}, follow=True))
    assert catalog.current().model("BIG")[:3] == ("A10", None, 1 / 7)
    assert "A10 1/7" in [pool.label for pool in admin.get("/").context["pools"]]
    assert "A10 1/7" in words(admin.get("/jobs/?model=A10"))
    assert form_values(admin.get(address))["share"] == "1/7"
    admin.post(address, {"remove": "1"})
    assert catalog.current().model("big").name == "big"
    assert "has no mapping" in words(admin.post(address, {"remove": "1"}))
    entries = AuditEntry.objects.filter(target_type="gpu_model").order_by("pk")
    assert [(entry.verb, entry.target_label) for entry in entries] == [("add", "big"), ("remove", "big")]


def test_mappings_in_the_api_and_bad_ones(api_of, browse, monkeypatch):
    api, good = api_of("admin"), {"spelling": "Big", "name": "Trainium"}
    for bad, why in [
        ({"name": " "}, "Give the model"),
        ({"spelling": "a\0"}, "Give the spelling"),
        ({"spelling": "ß" * 200}, "Give the spelling"),
        ({"spelling": "a, b"}, "comma"),
        ({"name": "no gpu"}, "asked for none"),
        ({"memory_gib": 0}, "memory"),
        ({"share": 1.5}, "at most 1"),
    ]:
        reply = api.post("gpu_models", good | bad)
        assert reply.status_code == 422 and why in reply.json()["detail"]
    for share in ("1/0", "1e999999999", "nan"):
        assert "as a fraction" in words(browse("admin").post("/gpu-models/map/", good | {"share": share}))
    assert not GpuSpelling.objects.exists()
    assert api.post("gpu_models", good).json()["label"] == "Trainium"
    assert api.post("gpu_models", {"spelling": "trn", "name": "TRAINIUM"}).json()["name"] == "Trainium"
    assert [it["spelling"] for it in api.client.get("/api/v1/gpu_models").json()["items"] if it["mapped"]] == [
        "big",
        "trn",
    ]
    monkeypatch.setattr(GpuSpelling, "MOST", 2)
    assert "at most 2 mappings" in api.post("gpu_models", good | {"spelling": "third"}).json()["detail"]
    assert api.post("gpu_models", good | {"memory_gib": 32}).json()["memory_gib"] == 32
    assert api.post("gpu_models/remove", {"spelling": "BIG"}).status_code == 204
    assert GpuSpelling.objects.get().spelling == "trn"
