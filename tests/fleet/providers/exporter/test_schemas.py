"""Properties of the text parser, and of reading a page with it."""

import contextlib
from datetime import UTC, datetime
from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.providers.errors import ProviderError
from fleet.providers.exporter.client import Target
from fleet.providers.exporter.metrics import read_page
from fleet.providers.exporter.schemas import parse
from fleet.providers.reports import BELIEVABLE
from fleet.providers.utils.metric_names import METRICS
from tests.fleet.providers.metrics_helpers import (
    sample_pages,
)
from tests.standins.exporter import dcgm_page

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
label_values = st.text(st.sampled_from('\\"\n\r{},= #né\u2028') | st.characters(codec="utf-8"), min_size=1, max_size=12)
label_sets = st.dictionaries(st.from_regex(r"[a-z_][a-z0-9_]{0,5}", fullmatch=True), label_values, max_size=4)
known_labels = st.dictionaries(
    st.sampled_from(
        [
            "gpu",
            "gpu_id",
            "uuid",
            "index",
            "gpu_i_id",
            "gpu_partition_id",
            "xid",
            "pod",
            "mode",
            "mountpoint",
            "instance",
        ]
    ),
    st.sampled_from(["0", "1", "idle", "/", "²", "-1", "9" * 30, ":"]),
    max_size=5,
)


def read(body, cards_before=0):
    return read_page(body, Target("http://gpu01/metrics"), datetime(2026, 1, 1, tzinfo=UTC), cards_before)


def line(name, labels, value, comma=",", end="\n"):
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
    pairs = comma.join(f'{key}="{text.translate(escapes)}"' for key, text in labels.items())
    return f"{name}{{{pairs}}} {value!r}{end}" if labels else f"{name} {value!r}{end}"


@seeded
@given(
    st.lists(st.tuples(label_sets, st.floats(allow_nan=False)), min_size=1, max_size=5),
    st.sampled_from([",", ", "]),
    st.sampled_from(["\n", "\r\n", " 1700000000000\n", "\n\n"]),
)
def test_what_is_written_is_read_back(series, comma, end):
    text = "# HELP node_load1 A {brace.\n" + "".join(
        line("other", labels, value) + line("node_load1", labels, value, comma, end) for labels, value in series
    )
    assert [(row.labels, row.values["node_load1"]) for row in parse(text.encode()).rows] == series


@seeded
@given(st.binary(max_size=80), st.integers(0, 600), st.integers(0, 600))
def test_damage_gives_readings_or_a_provider_error(noise, start, length):
    page = dcgm_page().encode()
    for body in (noise, page[:start] + noise + page[start + length :]):
        with contextlib.suppress(ProviderError):
            assert read(body).readings


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(sorted(METRICS)), known_labels, st.floats() | st.floats(0, 100)), max_size=20)
)
def test_no_value_is_unbelievable(series):
    with contextlib.suppress(ProviderError):
        for reading in read("".join(line(*item) for item in series).encode()).readings:
            for gpu in reading.gpus or ():
                values = {"util_pct": gpu.util_pct, "temp_c": gpu.temp_c, "power_w": gpu.power_w}
                for kind, value in {**values, "mem_mib": gpu.mem_total_mib, "count": gpu.xid}.items():
                    assert value is None or BELIEVABLE[kind][0] <= value <= BELIEVABLE[kind][1]


@cache
def before_engine(page):
    """A use of 0 holds until the line of the other sensor, which may replace it."""
    return read(b"".join(row for row in page.splitlines(True) if b"GR_ENGINE_ACTIVE" not in row)).readings[0].gpus


def assert_cut_is_harmless(page, length):
    whole = read(page).readings[0].gpus
    with contextlib.suppress(ProviderError):
        gpus = read(page[:length], len(whole)).readings[0].gpus
        assert len(gpus) == len(whole)
        for part, full, first in zip(gpus, whole, before_engine(page), strict=True):
            assert part.util_pct in (None, full.util_pct, first.util_pct) and part.temp_c in (None, full.temp_c)


@seeded
@given(st.integers(1, 8), st.data())
def test_a_cut_hides_no_card_and_shortens_no_number(cards, data):
    page = dcgm_page(cards=cards).encode()
    line_ends = [position + 1 for position, byte in enumerate(page) if byte == 10]
    assert_cut_is_harmless(page, data.draw(st.integers(0, len(page)) | st.sampled_from(line_ends)))


def test_cuts_near_each_line_end_of_the_samples(samples):
    for name in sample_pages(samples):
        if name.startswith(("dcgm", "amd")):
            page = (samples / name).read_bytes()
            for end in (position for position, byte in enumerate(page) if byte == 10):
                for length in range(end - 2, end + 2):
                    assert_cut_is_harmless(page, length)
