"""The stored form of readings."""

import math
import struct
import time
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.metrics import frames

YESTERDAY = int(time.time()) // 86_400 * 86_400 - 86_400

values = st.lists(st.one_of(st.just(math.nan), st.floats(0, 5000)), max_size=12)


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.integers(YESTERDAY, YESTERDAY + 86_399), values, max_size=30))
def test_packing_keeps_times_gaps_and_three_digits(original):
    unpacked = frames.unpack(frames.pack(original, frames.HALF))
    assert unpacked.keys() == original.keys()
    for at, row in original.items():
        assert list(unpacked[at][: len(row)]) == pytest.approx(row, rel=1e-3, abs=1e-6, nan_ok=True)
        assert frames.known(unpacked[at][len(row) :]) == []


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.tuples(st.integers(500, 1300), st.lists(st.floats(width=16), max_size=3)), min_size=1, max_size=8))
def test_appended_frames_read_like_packed_ones(readings):
    kept = dict(readings[:1])
    data = frames.pack_appendable(kept, frames.HALF)
    for at, values in readings[1:]:
        longer = frames.append_frame(data, at, values, 600)
        fits = at > max(kept) and at // 600 == min(kept) // 600 and len(values) <= len(readings[0][1])
        assert bool(longer) == fits
        if longer:
            data, kept[at] = longer, values
    assert repr(frames.unpack(data)) == repr(frames.unpack(frames.pack(kept, frames.HALF)))


def test_the_stored_format():
    body = struct.pack("<3I3e", 0, 30, 30, 1, 2, 3)
    data = struct.pack("<BcHHq", 1, b"e", 3, 1, 1000) + zlib.compress(body[::2] + body[1::2])
    assert frames.unpack(data) == {1000: (1,), 1030: (2,), 1060: (3,)}
