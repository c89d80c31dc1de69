import pytest

from fleet.providers.utils.text import are_clean, clean, clean_details


@pytest.mark.parametrize(
    "text", [" a", "a ", " ", "a\n", "a\0b", "a\u00a0", "\u3000a", "a\u202eb", "\ud800", "a" * 256]
)
def test_a_text_that_needs_cleaning_is_noticed_among_others(text):
    assert clean(text) != text
    assert not are_clean(("first", text, "last"))
    assert clean_details({text: "value"}) == {clean(text): "value"}


def test_ordinary_names_need_no_cleaning():
    assert are_clean(("train bert", "", "zoë", "a" * 200))
