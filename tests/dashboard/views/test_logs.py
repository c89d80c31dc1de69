import pytest

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.reports import JobState, LogTail
from fleet.providers.utils.text import screen_lines
from jobs import logs
from jobs.logs import cached_tails
from tests.support.scripted import ago, batch
from tests.support.web import words


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[1;31merror\x1b[0m: x\n", ["error: x"]),
        ("one\r\ntwo\r\n", ["one", "two"]),
        ("\r 10%|#  |\r 50%|## |\r100%|###|\ndone", ["100%|###|", "done"]),
        ("epoch 1\r\x1b[K", ["epoch 1"]),
        ("1/9\b\b\b2/9\b\b\b", ["2/9"]),
        ("\x1b]0;title\x07a\tb\0\u202ec\n\nd", ["a\tbc", "", "d"]),
        ("", []),
    ],
)
def test_terminal_output_reads_cleanly(written, shown):
    assert screen_lines(written) == shown


@pytest.fixture
def address(script, poll, api):
    script.jobs, script.log = [batch()], LogTail(text="loss 1.0\n<script>Loss</script> 0.5\nsaved\n")
    poll()
    return f"/jobs/{api.job('b1')['id']}/log/"


def test_search_download_and_one_fetch_for_many_readers(script, address, browse, api):
    alice = browse("researcher", "alice")
    found = alice.get(address + "?q=LOSS")
    assert "loss 1.0 <script>Loss</script> 0.5 2 lines of 3." in words(found)
    assert "<script>Loss" not in found.text
    assert api.get(address.strip("/"))["text"] == script.log.text
    assert len(script.calls) == 1
    download = alice.get(address + "?download=1&q=saved")
    assert (download.text, download["Content-Type"]) == (script.log.text, "text/plain; charset=utf-8")
    assert "attachment" in download["Content-Disposition"]


def test_others_get_neither_the_log_nor_a_fetch(script, address, browse):
    bob = browse("researcher", "bob")
    assert [bob.get(address + query).status_code for query in ("", "?download=1")] == [403, 403]
    assert "Log Only its owner and operators" in words(bob.get(address.removesuffix("log/")))
    assert script.calls == []


def test_a_huge_log_is_cut_and_says_so(script, address, browse):
    script.log = LogTail(text="x" * 99 + "\n" + ("y" * 1023 + "\n") * (logs.DOWNLOAD_BYTES // 1024))
    operator = browse("operator")
    assert "256 lines. The log is cut" in words(operator.get(address))
    assert operator.get(address + "?download=1").text.startswith("[Cut by gpudeck")


def test_following_sends_only_changes_and_reads_nothing_once_the_job_has_ended(script, address, browse, poll):
    operator = browse("operator")
    headers = {"HX-Request": "true", "HX-Target": "div#log-text", "HX-Source": "div#log-text"}
    headers["X-Log-Version"] = operator.get(address, headers=headers)["X-Log-Version"]
    assert operator.get(address, headers=headers).status_code == 204
    script.jobs[0].state, script.log = JobState.SUCCEEDED, LogTail(text="the last words")
    poll()
    last = operator.get(address, headers=headers)
    assert "the last words" in last.text
    headers["X-Log-Version"] = last["X-Log-Version"]
    cached_tails.clear()
    script.calls.clear()
    assert (operator.get(address, headers=headers).status_code, script.calls) == (204, [])
    script.jobs, script.log = [batch(attempt="2", submitted_at=ago(0), restarts=1)], LogTail(text="once more")
    poll()
    assert "once more" in operator.get(address, headers=headers).text


def test_a_failure_names_its_cause(script, address, browse):
    script.log = ProviderError(Cause.NOT_FOUND, "The pod is gone.")
    assert "The log could not be read. The pod is gone." in words(browse("operator").get(address + "?download=1"))
