from fleet.providers.registry import kinds
from tests.contract.ability_table import PAGE, SHOWS, current_page


def test_the_docs_table_is_that_of_the_adapters():
    assert PAGE.read_text() == current_page(), "Run: python -m tests.contract.ability_table"
    for kind, adapter in kinds().items():
        assert PAGE.with_name(f"{kind}.md").is_file()
        assert set() < set(adapter.support.shows) <= set(SHOWS)
