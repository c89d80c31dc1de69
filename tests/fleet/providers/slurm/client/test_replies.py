"""A reply that is decoded while it arrives gives the same records as when it is decoded whole."""

import json

import pytest

from fleet.polling.engine import online_adapter
from fleet.providers.errors import ProviderError
from fleet.providers.slurm import schemas
from fleet.providers.slurm.client import replies
from fleet.providers.slurm.client.replies import ListReader
from tests.support.fake_slurm import job

JOBS = [job(number) for number in range(1, 41)]
LOOK_ALIKES = [{"job_id": 900 + number, "job_state": "RUNNING"} for number in range(120)]


def reply(jobs=JOBS, before=(), indent=None, **after):
    return json.dumps({**dict(before), "jobs": jobs, **after}, indent=indent).encode()


def with_one(**fields):
    return reply([*JOBS[:20], JOBS[20] | fields, *JOBS[21:]])


def outcome(read):
    try:
        return read()
    except ProviderError as error:
        return error.cause, str(error)


def at_once(whole):
    return ListReader("jobs", schemas.Job).finish(bytearray(whole))


def in_chunks(whole, size):
    """The outcome, and how many bytes were left to read at the end."""
    reader, body = ListReader("jobs", schemas.Job), bytearray()
    for start in range(0, len(whole), size):
        body += whole[start : start + size]
        reader.consume(body)
    return outcome(lambda: reader.finish(body)), len(body)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(replies, "BATCH_BYTES", 2000)


SOUND = {
    "compact": reply(meta={"slurm": {"release": "25.11.0"}}),
    "indented": reply(indent=2, before={"meta": {"Slurm": {"release": "22.05.9"}}, "errors": []}),
    "a name like the start of a record": with_one(name='x"}, {"job_id": 7, "job_state": "FAILED"}, {"job_id'),
    "an unreadable record": with_one(job_state=5),
    "a record with no id": with_one(job_id=None),
    "invalid UTF-8": with_one(name="odd").replace(b"odd", b"\xff\xfe"),
    "NaN": with_one(billable_tres=float("nan")),
    "an error after the list": reply(errors=[{"error_number": 1007, "error": "Protocol error"}]),
    "cut off": reply()[:-700],
}
MISLEADING = {
    "look-alikes within a record": with_one(steps=LOOK_ALIKES),
    "look-alikes after the list": reply(warnings=LOOK_ALIKES),
    "another list of that name": reply(before={"meta": {"jobs": LOOK_ALIKES}}),
    "a list in place of the reply": b"[%s]" % reply(),
    "records that begin in another way": reply([JOBS[0], *({"account": "a"} | item for item in JOBS[1:])]),
    "a missing comma": reply().replace(b', {"job_id": 20,', b' {"job_id": 20,'),
    "a doubled comma": reply().replace(b', {"job_id": 20,', b',, {"job_id": 20,'),
    "deep nesting": with_one(name="odd").replace(b'"odd"', b"[" * 5000 + b"]" * 5000),
}


@pytest.mark.parametrize("case", SOUND | MISLEADING)
def test_any_chunking_reads_as_the_whole_does(case):
    whole = (SOUND | MISLEADING)[case]
    expected = outcome(lambda: at_once(whole))
    for size in (1, 97, 701, 2048, 5003, len(whole)):
        found, left = in_chunks(whole, size)
        assert found == expected
        assert case in MISLEADING or left < 7100 < len(whole) / 3


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b'"a\xffb"', "a\ufffdb"),
        (b'"a\x01b"', "a b"),
        (b'"a\\ud800b"', "a\ufffdb"),
        (b"NaN", None),
        (b"-Infinity", None),
    ],
)
def test_a_flaw_in_one_record_is_repaired(written, name):
    whole = with_one(name="odd").replace(b'"odd"', written)
    for records in (at_once(whole), in_chunks(whole, 701)[0]):
        assert (len(records.items), records.items[20].name, records.notices) == (40, name, [])


def test_captured_replies_are_decoded_in_batches(samples):
    for name in ("22.05-v0.0.38-jobs.json", "24.05-v0.0.41-jobs.json", "25.11-v0.0.44-jobs.json"):
        whole = (samples / "slurm" / name).read_bytes()
        found, left = in_chunks(whole, 1000)
        assert found == at_once(whole)
        assert left < len(whole)


def test_a_long_listing_over_http_is_never_held_whole(slurm, provider, monkeypatch):
    left, finish = [], ListReader.finish
    monkeypatch.setattr(ListReader, "finish", lambda it, body, *more: left.append(len(body)) or finish(it, body, *more))
    slurm.jobs = [job(number, comment="x" * 8000) for number in range(1, 201)]
    listing = online_adapter(provider, 30).fetch("jobs")
    assert [report.native_id for report in listing.jobs] == [str(number) for number in range(2, 201)]
    assert listing.unchanged == {"1"}
    assert left[0] < 100_000
