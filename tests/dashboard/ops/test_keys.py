import pytest

from dashboard.ops import keys
from dashboard.ops.files import OpsError
from fleet import encryption
from fleet.models import AuditEntry, Provider
from tests.support.fake_slurm import TOKEN


def test_rotation_needs_no_restart_and_the_old_key_opens_nothing(home, provider, settings):
    assert keys.rotate() == 1
    assert AuditEntry.objects.get(verb="rotate").changes == [["credentials encrypted anew", None, 1]]
    new, old = (home / "encryption.key").read_text().splitlines()
    stored = Provider.objects.get().secrets
    assert (old, encryption.key_of(stored, [old])) == ("first key", None)
    assert encryption.decrypt(stored) == encryption.decrypt(provider.secrets) == {"token": TOKEN}
    assert encryption.key_of(encryption.encrypt({"a": 1}), [old, new]) == new
    assert (home / "encryption.key").stat().st_mode & 0o777 == 0o600
    settings.ENCRYPTION_KEY = new  # a restart, with the earlier line deleted
    (home / "encryption.key").write_text(new)
    assert keys.unreadable() == []


def test_a_rotation_that_is_cut_short_loses_nothing(home, provider, monkeypatch):
    monkeypatch.setattr(keys, "_reencrypt", lambda stored: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        keys.rotate()
    assert len(encryption.keys()) == 2 and keys.unreadable() == []


def test_rotating_a_key_from_the_environment(home, provider, settings, monkeypatch):
    monkeypatch.setenv("GPUDECK_ENCRYPTION_KEY", "first key")
    with pytest.raises(OpsError, match="restart every"):
        keys.rotate()
    settings.ENCRYPTION_KEY = "second key"
    with pytest.raises(OpsError, match="provider hpc"):
        keys.rotate()
    monkeypatch.setenv("GPUDECK_OLD_ENCRYPTION_KEY", "first key")
    assert (keys.rotate(), keys.rotate()) == (1, 0)
    monkeypatch.delenv("GPUDECK_OLD_ENCRYPTION_KEY")
    assert encryption.decrypt(Provider.objects.get().secrets) == {"token": TOKEN}
