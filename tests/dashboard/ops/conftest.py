from contextlib import ExitStack, closing

import pytest

from tests.support.deck import Deck


@pytest.fixture
def new_deck(tmp_path):
    """Another installation: on the database under test, or on SQLite whatever that is."""
    with ExitStack() as stack:

        def make(name, *, embedded=False):
            (tmp_path / name).mkdir()
            deck = stack.enter_context(closing(Deck(tmp_path / name)))
            if embedded:
                deck.env |= {"DATABASE_URL": "", "REDIS_URL": ""}
            return deck

        yield make


@pytest.fixture
def home(settings, tmp_path):
    """A GPUDECK_HOME of the test's own, for this process."""
    settings.HOME = tmp_path / "own-home"
    settings.HOME.mkdir()
    settings.ENCRYPTION_KEY = "first key"
    (settings.HOME / "encryption.key").write_text("first key")
    (settings.HOME / "encryption.key").chmod(0o600)
    return settings.HOME
