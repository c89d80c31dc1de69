import time
from datetime import timedelta

import pytest
from django.utils import timezone

from dashboard.tasks import prune
from fleet.models import Chunk, Feed, Series
from fleet.providers.reports import HostReading, JobReading, MigSlice
from jobs.models import GpuUse
from tests.support.fake_slurm import job
from tests.support.ports import free_port
from tests.support.readings import card, store_readings
from tests.support.scripted import ago, batch


@pytest.fixture
def running(provider, slurm, poll):
    """Replaces the cluster's jobs with ones that began an hour ago."""

    def run(*jobs):
        slurm.jobs = [item | {"submit_time": 1_700_000_000, "start_time": int(time.time()) - 3600} for item in jobs]
        poll("jobs")

    run(job(5))
    return run


@pytest.fixture
def watch(running, measure):
    """Polls of gpu01, 60 s apart and ending now. None is a poll in which its target was dead."""

    def run(*polls):
        for position, cards in enumerate(polls, start=1):
            measure({"gpu01": cards} if cards else {"gpu02": [card(0)]}, ago=60 * (len(polls) - position))

    return run


@pytest.fixture
def seen(api, browse):
    def look(native_id=5):
        context = browse("viewer").get(f"/jobs/{api.job(native_id)['id']}/").context
        use = context["use"] | {"history": context["history"]}
        use["said"] = " ".join(remark.finding for remark in use["remarks"])
        use["idle"] = browse("viewer").get("/").context["idle"]
        use["links"] = [(summary.index, summary.link) for summary, _ in use["gpus"]]
        return use

    return look


def at(*utils, **fields):
    return [card(index, util, **fields) for index, util in enumerate(utils)]


@pytest.mark.both_databases
def test_the_summary_adds_up_and_outlives_the_samples(watch, running, api):
    watch(*[at(80, 0, 55, 55)] * 7)
    running(job(5, "COMPLETED", end_time=int(time.time())))
    Chunk.objects.all().delete()
    Series.objects.update(pending=b"")
    wanted = {
        "mean_util_pct": 40,
        "peak_mem_mib": 61_440,
        "energy_kwh": 0.06,
        "idle_gpu_hours": 0.1,
        "measured_pct": 10,
    }
    assert api.job(5)["gpu_use"] == pytest.approx(wanted, rel=0.05)


@pytest.mark.parametrize(
    ("cards", "said"),
    [
        (at(90, 92), "Its GPUs are at work: 91%"),
        (at(0, 0), "Both its GPUs are idle."),
        (at(90, 0), "It uses 1 of its 2 GPUs. Idle: GPU 1 of gpu01."),
        (at(90, 30), "GPU 1 of gpu01 lags the rest: 30% against 90%."),
        (at(10, 12), "Low use: 11%"),
        (at(90, 90, throttle=0x20), "Slowed by throttling"),
        (at(90, None), "There is no current reading of 1 of its 2 GPUs."),
    ],
)
@pytest.mark.usefixtures("two_samples_suffice")
def test_verdicts(cards, said, watch, seen):
    watch(cards, cards)
    assert seen()["said"].startswith(said)


@pytest.mark.parametrize(("used", "fits"), [(8000.0, True), (14_000.0, False)])
@pytest.mark.both_databases
@pytest.mark.usefixtures("two_samples_suffice")
def test_a_smaller_card_is_suggested_only_if_the_fleet_has_one_that_fits(used, fits, watch, measure, seen):
    measure({"small": [card(0, model="Tesla T4", mem_total_mib=15_360.0)]}, ago=900)
    watch(*[at(90, 90, mem_used_mib=used)] * 2)
    assert ("would fit a smaller card" in seen()["said"]) == fits


def test_the_overview_names_idle_holders_and_the_cost(watch, seen):
    watch(at(90, 90, 0, 0), *[at(0, 0, 0, 0)] * 13)
    idle = seen()["idle"]
    assert (idle["gpus"], idle["hours"]) == (2, pytest.approx(0.4, rel=0.05))
    assert [(row["job"].native_id, row["nodes"]) for row in idle["rows"]] == [("5", ["gpu01"])]


@pytest.mark.parametrize(("polls", "listed"), [(4, 0), (7, 1)])
def test_a_job_that_has_just_started_is_no_idle_holder_yet(polls, listed, watch, seen, browse):
    watch(*[at(0, 0)] * polls)
    idle = seen()["idle"]
    assert (len(idle["rows"]), idle["gpus"]) == (listed, 2 * listed)
    assert browse("viewer").get("/jobs/").text.count(">2 idle<") == listed


def test_a_pause_between_steps_is_not_idleness(watch, seen):
    watch(at(90, 90), at(0, 0), at(0, 0))
    assert seen()["idle"]["gpus"] == 0


@pytest.mark.parametrize("gap", [None, at(None, None)], ids=["dead target", "no value"])
def test_missing_samples_are_never_idleness(gap, watch, seen):
    watch(at(90, 90), at(0, 0), *[gap] * 12, at(0, 0))
    use = seen()
    assert use["idle"]["gpus"] == 0 and use["totals"].idle_gpu_hours < 0.08


def test_idleness_is_not_claimed_once_readings_stop(running, measure, seen):
    measure({"gpu01": at(0, 0)}, ago=600)
    use = seen()
    assert (use["idle"]["gpus"], use["said"]) == (0, "There is no current reading of its GPUs.")


@pytest.mark.both_databases
def test_a_summary_lapses_without_readings_and_counts_again_with_the_next(running, measure):
    def lapsed_and_current():
        prune()
        return GpuUse.objects.get().lapsed, GpuUse.objects.current().count()

    measure({"gpu01": at(0, 0)}, ago=600)
    assert lapsed_and_current() == (True, 0)
    measure({"gpu01": at(0, 0)})
    assert lapsed_and_current() == (False, 1)


def test_a_suspended_job_is_never_idle(running, watch, seen):
    running(job(5, "SUSPENDED"))
    watch(at(0, 0), at(0, 0))
    assert (seen()["idle"]["gpus"], GpuUse.objects.count()) == (0, 0)


def test_readings_do_not_go_to_jobs_of_a_stale_scheduler(running, watch):
    Feed.objects.filter(name="jobs").update(failures=1)
    watch(at(0, 0))
    assert not GpuUse.objects.exists()


@pytest.mark.both_databases
def test_the_index_is_marked_as_assumed_and_a_label_overrules_it(running, measure, seen):
    running(job(5), job(6, first=2))
    measure({"gpu01": at(1, 2, 3, 4, workloads=("some/pod",))}, ago=30)
    assert seen()["assumed"] and seen()["links"] == [(0, "index"), (1, "index")]
    measure({"GPU01.cluster.example": [card(n, workloads=("6" if n < 2 else "5",)) for n in range(4)]})
    assert not seen()["assumed"] and seen()["links"] == [(2, "label"), (3, "label")]


def test_a_whole_node_needs_no_assumption(running, watch, seen):
    running(job(5, gpus=4))
    watch(at(9, 9, 9, 9))
    assert {link for _, link in seen()["links"]} == {"node"}


def test_oddity_7_mig_slices_go_by_label_and_the_card_is_not_idle(running, watch, seen, api):
    running(job(5, gpus=1), job(6, gpus=1, first=1), job(7, gpus=1, first=2))
    slices = (MigSlice(id=1, util_pct=90.0, workloads=("5",)), MigSlice(id=2, util_pct=0.0, workloads=("6",)))
    watch(*[[card(0, None, mig=slices, workloads=("5", "6"))]] * 7)
    assert [row["job"].native_id for row in seen()["idle"]["rows"]] == ["6"]
    assert (api.job(5)["gpu_use"]["mean_util_pct"], api.job(7)["gpu_use"]) == (pytest.approx(90), None)


def test_a_jobs_chart_shows_only_its_own_gpus_and_time(running, measure, seen):
    measure({"gpu01": at(11, 11, 11)}, ago=3700)
    measure({"gpu01": at(70, 80, 99)})
    lines = seen()["history"]["charts"][0].lines
    assert [(line.label, set(line.means) - {None}) for line in lines] == [("GPU 0", {70}), ("GPU 1", {80})]


def test_a_prometheus_that_scrapes_every_two_minutes_measures_jobs(running, add_provider, api):
    source = add_provider({"url": f"http://127.0.0.1:{free_port()}", "site": "hpc"}, "slow", "prometheus")
    for seconds in (350, 230, 110):
        store_readings(source, {"gpu01": at(80, 60)}, timezone.now() - timedelta(seconds=seconds))
    assert api.job(5)["gpu_use"]["mean_util_pct"] == pytest.approx(70)
    assert not api.items("gpus?node=gpu01")[0]["stale"]


@pytest.mark.usefixtures("two_samples_suffice")
def test_a_gpu_with_no_current_reading_is_not_said_to_be_in_use(watch, seen):
    watch(*[at(90, 0)] * 2, at(None, 0))
    assert seen()["said"].startswith("1 of its 2 GPUs is idle: GPU 1 of gpu01.")


@pytest.mark.usefixtures("two_samples_suffice")
def test_gpus_are_not_said_to_be_at_work_once_readings_stop(watch, seen):
    watch(*[at(90, 90)] * 2, at(None, None))
    assert seen()["said"] == "There is no current reading of its GPUs."


@pytest.mark.parametrize(
    ("polls", "said"),
    [
        ([at(0, 0)], "Too few readings"),
        ([at(0, 0)] * 10, "It never used a GPU"),
        ([at(90, 90)] * 10, "Its GPUs were at work"),
    ],
)
def test_verdicts_on_a_job_that_has_ended(polls, said, watch, running, seen):
    watch(*polls)
    running(job(5, "COMPLETED", end_time=int(time.time())))
    assert seen()["said"].startswith(said)


def test_a_card_labelled_for_another_job_is_not_assumed_to_be_this_ones(watch):
    watch([card(0, workloads=("77",)), card(1), card(2), card(3)])
    assert [summary.index for summary in GpuUse.objects.get().summaries] == [1]


def test_a_platforms_readings_of_a_job_count_once_and_only_within_its_run(script, poll, api, browse):
    host = HostReading(cpu_pct=50, mem_total_mib=100, mem_available_mib=75)
    readings = [
        JobReading(native_id="b1", at=ago(seconds), gpus=(card(0, util),), host=host)
        for seconds, util in ((900, 0), (180, 80), (120, 80), (60, 40))
    ]
    script.jobs = [batch()]
    for script.readings in (readings[:3], readings, readings):
        poll()
    job = api.job("b1")
    assert round(job["gpu_use"]["mean_util_pct"]) == 60
    assert round(job["gpu_use"]["energy_kwh"], 3) == 0.01
    charts = browse("viewer").get(f"/jobs/{job['id']}/").context["history"]["charts"]
    drawn = {chart.title: {value for value in chart.lines[0].means if value is not None} for chart in charts}
    assert (drawn["CPU"], drawn["Memory"], 0 in drawn["GPU use"]) == ({50}, {25}, False)
    assert api.items("nodes") == api.items("gpus") == []


def test_a_job_is_called_idle_nowhere_until_it_has_had_five_minutes(running, measure, seen, browse):
    def said():
        client = browse("viewer")
        return seen()["said"], "2 idle" in client.get("/jobs/").text, GpuUse.objects.get().idle_gpus

    for seconds in (315, 255, 195, 135, 75, 45):
        measure({"gpu01": at(0, 0)}, ago=seconds)
    assert said() == ("It has not used its GPUs yet.", False, 0)
    measure({"gpu01": at(0, 0)})
    assert said() == ("Both its GPUs are idle.", True, 2)
