import gzip

import numpy as np
import pytest

from benchmarks.swf import BadLog, read_swf

LOG = """; MaxProcs: 64
; UnixStartTime: 1000

3 20 5 100 4 -1 -1 -1 -1 -1 1 -1 -1 -1 2 1 -1 -1
1 10 0 50 8 1.5 -1 6 600 -1 1 77 -1 -1 1 1 -1 -1 ; a note
4 20 30 -1 -1 -1 -1 2 600 -1 5 0 -1 -1 1 2 -1 -1
5 40 -1 -1 -1 -1 -1 -1 600 -1 5 77 -1 -1 1 1 -1 -1
1 10 0 20 8 -1 -1 6 600 -1 2 77 -1 -1 1 1 -1 -1
"""
JOB = b"1 10 0 50 8 -1 -1 6 600 -1 1 77 -1 -1 1 1 -1 -1\n"


def read(tmp_path, data):
    (path := tmp_path / "log").write_bytes(data)
    return read_swf(path)


@pytest.mark.parametrize(
    "data",
    [
        LOG.encode(),
        gzip.compress(LOG.encode(), mtime=0),
        LOG.replace("\n", "\r\n").replace(" ", "\t").encode("utf-8-sig"),
    ],
    ids=["plain", "zipped", "windows"],
)
def test_it_reads_jobs_that_ran_were_cancelled_or_lack_fields(tmp_path, data):
    ids, log = read(tmp_path, data)
    jobs = log.jobs
    assert (ids, log.capacity) == ([1, 3, 4, 5], 64)
    assert jobs.size.tolist() == [6, 4, 2, 1]
    assert np.array_equal(jobs.limit, [600, np.nan, 600, 600], equal_nan=True)
    assert jobs.eligible.tolist() == [1010, 1020, 1020, 1040]
    assert np.array_equal(jobs.start, [1010, 1025, np.nan, np.nan], equal_nan=True)
    assert jobs.end.tolist() == [1060, 1125, 1050, 1040]
    assert (jobs.user.tolist(), jobs.queue.tolist()) == ([1, 0, 3, 1], [1, 2, 3, 1])


def test_a_log_needs_no_header(tmp_path):
    assert read(tmp_path, JOB).log.capacity is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"; MaxProcs: 4\n", "It has no jobs"),
        (JOB + b"2 10 0\n", "Line 2 has 3 of a job's 18 fields"),
        (JOB + JOB.replace(b"600", b"1:00"), "Line 2 has '1:00' where a number"),
        (JOB.replace(b"600", b"nan"), "Line 1 has 'nan'"),
        (JOB.replace(b" 10 ", b" -1 "), "line 1 has no time of submission"),
        (JOB + b"1 " * 6000, "Line 2 has more than 10,000 characters"),
        (JOB.decode().encode("utf-16"), "Line 1 is not plain text"),
        (gzip.compress(JOB)[:-12], "It cannot be read"),
    ],
    ids=["empty", "short", "word", "nan", "no submission", "long", "utf-16", "cut off"],
)
def test_a_bad_log_is_refused_with_its_line(tmp_path, data, message):
    with pytest.raises(BadLog, match=message):
        read(tmp_path, data)
