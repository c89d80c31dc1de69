from fleet.polling.engine import online_adapter
from jobs.models import Job
from tests.fleet.providers.nosana.helpers import pk
from tests.standins.nosana import operation
from tests.support.web import words


def test_logs_by_operation_and_cut_after_redaction(nosana, poll, browse):
    nosana.end("running", operation(1, "train", lines=["a", "b PLANTED-env-value\n"]), operation(0, "upload"))
    poll("jobs")
    client, address = browse("operator"), f"/jobs/{pk('running')}/log/"
    assert client.get(f"{address}?download").content.decode().strip() == "a\nb [hidden]"
    assert "step 1 token is [hidden] serving at [hidden]" in words(client.get(f"{address}?part=upload"))
    tail = online_adapter(nosana.provider, 5).read_log(
        Job.objects.get(native_id="running").as_report(), "../nonsense", 6
    )
    assert (tail.text, tail.cut, tail.part, tail.parts) == ("dden]\n", True, "train", ("train", "upload"))
