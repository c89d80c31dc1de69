from datetime import date
from decimal import Decimal

import pytest
from pytest import approx

from fleet import deletion
from fleet.metrics import history
from fleet.metrics.frames import machine_frame
from fleet.models import Chunk, Series
from jobs.capacity import metering, tasks
from jobs.capacity.models import Tariff
from jobs.capacity.report import report
from jobs.usage import ledger
from jobs.usage.figures import HOUR, KWH
from jobs.usage.models import UsageRun
from tests.jobs.capacity.helpers import days, job, list_jobs, steady
from tests.support.node_polls import at, node
from tests.support.readings import card, store_readings

pytestmark = pytest.mark.both_databases


@pytest.fixture
def exporter(hpc, add_provider):
    """Node n1 has two A100s, and n2 two H100s."""
    steady(hpc, node(models=("a100",) * 2), node(name="n2", models=("h100",) * 2))
    added = add_provider({"targets": ["http://127.0.0.1:9/metrics"], "site": "hpc"}, "gpus", "exporter")
    store_readings(added, {name: [card(0, power_w=None), card(1, power_w=None)] for name in ("n1", "n2")}, at(100))
    return added


def draw(name, since, until, *watts):
    """A reading every five minutes."""
    frame = machine_frame([card(index, power_w=each) for index, each in enumerate(watts)], None)
    times = range(int(at(since).timestamp()), int(at(until).timestamp()), 300)
    history.record({Series.objects.get(machine__name=name): dict.fromkeys(times, frame)})


def energy(*period, by="model", **names):
    tasks.add_up_energy()
    return report(days(*period, **names), by).energy


def test_idle_cards_count_and_hours_with_no_reading_are_stated(exporter):
    draw("n1", 0, 23.5, 300, 50)
    draw("n2", 0, 24, 700, None)
    found = energy(1, 1)
    assert (found.total.energy_kwh, found.total.metered_gpu_hours) == approx((0.35 * 23.5 + 0.7 * 24, 71))
    assert {key: own.unmetered_gpu_hours for key, own in found.lines} == approx({"A100": 1, "H100": 24})
    assert (found.total.facility_kwh, found.total.co2_kg, found.total.cost) == (None, None, {})
    assert energy(1, 1, model="H100").total.energy_kwh == approx(16.8)
    assert (energy(2, 2).total.energy_kwh, energy(2, 2).total.unmetered_gpu_hours) == (None, approx(96))


def test_today_counts_up_to_the_last_hour_that_was_added_up(exporter):
    draw("n1", 96, 100, 100, 100)
    found = energy(5, 5, model="A100")
    assert (found.until, found.total.energy_kwh, found.total.unmetered_gpu_hours) == (at(99), approx(0.6), 0)


def test_it_is_divided_only_where_it_is_known_what_jobs_drew(hpc, exporter):
    draw("n1", 0, 48, 300, 50)
    list_jobs(hpc, job(1, 0, 24, n1=1), job(2, 24, 48, n1=1))

    def meter(run):
        run.measured = run.metered = 24 * HOUR
        run.energy = round(7.2 * KWH)

    ledger.amend([UsageRun.objects.get(native_id="1").pk], meter)
    found = energy(1, 2).total
    assert (found.job_kwh, found.idle_kwh, found.undivided_kwh) == approx((7.2, 1.2, 8.4))
    assert (energy(2, 2).total.job_kwh, energy(2, 2).total.idle_kwh) == (None, None)


def test_sums_outlive_their_readings_and_fit_a_new_time_zone(exporter, settings):
    draw("n1", 0, 24, 500, 500)
    assert energy(1, 1).total.energy_kwh == approx(24)
    Chunk.objects.all().delete()
    settings.TIME_ZONE = "Asia/Kolkata"
    assert [energy(day, day).total.energy_kwh for day in (1, 2)] == approx([18.5, 5.5])


def test_hourly_means_stand_in_where_the_finer_ones_are_pruned(exporter):
    draw("n1", 0, 24, 500, 500)
    Chunk.objects.filter(step=300, start__lt=at(12).timestamp()).delete()
    assert energy(1, 1).total.energy_kwh == approx(24)


def test_history_that_comes_late_is_added_once(exporter):
    draw("n1", 24, 48, 500, 500)
    assert energy().total.energy_kwh == approx(24)
    draw("n1", 0, 24, 250, 250)
    assert energy().total.energy_kwh == approx(36)


def test_a_run_that_history_overtakes_is_done_again(exporter, monkeypatch):
    draw("n1", 0, 12, 500, 500)
    add_up, late = metering._add_up, [lambda: draw("n2", 0, 12, 500, 500)]

    def overtaken(*arguments):
        found = add_up(*arguments)
        late and late.pop()()
        return found

    monkeypatch.setattr(metering, "_add_up", overtaken)
    assert energy().total.energy_kwh == approx(24)


def test_the_sums_pass_to_the_exporter_when_the_scheduler_is_deleted(hpc, exporter):
    draw("n1", 0, 24, 500, 500)
    assert energy().total.energy_kwh == approx(24)
    deletion.delete_provider(hpc)
    assert energy().total.energy_kwh == approx(24)


def test_each_day_has_the_tariff_of_its_time(exporter):
    draw("n1", 0, 72, 500, 500)
    Tariff.objects.create(site="hpc", since=date(2026, 3, 2), per_kwh=Decimal("0.25"), currency="EUR")
    Tariff.objects.create(site="hpc", since=date(2026, 3, 3), per_kwh=1, currency="CHF", pue=2, co2_g_per_kwh=100)
    Tariff.objects.create(site="other", since=date(2026, 3, 1), pue=5)
    found = energy(by="site")
    assert (found.total.cost, found.total.unpriced_kwh) == ({"CHF": approx(48), "EUR": approx(6)}, approx(24))
    assert (found.total.facility_kwh, found.total.kwh_without_pue) == approx((48, 48))
    assert (found.total.co2_kg, found.total.kwh_without_co2) == approx((4.8, 48))
    assert [it.since.day for it in found.tariffs] == [2, 3]


def test_a_worker_with_nothing_new_makes_one_query(exporter, django_assert_num_queries):
    tasks.add_up_energy()
    with django_assert_num_queries(1):
        tasks.add_up_energy()


def test_cards_are_not_idle_while_jobs_of_no_known_model_may_have_held_them(hpc, exporter):
    draw("n1", 0, 24, 300, 300)
    list_jobs(hpc, job(1, 0, 24, model="", gpus=2))
    found = energy(1, 1, model="A100").total
    assert (found.energy_kwh, found.idle_kwh) == (approx(14.4), None)


def test_deleting_another_sites_only_provider_leaves_the_sums_alone(exporter, add_provider):
    far = add_provider({"targets": ["http://127.0.0.1:10/metrics"], "site": "far"}, "far", "exporter")
    store_readings(far, {"n9": [card(0, power_w=None)]}, at(100))
    draw("n1", 0, 24, 500, 500)
    draw("n9", 0, 24, 1000)
    assert energy().total.energy_kwh == approx(48)
    deletion.delete_provider(far)
    assert report(days(), "model").energy.total.energy_kwh == approx(24)
