import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.providers.utils import hostlist

seeded = settings(derandomize=True, database=None, deadline=None)
spans = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 12)), min_size=1, max_size=4)


@seeded
@given(spans, st.integers(1, 4))
def test_host_ranges_expand_to_each_host(ranges, width):
    text = ",".join(f"{first:0{width}}-{first + more:0{width}}" for first, more in ranges)
    wanted = [f"r{n:0{width}}-ib" for first, more in ranges for n in range(first, first + more + 1)]
    assert hostlist.expand(f"a,r[{text}]-ib,z") == ["a", *wanted, "z"]


def test_host_lists_with_two_ranges():
    assert hostlist.expand("r[1-2]n[08-09]") == ["r1n08", "r1n09", "r2n08", "r2n09"]


@pytest.mark.parametrize("text", ["n[1-", "n]1[", "n[3-1]", "n[a]", "n[]", "n[1-999999999]", "r[1-999]n[1-999]"])
def test_bad_host_lists_are_refused(text):
    with pytest.raises(ValueError, match="host list"):
        hostlist.expand(text)


@seeded
@given(st.sets(st.from_regex(r"[ab]?[0-9]{0,2}[-n]?[0-9]{1,2}x?", fullmatch=True), max_size=30))
def test_a_compressed_list_expands_to_the_same_hosts(names):
    assert sorted(hostlist.expand(hostlist.compress(names))) == sorted(names)


def test_neighbours_are_compressed_to_a_range():
    assert hostlist.compress(["gpu03", "login", "gpu01", "gpu02", "gpu07", "gpu7"]) == "gpu7,gpu[01-03,07],login"
