"""Which of Slurm's spare GPUs are free, and to whom."""

import pytest

from tests.fleet.providers.slurm.test_quotas import association
from tests.support.fake_slurm import NOW, boxed, node

HALF_USED = {"used": "gpu:a100:2(IDX:0-1)", "alloc_cpus": 8}


def reservation(nodes="gpu02", cores=None, **fields):
    window = {"start_time": boxed(NOW - 60), "end_time": boxed(NOW + 86_400)}
    specified = [{"node": name, "core": text} for name, text in (cores or {}).items()]
    return {"name": "course", "node_list": nodes, "core_specializations": specified, **window} | fields


@pytest.fixture
def free_to(provider, poll, api_of):
    """Polls, and gives each person's count of a node's free GPUs, on which every route must agree."""

    def ask(name, *people):
        poll()
        found = []
        for person in people:
            api = api_of("researcher", person)
            found.append(free := api.node(name)["gpus_free"])
            assert sum(gpu["state"] == "free" for gpu in api.items(f"gpus?node={name}")) == (free or 0)
            assert sum(place["free_on"].get(name, 0) for place in api.items("free")) == (free or 0)
            assert (name in [item["name"] for item in api.items("nodes?state=free")]) == bool(free)
        return found

    return ask


@pytest.mark.parametrize("fields", [{"owner": "alice"}, {"mcs_label": "vision"}])
def test_a_node_that_someone_took_is_free_only_to_them(slurm, free_to, fields):
    slurm.nodes[0] = node("gpu01", "MIXED", **HALF_USED, **fields)
    assert free_to("gpu01", "alice", "bob") == [2, 0]


@pytest.mark.parametrize(
    ("access", "free"),
    [
        ({"users": "alice", "core_count": 64}, [4, 0]),
        ({"users": "-alice"}, [0, 4]),
        ({"accounts": "science"}, [4, 0]),
        ({"accounts": "-vision"}, [0, 4]),
        ({"groups": "lab"}, [0, 0]),
        ({"users": "alice", "flags": ["MAINT"]}, [0, 0]),
    ],
)
def test_a_reservation_is_free_to_those_whom_it_admits(slurm, free_to, access, free):
    accounts = [association("vision", parent="science"), association("science"), association("nlp")]
    slurm.associations = [*accounts, association("vision", "alice"), association("nlp", "bob")]
    slurm.nodes[1], slurm.reservations = node("gpu02", "IDLE+RESERVED"), [reservation(**access)]
    assert free_to("gpu02", "alice", "bob") == free


def test_of_two_reservations_the_one_that_overlaps_has_the_node(slurm, free_to):
    slurm.reservations = [reservation(users="alice"), reservation(name="urgent", users="bob", flags=["OVERLAP"])]
    assert free_to("gpu02", "alice", "bob") == [0, 4]


@pytest.mark.parametrize("fields", [{"state": ["IDLE", "DRAIN"]}, {"alloc_cpus": 64}, {"owner": "bob"}])
def test_my_reservation_does_not_free_what_is_closed_for_another_reason(slurm, free_to, fields):
    slurm.nodes[1] |= fields
    slurm.reservations = [reservation(users="alice")]
    assert free_to("gpu02", "alice") == [0]


@pytest.mark.parametrize(
    ("held", "fields", "free"),
    [
        ({"cores": {"gpu02": "0-1"}}, {}, [4, 4]),
        ({"core_spec_cnt": 1, "core_count": 2}, {}, [4, 4]),
        ({"core_spec_cnt": 0, "core_count": 2}, {}, [4, 4]),
        ({"cores": {"gpu02": "0-63"}}, {}, [4, 0]),
        ({"cores": {"gpu02": "0-31"}}, {"threads": 2}, [4, 0]),
        ({"cores": {"gpu02": "0-1"}}, {"alloc_cpus": 62}, [None, None]),
        ({"cores": {"gpu02": "0-1"}, "tres": "cpu=2,gres/gpu:a100=1,gres/gpu=1"}, {}, [4, 3]),
        ({"cores": {"gpu02": "0-63"}, "tres": "cpu=64,gres/gpu=1"}, {}, [1, 0]),
        ({"cores": {"gpu02": "0-1"}, "tres": "cpu=2,gres/gpu=1"}, HALF_USED, [None, None]),
        ({"nodes": "gpu[01-02]", "cores": {"gpu01": "0", "gpu02": "0"}, "tres": "gres/gpu=8"}, {}, [4, 0]),
    ],
)
def test_a_reservation_of_part_of_a_node_takes_only_that(slurm, provider, poll, api_of, held, fields, free):
    slurm.nodes[1], slurm.reservations = node("gpu02", "IDLE+RESERVED", **fields), [reservation(users="alice", **held)]
    poll("nodes")
    found = [api_of("researcher", name).node("gpu02") for name in ("alice", "bob")]
    assert [(item["state"], item["gpus_free"]) for item in found] == [("idle", count) for count in free]


def test_a_job_fits_inside_my_reservation_or_outside_it_but_not_across(slurm, provider, poll, api_of):
    slurm.reservations = [reservation(users="alice")]
    poll("nodes")
    places = [api_of("researcher", "alice").items(f"free?gpus={gpus}")[0] for gpus in (2, 4, 5)]
    assert [(place["fits_now"], place["reservation"]) for place in places] == [
        (True, ""),
        (True, "course"),
        (False, ""),
    ]
    assert [(place["free"], place["free_in_reservations"]) for place in places] == [(6, {"course": 4})] * 3


def test_pages_show_each_person_their_own_view_and_no_name(slurm, provider, poll, browse, api_of, settings):
    settings.PRIVATE_JOBS = True
    slurm.nodes[0] = node("gpu01", "MIXED", **HALF_USED, owner="alice")
    slurm.reservations = [reservation(users="alice")]
    poll("nodes")
    paths = ["/", "/find/", "/nodes/", *(f"/nodes/{pk}/" for pk in provider.nodes.values_list("pk", flat=True))]
    for name, free in (("alice", 6), ("bob", 0), ("alice", 6), ("bob", 0)):
        overview, finder, nodes, *details = pages = [browse("researcher", name).get(path) for path in paths]
        assert overview.context["whole"].free == free
        assert [part.free for part in overview.context["pools"][0].partitions.values()] == [free]
        assert ("Free now in 1 place" in finder.text, "2 free" in nodes.text) == (bool(free), bool(free))
        assert ["kept for you" in page.text for page in details] == [bool(free)] * 2
    seen = "".join(page.text for page in pages) + str([api_of("researcher", "bob").get(it) for it in ("nodes", "free")])
    assert "alice" not in seen and "course" not in seen


@pytest.mark.parametrize(
    ("native", "state", "free"),
    [
        ("IDLE+POWER_DOWN", "maintenance", 0),
        ("IDLE+POWERING_DOWN", "maintenance", 0),
        ("IDLE+POWERING_DOWN+NOT_RESPONDING", "maintenance", 0),
        ("IDLE+CLOUD+POWERED_DOWN", "idle", 4),
        ("IDLE+POWER_UP+POWERED_DOWN", "idle", 4),
        ("IDLE+NOT_RESPONDING+POWERING_UP", "idle", 4),
        ("MIXED+NOT_RESPONDING+POWERING_UP", "mixed", 4),
        ("MIXED+REBOOT_ISSUED+NOT_RESPONDING+POWERING_UP", "maintenance", 0),
        ("MIXED+REBOOT_REQUESTED", "mixed", 4),
        ("MIXED+POWER_DOWN", "mixed", 4),
        ("MIXED+DRAIN+REBOOT_REQUESTED", "draining", 0),
        ("DOWN+REBOOT_ISSUED", "maintenance", 0),
        ("DOWN+DRAIN+REBOOT_ISSUED+NOT_RESPONDING", "maintenance", 0),
        ("DOWN+POWERED_DOWN", "down", 0),  # it did not come up in time
        ("DOWN+NOT_RESPONDING", "down", 0),
        ("IDLE+BLOCKED", "idle", 0),
    ],
)
def test_a_node_that_boots_or_powers_down_is_not_down(slurm, provider, poll, api, native, state, free):
    slurm.nodes[1] = node("gpu02", native)
    poll("nodes")
    assert (api.node("gpu02")["state"], api.node("gpu02")["gpus_free"]) == (state, free)
