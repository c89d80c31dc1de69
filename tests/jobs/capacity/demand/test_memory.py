"""The spread of peak GPU memory."""

import pytest

from dashboard import tasks
from jobs.capacity.demand.report import demand_report
from jobs.capacity.scope import Keys
from jobs.models import Attempt, GpuUse
from jobs.usage.models import DemandTotal, UsageRun
from tests.jobs.capacity.demand.helpers import march, measure
from tests.jobs.usage.helpers import past, running


def spreads(**scope):
    return {spread.model: spread for spread in demand_report(Keys(march(**scope)), "site").memory}


@pytest.mark.both_databases
def test_a_job_needs_the_smallest_card_that_holds_its_fullest_gpu(store):
    for name, peaks in {"1": [1000, 20_000], "2": [22_000], "3": [23_500], "4": [81_000]}.items():
        store(past(name, gpus=len(peaks), gpu_model="h100"))
        measure(name, *peaks)
    store(past("5", gpu_model="h100", gpus=4), running("6", gpu_model="h100"))
    measure("6", 100)
    spread = spreads()["H100"]
    # A 24 GB card offers 23,034 MiB, and an 80 GB one more than 80 decimal GB.
    assert (spread.card_gb, spread.bands) == ([80], [(24, 2, 6), (32, 1, 2), (80, 1, 2)])
    assert (spread.telling_size, spread.fitting(24), spread.fitting(16)) == (24, (60, 50), (0, 0))
    assert (spread.unmeasured_jobs, spread.unmeasured_gpu_hours) == (1, 8)


def test_only_the_time_with_readings_counts_as_measured_and_it_falls_on_its_days(store):
    store(past(start="2024-03-10 22:00", end="2024-03-11 02:00"))
    measure("1", 5000, seconds=3600)
    spread = spreads(first=11)["A100"]
    assert (spread.bands, spread.unmeasured_gpu_hours, spread.unmeasured_jobs) == ([(8, 1, 0.5)], 1.5, 0)


def test_slices_and_shared_cards_are_left_out(store):
    store(past("1"), past("2", gpu_model="a100_3g.20gb"))
    measure("1", 5000, shared=True)
    measure("2", 5000, part=1)
    spread = spreads()["A100"]
    assert (spread.bands, spread.shared_jobs, spread.telling_size) == ([], 2, None)
    assert spread.shared_gpu_hours == pytest.approx(2 + 6 / 7)


def test_cards_of_two_sizes_are_told_by_their_readings(store):
    store(past("1"), past("2"))
    measure("1", 40_500, mem_total_mib=40_960)
    measure("2", 40_500, mem_total_mib=81_920)
    assert spreads()["A100"][1:3] == ([40, 80], [(40, 1, 2), (48, 1, 2)])


def test_an_upgrade_takes_the_peaks_of_stored_jobs_and_they_outlive_those(store):
    store(past())
    measure("1", 5000)
    UsageRun.objects.update(peak_mib=None, card_mib=None, peak_shared=None, asked=None, tallied=None)
    DemandTotal.objects.all().delete()
    assert spreads()["A100"].bands == [(8, 1, 2)]
    tasks.prune()
    assert (Attempt.objects.count(), GpuUse.objects.count(), spreads()["A100"].bands) == (0, 0, [(8, 1, 2)])
