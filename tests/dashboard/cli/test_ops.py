"""The commands of ops, called in this process. tests/integration/ops runs them as programs."""

import gzip

import pytest
from typer.testing import CliRunner

from dashboard.cli import ops, providers
from dashboard.cli.main import app
from fleet.models import Provider
from tests.support.deck import toml


@pytest.fixture
def run(monkeypatch):
    for commands in (ops, providers):
        monkeypatch.setattr(commands, "start_django", lambda migrate=True: None)
    monkeypatch.setattr(ops.signal, "signal", lambda number, handler: None)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.django_db(transaction=True)
def test_a_restore_without_the_key_restores_all_else_and_asks_for_the_credentials(
    run, home, no_rebuild, add_provider, slurm, settings, tmp_path
):
    add_provider(slurm.settings())
    assert "does not hold the encryption key" in run("backup", tmp_path / "backup").stdout
    held = gzip.decompress((tmp_path / "backup").read_bytes())
    assert not any(key.encode() in held for key in (settings.ENCRYPTION_KEY, settings.SECRET_KEY))
    Provider.objects.all().delete()  # and with its own key, it is another installation
    settings.ENCRYPTION_KEY = "another key"
    (home / "encryption.key").write_text("another key")

    restored = run("restore", tmp_path / "backup")
    assert restored.exit_code == 0 and "Enter the credentials of: provider hpc" in restored.stderr
    assert "does not open the credentials of: provider hpc" in run("doctor").stdout
    (tmp_path / "providers.toml").write_text(toml({"hpc": slurm.settings()}))
    assert run("apply", tmp_path / "providers.toml").stdout == "hpc: updated\n"
    assert "ok       provider hpc" in run("doctor").stdout
