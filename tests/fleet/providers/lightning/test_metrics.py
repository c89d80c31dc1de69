import pytest

from fleet.providers.lightning import schemas
from jobs.models import Job
from tests.fleet.providers.lightning.helpers import pick, readings
from tests.standins.lightning import error


def test_each_gpu_is_read_and_a_failing_node_stops_no_other(cloud, poll, api):
    cloud.fault = lambda request: error(500, "boom") if request.path.endswith("gpu-node-2") else None
    poll("nodes", "metrics")
    assert readings(api) == [(97, 61_200, 81_500, 71, 640), (0, 0, 81_500, 33, 70)]
    assert readings(api, "gpu-node-2") == [(None,) * 5] * 2
    assert "gpu-node-2" in cloud.feed("metrics").notices[0]


def test_figures_of_an_unsettled_scale_stay_unknown(cloud, poll, api):
    other = {"perGpuUtil": {"0": 0.97, "1": 0}, "perGpuMemUsed": {"0": 60, "1": 0}, "perGpuMemFree": {"0": 20, "1": 80}}
    cloud.node_use = {name: sample | other for name, sample in cloud.node_use.items()}
    poll("nodes", "metrics")
    assert readings(api) == [(None, None, None, 71, 640), (0, None, None, 33, 70)]


def test_units_are_taken_only_from_values_that_settle_them():
    assert schemas.card_memory(2**30, 81_559 * 2**20) == (1024, 81_559)
    assert [schemas.card_memory(1, round(size * 1.048576)) for size in schemas.CARD_MIB] == [
        (None, None)
    ] * 9  # megabytes
    assert (schemas.watts(300), schemas.watts(300_000)) == (300, None)
    assert (schemas.quantity_mib("2Gi"), schemas.quantity_mib("2048")) == (2048, None)


@pytest.mark.parametrize("key", ["id", "name"])
def test_gpu_use_whatever_the_series_are_keyed_by(cloud, poll, api, key):
    cloud.metrics_key = lambda job: job[key]
    cloud.use["mmt_big_1"]["gpu"] = [{"utilisation": 12, "memoryUsed": 30, "memoryTotal": 80}] * 8
    poll("jobs")
    poll("jobs_metrics")
    assert pick(api.job("job_train")["gpu_use"], "mean_util_pct", "peak_mem_mib") == (88, 20_000)
    assert len(Job.objects.get(native_id="mmt_big").attempts.get().gpu_use.summaries) == 16
    assert api.job("mmt_big")["gpu_use"]["mean_util_pct"] == pytest.approx(50)
    assert api.job("job_wait")["gpu_use"] is None
