from fleet.providers.reports import HostReading, JobReading
from tests.support.readings import card
from tests.support.scripted import ago, batch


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
    charts = browse("viewer").get(f"/jobs/{job['id']}/").context["use"]["history"]["charts"]
    drawn = {chart.title: {value for value in chart.lines[0].means if value is not None} for chart in charts}
    assert (drawn["CPU"], drawn["Memory"], 0 in drawn["GPU use"]) == ({50}, {25}, False)
    assert api.items("nodes") == api.items("gpus") == []
