"""A page read by its remembered layout gives what the parser gives."""

import random
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.providers.errors import ProviderError
from fleet.providers.exporter import metrics
from fleet.providers.exporter.client import Target
from fleet.providers.exporter.metrics import read_page
from fleet.providers.utils.metric_names import METRICS, NODE
from tests.fleet.providers.metrics_helpers import (
    sample_pages,
)
from tests.standins.exporter import NODE_PAGE, dcgm_page, lines

TARGET, AT = Target("http://gpu01/metrics"), datetime(2026, 1, 1, tzinfo=UTC)
NUMBERS = ["0", "1", "2", "0.5", "97", "3000", "1e3", "-1", "+7.", "NaN", "+Inf", "9223372036854775794"]
ODD = ["", "1_0", "1e", "0x1", "١", "infinity", "5 1700000000", "5\r", "\t5", "5}", "idle", "-"]  # noqa: RUF001
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
labels = st.dictionaries(
    st.sampled_from(["uuid", "index", "gpu_i_id", "gpu_partition_id", "xid", "hpc_job", "name", "hostname"]),
    st.sampled_from(["0", "1", "a} 5"]),
    max_size=3,
).map(lambda pairs: ",".join(f'{name}="{text}"' for name, text in pairs.items()))
names = st.sampled_from([name for name, metric in METRICS.items() if metric.exporter != NODE]) | st.sampled_from(
    ["nvidia_smi_index", "nvidia_smi_gpu_info", "DCGM_EXP_XID_ERRORS_COUNT", "DCGM_FI_DEV_SM_CLOCK", "other"]
)
series = st.builds("{}{{{}{}}}".format, names, st.sampled_from(["", 'gpu="0",gpu_id="0",', 'uuid="u",']), labels)
heads = st.lists(series | st.sampled_from(["go_goroutines", "# A note", "#"]), min_size=2, max_size=12)


def outcome(read, page):
    try:
        return read(page, TARGET, AT, 1)
    except ProviderError as error:
        return str(error)


def assert_agree(*pages):
    reader = metrics.Layouts()
    for page in pages:
        assert outcome(reader.read, page) == outcome(read_page, page)


@pytest.fixture
def parsed(monkeypatch):
    pages = []
    monkeypatch.setattr(metrics, "read_page", lambda body, *rest: pages.append(body) or read_page(body, *rest))
    return pages


@seeded
@given(heads, st.data())
def test_whatever_the_values_become(heads, data):
    values = data.draw(st.lists(st.sampled_from(NUMBERS), min_size=len(heads), max_size=len(heads)))
    changes = st.dictionaries(st.integers(0, len(heads) - 1), st.sampled_from(NUMBERS * 3 + ODD), max_size=4)
    pages = []
    for change in [{}, *data.draw(st.lists(changes, min_size=1, max_size=4))]:
        values = [change.get(position, value) for position, value in enumerate(values)]
        pages.append("".join(f"{head} {value}\n" for head, value in zip(heads, values, strict=True)).encode())
    assert_agree(*pages)


@seeded
@given(st.binary(max_size=3) | st.text(' \n#}"0', max_size=3).map(str.encode), st.integers(0, 900), st.integers(0, 3))
def test_whatever_the_damage(noise, start, length):
    page = f"# TYPE x gauge\n{dcgm_page()}\ngo_goroutines 7\n# EOF\n".encode()
    damaged = page[:start] + noise + page[start + length :]
    assert_agree(page, damaged, page, page[:start], page)


def test_a_timestamp_is_not_taken_for_the_value():
    page = lines('gpu="0"', GPU_UTIL="5 17", GPU_TEMP="60 17").encode()
    assert_agree(page, page.replace(b"17", b"18"), page.replace(b"5 ", b"6 "))


def test_the_samples_with_other_values(samples, parsed):
    chance = random.Random(1)

    def varied(line):
        fixed = line.startswith((b"#", b"nvidia_smi_index", b"nvidia_smi_gpu_info", b"dcgm_gpu_info")) or not line
        return line if fixed else line.rpartition(b" ")[0] + b" " + chance.choice(NUMBERS).encode()

    remembered = 0
    for name in sample_pages(samples):
        page = (samples / name).read_bytes().rstrip() + b"\n"
        parsed.clear()
        assert_agree(page, *(b"\n".join(map(varied, page.split(b"\n"))) for _ in range(3)))
        remembered += len(parsed) == 1
    assert remembered >= 10


def test_only_a_page_that_changed_in_more_than_its_numbers_is_parsed(parsed):
    first, moved = dcgm_page().encode(), dcgm_page("gpu02").encode()
    assert_agree(first, first.replace(b"} 97", b"} 3"), moved, moved, NODE_PAGE.encode())
    assert parsed == [first, moved, NODE_PAGE.encode()]


def test_the_oldest_layout_makes_room(parsed, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_LAYOUTS", 2)
    reader = metrics.Layouts()
    for name in "abcbca":
        reader.read(dcgm_page(name).encode(), Target(f"http://{name}/metrics"), AT)
    assert parsed == [dcgm_page(name).encode() for name in "abca"]
