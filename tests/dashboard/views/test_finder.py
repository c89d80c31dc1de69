"""The GPU finder, and the search box."""

import pytest

from tests.support.fake_slurm import NOW, boxed, job, node, partition
from tests.support.readings import card
from tests.support.web import words


@pytest.fixture
def fleet(provider, slurm, poll, measure):
    """a100: 2 free on gpu01 and 4 on gpu02, of 80 GB. a10: 1 free, of 24 GB. v100: 2 free, never measured."""
    slurm.nodes += [
        node("a10", gres="gpu:a10:1", used=""),
        node("v100", gres="gpu:v100:2", used=""),
        node("mig", gres="gpu:a100_1g.10gb:7", used=""),
        node("off", "IDLE+DRAIN", gres="gpu:a100:8", used=""),
        node("shut", gres="gpu:h100_80gb:8", used="", partitions=["closed"]),
    ]
    slurm.partitions.append(partition("closed", state="DOWN"))
    poll()
    cards = [card(index) for index in range(8)]
    measure(
        {"gpu01": cards[:4], "gpu02": cards[:4], "off": cards, "mig": cards[:1], "a10": [card(0, mem_total_mib=23_028)]}
    )


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        ("gpus=1&memory_gb=24", [("a10", True, 1), ("a100", True, 6), ("v100", False, 2)]),
        ("gpus=6&memory_gb=80", [("a100", True, 6)]),
        ("gpus=4&memory_gb=80&one_node=true", [("a100", True, 4)]),
        ("gpus=6&memory_gb=40&one_node=true", [("a100", False, 0)]),
        ("gpus=7", [("a100_1g.10gb", True, 7), ("a100", False, 6)]),
        ("gpus=17", []),
        ("gpus=6&memory_gb=79.5", [("a100", True, 6)]),
        ("gpus=6&memory_gb=80.5", []),
    ],
)
def test_where_gpus_are_free(fleet, api, query, answer):
    assert [(item["model"], item["fits_now"], item["free"]) for item in api.items(f"free?{query}")] == answer


@pytest.mark.parametrize(
    ("spelling", "read_as", "mib", "gb"),
    [
        ("h100", "", 81_559, 80),
        ("h100", "", 95_830, 94),
        ("gpu", "NVIDIA L40S", 46_068, 48),
        ("h200", "", 143_771, 141),
        ("novel", "Novel", 30_000, 31.4),
    ],
)
def test_it_answers_in_the_unit_that_it_asks_in(provider, slurm, poll, measure, api, spelling, read_as, mib, gb):
    slurm.nodes = [node("n1", gres=f"gpu:{spelling}:1", used="")]
    poll("nodes")
    measure({"n1": [card(0, model=read_as, mem_total_mib=mib)]})
    assert [(it["memory_gb"], it["memory_mib"]) for it in api.items(f"free?memory_gb={gb}")] == [(gb, mib)]
    assert api.items(f"free?memory_gb={gb + 0.1}") == []


def test_a_bad_value_takes_the_place_of_the_answer(provider, browse, api):
    viewer = browse("viewer")
    for value in ("?", "-1", "nan", "1e999", "10001"):
        page = words(viewer.get("/find/", {"memory_gb": value}, headers={"HX-Request": "true"}))
        assert page == "Memory: Enter a number of GB from 0 to 10,000, such as 80 or 79.5."
        assert api.client.get("/api/v1/free", {"memory_gb": value}).status_code == 422


def test_a_stale_providers_gpus_are_not_offered(fleet, slurm, poll, api, browse):
    slurm.overrides[".*"] = (500, b"")
    poll("nodes")
    assert {(item["fits_now"], item["free"]) for item in api.items("free")} == {(False, None)}
    assert "Not known to be free anywhere" in words(browse("viewer").get("/find/"))


@pytest.mark.both_databases
def test_the_typical_wait_is_of_requests_like_it(fleet, slurm, poll, browse, api):
    waits = [(8, 60), (8, 1200), (12, 90_000), (1, 5), (1, 5), (1, 5)]
    slurm.jobs = [job(20, "PENDING")] + [
        job(number, gpus=gpus, submit_time=boxed(NOW - 600 - wait)) for number, (gpus, wait) in enumerate(waits, 2)
    ]
    poll("jobs")
    assert "80 6 gpu02 (4) gpu01 (2) 1 20 min of 3 starts" in words(browse("viewer").get("/find/?gpus=8"))
    assert api.items("free?gpus=8")[0]["typical_wait_seconds"] == 1200


@pytest.mark.parametrize("hours", ["0", "-1", "nan", "8761", "soon"])
def test_a_bad_duration_is_named(provider, browse, api, hours):
    page = words(browse("viewer").get("/find/", {"hours": hours, "gpus": "many"}, headers={"HX-Request": "true"}))
    assert "GPUs: Enter a whole number" in page and "Time: Enter a number of hours from 0.01 to 8,760" in page
    assert api.client.get("/api/v1/free", {"minutes": f"{hours}00"}).status_code == 422


@pytest.mark.both_databases
def test_one_search_finds_jobs_nodes_and_people(provider, browse):
    def found(q):
        return words(browse("viewer").get("/search/", {"q": q}, headers={"HX-Request": "true"}))

    assert found("ALI").startswith("People alice 1 active job Jobs train-1")
    assert found("gpu02").startswith("Nodes gpu02 Idle Search all")
    assert "Jobs train-1" in found("1")
    assert "No recent job, node, project or person matches" in found("<zzz>")
