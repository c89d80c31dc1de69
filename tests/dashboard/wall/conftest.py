import pytest
from django.core.cache import cache

from dashboard.wall import rendering


@pytest.fixture(autouse=True)
def fresh_pictures(monkeypatch):
    """A change shows at once, and no picture is left from another test's database."""
    monkeypatch.setattr(rendering, "REUSE_FACTOR", 0)
    cache.clear()
