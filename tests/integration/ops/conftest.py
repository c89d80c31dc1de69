import shutil
from contextlib import ExitStack, closing

import pytest

from tests.dashboard.cli.server import gpudeck  # noqa: F401
from tests.dashboard.ops.fixtures import alive  # noqa: F401
from tests.support.deck import Deck

EMBEDDED = {"DATABASE_URL": "", "REDIS_URL": ""}


@pytest.fixture(scope="session")
def migrated_file(migrated, tmp_path_factory):
    """A migrated SQLite database, whichever kind is under test."""
    if not migrated.server:
        return migrated.folder / "home/gpudeck.sqlite3"
    with closing(Deck(tmp_path_factory.mktemp("migrated-file"))) as deck:
        deck.env |= EMBEDDED
        deck.run("poll")
    return deck.folder / "home/gpudeck.sqlite3"


@pytest.fixture
def new_deck(tmp_path, request):
    """Another installation: on the database under test, or on SQLite whatever that is."""
    with ExitStack() as stack:

        def make(name, *, embedded=False, empty=False):
            (tmp_path / name).mkdir()
            like = None if embedded or empty else request.getfixturevalue("migrated")
            deck = stack.enter_context(closing(Deck(tmp_path / name, like=like)))
            if embedded:
                deck.env |= EMBEDDED
            if embedded and not empty:
                shutil.copy(request.getfixturevalue("migrated_file"), deck.folder / "home")
            return deck

        yield make
