from contextlib import closing

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.errors import ProviderError
from fleet.providers.lightning import logs
from jobs.models import Job
from tests.standins.lightning import ago, error
from tests.support.loopback import LoopbackServer, send


@pytest.fixture
def tail(cloud, poll):
    poll("jobs")

    def read(job_id, part="", max_bytes=10_000):
        cloud.requests.clear()
        return online_adapter(cloud.provider, 20).read_log(
            Job.objects.get(native_id=job_id).as_report(), part, max_bytes
        )

    return read


def test_a_short_log_is_whole(tail):
    log = tail("job_train")
    assert (log.text, log.cut) == ("HF_TOKEN is [hidden]\nepoch 2 loss 0.91\n", False)


@pytest.mark.parametrize(("quiet_for", "spacing", "most_calls"), [(0, 2, 4), (1800, 0.1, 35), (1800, 0, 60)])
def test_a_long_log_gives_its_end(cloud, tail, monkeypatch, quiet_for, spacing, most_calls):
    monkeypatch.setattr(logs, "PAGE_LINES", 100)
    monkeypatch.setattr(logs, "PAGES_PER_WINDOW", 3)
    cloud.logs["job_train"] = [(ago(seconds=quiet_for + (999 - n) * spacing), f"step {n}") for n in range(1000)]
    log = tail("job_train", max_bytes=180)
    assert log.cut
    assert log.text == "".join(f"step {n}\n" for n in range(980, 1000))
    assert len(cloud.requests) <= most_calls


@pytest.mark.parametrize("quiet_for", [0, 55, 59, 595, 1795, 1799, 3595])
def test_a_flood_that_ends_just_inside_a_window_still_fills_the_tail(cloud, tail, monkeypatch, quiet_for):
    monkeypatch.setattr(logs, "PAGE_LINES", 100)
    monkeypatch.setattr(logs, "PAGES_PER_WINDOW", 3)
    flood = [(ago(seconds=quiet_for + 10 + (998 - n) * 0.01), f"step {n}") for n in range(999)]
    cloud.logs["job_train"] = [*flood, (ago(seconds=quiet_for), "step 999")]
    assert tail("job_train", max_bytes=180).text == "".join(f"step {n}\n" for n in range(980, 1000))


def test_a_cut_leaves_no_half_of_a_secret(cloud, tail):
    cloud.logs["job_train"] = [(ago(), "the key is PLANTED-hf-token")]
    assert tail("job_train", max_bytes=12).text == "is [hidden]\n"


def test_no_log_is_shown_without_the_values_to_redact(cloud, tail):
    cloud.fault = lambda request: error(404, "gone") if request.path.endswith("/jobs/job_train") else None
    with pytest.raises(ProviderError, match="no longer has the job"):
        tail("job_train")


def test_each_machine_has_a_log_and_no_other_job_can_be_named(cloud, tail):
    cloud.logs |= {f"mmt_big_{rank}": [(ago(), f"rank {rank}")] for rank in (0, 1)}
    log = tail("mmt_big", "big-1")
    assert (log.text, log.part, log.parts) == ("rank 1\n", "big-1", ("big-0", "big-1"))
    assert tail("mmt_big", "job_train").text == "rank 0\n"


def test_a_saved_log_is_fetched_without_the_credentials(cloud, tail):
    seen = []

    def respond(handler):
        seen.append(handler.headers.get("Authorization"))
        send(handler, 200, b"first PLANTED-hf-token\nlast\n")

    assert tail("job_done").text == ""  # not uploaded yet
    with closing(LoopbackServer(respond)) as bucket:
        cloud.log_files["job_done"] = f"{bucket.url}/log?signature=1"
        assert tail("job_done").text == "first [hidden]\nlast\n"
        cut = tail("job_done", max_bytes=15)
    assert (cut.text, cut.cut, seen) == ("last\n", True, [None, None])
    cloud.log_files["job_done"] = "not-an-address"
    with pytest.raises(ProviderError, match="not safe to open"):
        tail("job_done")
