import time

import pytest

from fleet.models import Fault, Feed
from fleet.providers.reports import MigSlice
from tests.support.fake_slurm import job
from tests.support.readings import card

pytestmark = pytest.mark.usefixtures("provider")


@pytest.fixture
def readings(measure):
    """Polls 30 s apart and ending now, each with these values for GPU 3 of the idle node gpu02."""

    def run(name, *values):
        for position, value in enumerate(values, start=1):
            measure({"gpu02": [*map(card, range(3)), card(3, **{name: value})]}, ago=30 * (len(values) - position))
        return list(Fault.objects.order_by("pk").values_list("kind", "code", "severity", "ended_at"))

    return run


def health_and_free(api):
    return api.items("gpus?node=gpu02")[3]["health"], api.node("gpu02")["gpus_free"]


def test_oddity_8_a_sticky_xid_is_one_event_and_no_broken_gpu(readings, api):
    [(kind, code, _, ended_at)] = readings("xid", 0, 31, 31, None, 31)
    assert (kind, code, bool(ended_at), health_and_free(api)) == ("xid", 31, True, ("ok", 4))


def test_a_faulty_gpu_is_not_free_until_an_operator_clears_it(readings, measure, slurm, poll, api, api_of, browse):
    readings("xid", 48, 48)
    slurm.nodes[1]["alloc_cpus"] = 1
    poll("nodes")
    assert health_and_free(api) == ("fault", 3)
    overview = browse("viewer").get("/")
    assert "XID 48: double-bit ECC error" in overview.text and overview.context["whole"].free == 5
    [fault] = api.items("faults?open=true")
    assert api_of("researcher").post(f"faults/{fault['id']}/clear").status_code == 403
    assert api.post(f"faults/{fault['id']}/clear").json()["cleared_by"] == "operator"
    measure({"gpu02": [*map(card, range(3)), card(3, xid=48)]}, ago=-1)
    assert health_and_free(api) == ("ok", 4)


@pytest.mark.parametrize(
    ("name", "values", "events", "health"),
    [
        ("xid", [999], ["xid"], "warning"),
        ("xid", [79, 0], ["xid"], "fault"),
        ("xid_counts", [{}, {13: 1}, {13: 1}, {}, {13: 1}], ["xid", "xid"], "ok"),
        ("xid", [0, 31, *[None] * 4, 31], ["xid", "xid"], "ok"),
        ("xid_counts", [{13: 1}, None, {13: 1}], ["xid"], "ok"),
        ("xid_counts", [{13: 1}, *[None] * 4, {13: 1}], ["xid", "xid"], "ok"),
        ("xid_counts", [{94: 1}, {94: 2}], ["xid"], "warning"),
        ("xid_counts", [{94: 1}, *[{}] * 21, {94: 1}], ["xid", "xid"], "warning"),
        ("ecc_uncorrected", [0, 2, 3], ["ecc_uncorrected"], "fault"),
        ("ecc_uncorrected", [2, None], ["ecc_uncorrected"], "fault"),
        ("ecc_uncorrected", [2, 0], ["ecc_uncorrected"], "ok"),
        ("ecc_corrected", [5, 9000], [], "ok"),
        ("remap_failed", [True, True], ["remap_failed"], "fault"),
        ("remap_pending", [True], ["remap_pending"], "warning"),
        ("remapped_rows", [4, 4, 5], ["remapped_rows"], "ok"),
        ("retired_pages", [10, 11], ["retired_pages"], "fault"),
        ("throttle", [0x1, 0x4], [], "ok"),
        ("throttle", [0x20, 0, 0x20, 0], ["thermal"], "warning"),
        ("throttle", [0x20, *[0] * 21], ["thermal"], "ok"),
        ("throttle", [0x40] * 6, ["slowdown", "repeated_slowdown"], "fault"),
        ("xid", [None], [], "unknown"),
    ],
)
def test_signals(name, values, events, health, readings, api):
    assert [kind for kind, *_ in readings(name, *values)] == events
    assert health_and_free(api) == (health, 3 if health == "fault" else 4)


def test_what_is_not_collected_says_so(readings, api, browse):
    readings("xid", 0)
    assert api.items("gpus?node=gpu02")[3]["not_collected"] == ["ECC errors", "row remaps", "throttling"]
    assert "Not collected: XID errors, ECC" in browse("viewer").get(f"/nodes/{api.node('gpu02')['id']}/").text


def test_a_gpu_that_vanishes_is_a_fault_until_it_returns(measure, api):
    measure({"gpu02": map(card, range(4))}, ago=60)
    measure({"gpu02": map(card, range(3))}, ago=30)
    assert health_and_free(api) == ("fault", 3) and api.items("faults")[0]["meaning"] == "The GPU has vanished"
    measure({"gpu02": map(card, range(4))})
    assert (api.items("faults?open=true"), api.node("gpu02")["gpus_free"]) == ([], 4)


def test_when_indices_shift_the_right_card_is_missed_and_no_slot_is_trusted(measure, api):
    measure({"gpu02": map(card, range(4))}, ago=30)
    measure({"gpu02": [card(0), card(1, uuid="GPU-2"), card(2, uuid="GPU-3")]})
    assert ([fault["gpu_index"] for fault in api.items("faults")], api.node("gpu02")["gpus_free"]) == ([1], 0)


def test_a_swapped_card_is_no_fault_and_ends_the_old_ones(readings, measure, api):
    readings("xid", 64)
    measure({"gpu02": [*map(card, range(3)), card(3, uuid="GPU-new", xid=0)]}, ago=-1)
    assert health_and_free(api) == ("ok", 4) and Fault.objects.count() == 1


def test_a_dead_target_is_no_vanished_gpu(measure, api):
    measure({"gpu01": map(card, range(4)), "gpu02": [card(n, xid=0) for n in range(4)]}, ago=30)
    measure({"gpu01": map(card, range(4))}, failing=["gpu02"])
    assert (api.items("faults"), health_and_free(api)) == ([], ("unknown", 4))


def test_with_mig_a_fault_takes_every_slice_of_the_node(measure, api):
    measure({"gpu02": [card(0, None, mig=(MigSlice(id=1),), xid=48)]})
    assert api.node("gpu02")["gpus_free"] == 0


def test_a_fault_and_the_job_that_it_killed_name_each_other(slurm, poll, measure, api, browse):
    slurm.jobs.append(job(2, first=2))
    poll("jobs")
    measure({"gpu01": map(card, range(4))}, ago=30)
    slurm.jobs[0] = job(1, "FAILED", end_time=int(time.time()))
    poll("jobs")
    measure({"gpu01": [card(0, xid=79), *map(card, (1, 2, 3))]})
    page = browse("operator").get(f"/nodes/{api.node('gpu01')['id']}/")
    assert [row.item.native_id for row in page.context["faults"][0]["rows"]] == ["1"]
    health = page.text.partition('id="health"')[2].partition("</section>")[0]
    assert "/nodes/act/drain/" in health and "/jobs/act/rerun/" in health and "/stop/" not in health
    hers = browse("researcher", "alice").get(f"/nodes/{api.node('gpu01')['id']}/").text
    health = hers.partition('id="health"')[2].partition("</section>")[0]
    assert f"/jobs/{api.job(1)['id']}/menu/" in health and "Only its owner" not in health
    failed, bystander = (browse("viewer").get(f"/jobs/{api.job(number)['id']}/").text for number in (1, 2))
    assert "GPU fault on this node" in failed and "held that GPU" in failed and "held other GPUs" in bystander


def test_a_cleared_xid_stays_cleared_after_another_source_took_over(measure, api):
    measure({"gpu02": [card(0, xid=79)]}, ago=900)
    api.post(f"faults/{Fault.objects.get().pk}/clear")
    for ago in range(600, 300, -30):
        measure({"gpu02": [card(0)]}, ago=ago, name="spare")
    measure({"gpu02": [card(0, xid=79)]})
    assert api.items("faults?open=true") == []


def test_an_ecc_error_just_after_a_reset_is_a_new_fault(measure, api):
    measure({"gpu02": [card(0, ecc_uncorrected=5)]}, ago=30)
    api.post(f"faults/{Fault.objects.get().pk}/clear")
    measure({"gpu02": [card(0, ecc_uncorrected=1)]})
    assert [fault["code"] for fault in api.items("faults?open=true")] == [1]


def test_a_card_that_is_lost_as_another_source_takes_over_is_still_a_fault(measure, api):
    measure({"gpu02": [*map(card, range(3)), card(3, xid=79)]}, ago=300)
    measure({"gpu02": map(card, range(3))}, name="spare")
    assert health_and_free(api) == ("fault", 3)
    assert {fault["kind"] for fault in api.items("faults?open=true")} == {"xid", "missing"}


@pytest.mark.parametrize("uuids", [("GPU-3", None), (None, "GPU-3"), ("GPU-3", None, "GPU-3")])
def test_a_card_whose_uuid_comes_or_goes_keeps_its_fault(uuids, measure, api):
    for position, uuid in enumerate(uuids):
        measure({"gpu02": [*map(card, range(3)), card(3, uuid=uuid, xid=None if position else 48)]}, ago=60 - position)
    assert health_and_free(api) == ("fault", 3) and Fault.objects.count() == 1


def test_replacing_a_machines_only_card_ends_its_fault(measure, api):
    for ago, cards in [(60, [card(0)]), (30, []), (0, [card(0, uuid="GPU-new")])]:
        measure({"desk": cards}, ago=ago)
    assert [(fault["kind"], bool(fault["ended_at"])) for fault in api.items("faults")] == [("missing", True)]


def jobs_hit_and_page(api, browse, number=1):
    """The jobs that gpu01's newest fault names, and one job's page."""
    rows = browse("operator").get(f"/nodes/{api.node('gpu01')['id']}/").context["faults"][0]["rows"]
    return [row.item.native_id for row in rows], browse("viewer").get(f"/jobs/{api.job(number)['id']}/").text


def test_slow_polls_still_tie_a_fault_to_the_job_that_it_killed(slurm, poll, measure, api, browse):
    slurm.jobs[0] = job(1, "FAILED", end_time=int(time.time()))
    poll("jobs")
    measure({"gpu01": [card(0, xid=79), *map(card, (1, 2, 3))]}, ago=-280)
    Feed.objects.filter(name="metrics").update(interval=300)
    hit, page = jobs_hit_and_page(api, browse)
    assert hit == ["1"] and "GPU fault on this node" in page


def test_with_mig_a_slot_number_does_not_rule_a_job_out(slurm, poll, measure, api, browse):
    slurm.jobs = [job(2, gpus=1, first=3), *slurm.jobs]
    poll("jobs")
    measure({"gpu01": [card(0, None, mig=tuple(MigSlice(id=n) for n in range(4)), xid=48)]}, ago=-1)
    hit, page = jobs_hit_and_page(api, browse, 2)
    assert "2" in hit and "held other GPUs" not in page


def test_many_notices_do_not_push_a_fault_off_the_jobs_page(measure, api, browse):
    measure({"gpu01": [card(0, xid=48), *map(card, (1, 2, 3))]}, ago=-1)
    for count in range(2, 25):
        measure({"gpu01": [*map(card, range(3)), card(3, xid_counts={13: count})]}, ago=-count)
    assert "GPU fault on this node" in jobs_hit_and_page(api, browse)[1]


def test_readings_go_stale_at_once_when_every_target_fails(provider, measure, poll, api):
    measure({"gpu01": [card(0, xid=0)]})
    assert (api.items("gpus")[0]["stale"], api.items("gpus")[0]["health"]) == (False, "ok")
    poll("metrics")
    assert (api.items("gpus")[0]["stale"], api.items("gpus")[0]["health"]) == (True, "unknown")


def test_a_node_says_so_when_its_readings_lack_a_gpu_from_the_first(provider, measure, api, browse):
    measure({"gpu01": [card(index) for index in range(3)], "gpu02": [card(index) for index in range(4)]})
    pages = [browse("viewer").get(f"/nodes/{api.node(name)['id']}/").text for name in ("gpu01", "gpu02")]
    assert ["Its readings show 3 of the 4 GPUs" in pages[0], "Its readings show" in pages[1]] == [True, False]
