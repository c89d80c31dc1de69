"""Nodes and reservations, and which spare GPUs are free to whom."""

import pytest

from fleet.models import Reservation
from fleet.providers.slurm import schemas
from fleet.providers.slurm.nodes import reservation_reports
from tests.fleet.providers.slurm.records import association, reservation
from tests.support.fake_slurm import NOW, boxed, node, partition

HALF_USED = {"used": "gpu:a100:2(IDX:0-1)", "alloc_cpus": 8}


@pytest.fixture
def read_node(slurm, unpolled, poll, api):
    def read(state="MIXED", **fields):
        slurm.nodes = [node("n1", state, **fields)]
        poll("nodes")
        return api.node("n1")

    return read


def counts(found):
    return found["gpus_total"], found["gpus_allocated"], found["gpus_free"]


def test_several_gpu_types_with_suffixes(read_node):
    found = read_node(gres="gpu:a100:4(S:0-1),gpu:v100:2(S:1)", used="gpu:a100:3(IDX:0,2-3),gpu:v100:0(IDX:N/A)")
    assert counts(found) == (6, 3, 3)
    assert [gpu["index"] for gpu in found["gpus"] if gpu["state"] == "allocated"] == [0, 2, 3]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"gres": "gpu:a100:4,shard:a100:32,gpu_mem:no_consume:40G,mps:400"}, (4, 0, 4)),
        ({"gres": "gpu:4", "used": "gpu:(null):2(IDX:1,3)"}, (4, 2, 2)),
        ({"gres": "gpu:a100:4", "used": "gpu:3"}, (4, 3, 1)),
        ({"gres": "gpu:a100:2(S:0),gpu:a100:2(S:1)", "used": "gpu:a100:1(IDX:3)"}, (4, 1, 3)),
        ({"gres": "gpu:1g.10gb:7", "used": "gpu:1g.10gb:2(IDX:0-1)"}, (7, 2, 5)),
        ({"used": "gpu:a100:1(IDX:0),shard:a100:3(0/8,2/8,1/8,0/8)"}, (4, 1, 1)),
        ({"used": ""}, (4, None, None)),
        ({"alloc_memory": 511_994}, (4, 0, 0)),
        ({"alloc_cpus": 64}, (4, 0, 0)),
        ({"alloc_cpus": 62, "effective_cpus": 62}, (4, 0, 0)),
        ({"alloc_memory": 500_000, "specialized_memory": 12_000}, (4, 0, 0)),
    ],
)
def test_counting_a_nodes_gpus(read_node, fields, expected):
    assert counts(read_node(**fields)) == expected


@pytest.mark.parametrize(
    ("native", "state"),
    [
        ("MIXED+DRAIN", "draining"),
        ("IDLE+DRAIN", "drained"),
        ("DOWN", "down"),
        ("IDLE+NOT_RESPONDING", "down"),
        ("IDLE+RESERVED", "reserved"),
        ("IDLE+MAINTENANCE+RESERVED", "maintenance"),
        ("IDLE+REBOOT_REQUESTED", "maintenance"),
        ("ALLOCATED", "allocated"),
        ("SOMETHING_NEW", "unknown"),
    ],
)
def test_no_gpu_is_free_on_a_node_that_takes_no_job(read_node, native, state):
    found = read_node(native)
    assert (found["state"], found["gpus_free"]) == (state, 0)


@pytest.mark.parametrize(("starts", "free"), [(-60, 0), (3600, 4)])
def test_a_reservation_takes_gpus_only_while_it_lasts(slurm, read_node, browse, starts, free):
    times = {"start_time": boxed(NOW + starts), "end_time": boxed(NOW + 7200)}
    slurm.reservations = [{"name": "firmware", "node_list": "n[1-2]", "flags": ["MAINT"], **times}]
    assert read_node("IDLE")["gpus_free"] == free
    assert "Maintenance: firmware" in browse("viewer").get("/").text


def test_gpus_of_a_closed_partition_are_not_free(slurm, read_node):
    slurm.partitions = [partition("gpu", state="DOWN"), partition("other")]
    assert read_node("IDLE")["gpus_free"] == 0
    assert read_node("IDLE", partitions=["gpu", "other"])["gpus_free"] == 4


def test_indices_in_use_decide_which_slot_is_which_model(read_node):
    found = read_node(gres="gpu:t4:2,gpu:h100:2", used="gpu:t4:0(IDX:N/A),gpu:h100:2(IDX:0-1)")
    assert [(gpu["model"], gpu["state"]) for gpu in found["gpus"]] == [("h100", "allocated")] * 2 + [("t4", "free")] * 2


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
def test_a_node_that_boots_or_powers_down_is_not_down(slurm, unpolled, poll, api, native, state, free):
    slurm.nodes[1] = node("gpu02", native)
    poll("nodes")
    assert (api.node("gpu02")["state"], api.node("gpu02")["gpus_free"]) == (state, free)


@pytest.mark.parametrize(
    ("native", "given", "shown"),
    [
        ("MIXED+NOT_RESPONDING", "", "Slurm is waiting for it to answer"),
        ("DOWN+NOT_RESPONDING", "A fan", "A fan"),
        ("IDLE+NOT_RESPONDING+POWERING_UP", "", None),
    ],
)
def test_a_node_that_is_down_for_its_silence_says_so(slurm, unpolled, poll, api, native, given, shown):
    slurm.nodes[1] = node("gpu02", native, reason=given)
    poll("nodes")
    assert (api.node("gpu02")["reason"] or None) == shown


@pytest.mark.parametrize(
    ("access", "admitted"),
    [
        ({"users": "bob,alice"}, True),
        ({"users": "bob"}, False),
        ({"users": "-bob"}, True),
        ({"users": "-bob,-alice"}, False),
        ({"accounts": "vision"}, True),
        ({"accounts": "science"}, True),
        ({"accounts": "nlp"}, False),
        ({"accounts": "-nlp"}, True),
        ({"accounts": "-science"}, False),
        ({"users": "alice", "accounts": "vision"}, True),
        ({"users": "alice", "accounts": "science"}, False),
        ({"users": "alice", "accounts": "-vision"}, False),
        ({"users": "-alice", "accounts": "vision"}, False),
        ({"users": "-bob", "accounts": "science"}, True),
        ({"users": "alice", "flags": ["TIME_FLOAT"]}, False),
        ({"groups": "lab"}, None),
        ({"groups": "lab", "accounts": "nlp"}, False),
        ({}, None),
    ],
)
def test_whom_a_reservation_admits(access, admitted):
    [report] = reservation_reports([schemas.Reservation("course", 1_800_000_000, node_list="gpu01", **access)])
    assert report.admits("alice", ["vision", "science", "root"]) is admitted


def test_what_a_reservation_holds_is_stored(slurm, provider, poll):
    window = {"start_time": 4_000_000_000, "node_list": "gpu[01-02]"}
    cores = [{"node": "gpu01", "core": "0,2-31"}, {"node": "gpu02", "core": "4"}]
    slurm.reservations = [
        {"name": "whole", "tres": "cpu=64", "users": "-bob", "flags": ["DAILY"], "core_specializations": [], **window},
        {"name": "part", "tres": "cpu=32,gres/gpu:a100=1,gres/gpu=3", "core_specializations": cores, **window},
        {"name": "part on 22.05", "tres": "cpu=2", "core_spec_cnt": 1, "accounts": "vision,nlp", **window},
    ]
    poll("nodes")
    whole, part, old = (row.as_report() for row in Reservation.objects.order_by("pk"))
    assert (whole.whole_nodes, whole.users, whole.repeats) == (True, ["-bob"], "daily")
    assert (part.whole_nodes, part.cores, part.gpus) == (False, {"gpu01": 31, "gpu02": 1}, {"a100": 1, "": 2})
    assert (old.whole_nodes, old.gpus, old.accounts) == (False, {}, ["vision", "nlp"])
