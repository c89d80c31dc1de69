"""Fixtures that the tests of ops and of its commands share."""

from datetime import timedelta

import pytest
from django.utils import timezone

from dashboard.ops import heartbeats
from dashboard.ops.backup import restore
from dashboard.ops.models import Heartbeat


@pytest.fixture
def home(settings, tmp_path):
    """A GPUDECK_HOME of the test's own, for this process."""
    settings.HOME = tmp_path / "own-home"
    settings.HOME.mkdir()
    settings.ENCRYPTION_KEY = "first key"
    (settings.HOME / "encryption.key").write_text("first key")
    (settings.HOME / "encryption.key").chmod(0o600)
    return settings.HOME


@pytest.fixture
def alive(db, enqueued):
    heartbeats.send()
    assert [queue for queue, _ in enqueued[-2:]] == ["polls", "actions"]
    for _, number in enqueued[-2:]:
        heartbeats.answer(number)


def silence(*processes):
    long_ago = timezone.now() - heartbeats.DEAD_AFTER - timedelta(seconds=1)
    Heartbeat.objects.filter(process__in=processes).update(at=long_ago, own_clock=long_ago)


@pytest.fixture
def no_rebuild(monkeypatch):
    """A restore empties today's tables instead of making them anew by every migration, which takes it seconds.

    For tests of what a restore does to the rows of a backup from this release.
    """
    monkeypatch.setattr(restore, "_rebuild", lambda header: None)
