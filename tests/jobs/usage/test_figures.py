from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from jobs.usage.figures import new_figures, packed, sums_of, unpacked

KEYS = ["held", "misdated", ("cost", "EUR"), ("cost", ""), ("to_price", "a100", 'a "b"', ""), 0, 60]
FIGURES = st.dictionaries(st.sampled_from(KEYS), st.integers(-(2**55), 2**55))


def nonzero(figures):
    return {key: amount for key, amount in figures.items() if amount}


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, -1]), FIGURES), min_size=1, max_size=9))
def test_packed_figures_add_up_exactly(rows):
    groups, signs, figures = map(list, zip(*rows, strict=True))
    stored = [packed(new_figures(item)) for item in figures]
    wanted = [Counter() for _ in range(max(groups) + 1)]
    for group, sign, item in rows:
        wanted[group].update({key: sign * amount for key, amount in item.items()})
    assert [nonzero(unpacked(*item)) for item in stored] == list(map(nonzero, figures))
    assert list(map(nonzero, sums_of(groups, signs, *zip(*stored, strict=True)))) == list(map(nonzero, wanted))
