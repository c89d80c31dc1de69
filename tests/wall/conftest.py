import pytest
from django.core.cache import cache

from dashboard.wall import picture


@pytest.fixture(autouse=True)
def fresh_pictures(monkeypatch):
    """A change shows at once, and no picture is left from another test's database."""
    monkeypatch.setattr(picture, "REST_FACTOR", 0)
    cache.clear()
