import re

import pytest

from fleet.providers.registry import kinds
from tests.fleet.providers.ability_table import PAGE, SHOWS, current_page


def test_the_docs_table_is_that_of_the_adapters():
    assert PAGE.read_text() == current_page(), "Run: python -m tests.fleet.providers.ability_table"
    for kind, adapter in kinds().items():
        assert PAGE.with_name(f"{kind}.md").is_file()
        assert set() < set(adapter.support.shows) <= set(SHOWS)


@pytest.mark.parametrize("kind", kinds())
def test_a_kinds_page_lists_its_settings_and_their_defaults(kind):
    section = PAGE.with_name(f"{kind}.md").read_text().partition("\n## Settings\n")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.+?) \| (.+) \|$", section)
    meanings = {name: meaning for names, meaning in rows for name in re.findall(r"`(\w+)`", names)}
    settings = kinds()[kind].settings

    assert set(meanings) == {setting.name for setting in settings}
    for setting in settings:
        if setting.default:
            assert re.search(rf'\(default [`"]*{re.escape(str(setting.default))}[`"]*\)', meanings[setting.name])
