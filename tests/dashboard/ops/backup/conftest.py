import pytest

from dashboard.ops.backup.save import save


@pytest.fixture
def backup(home, provider, tmp_path):
    save(tmp_path / "backup")
    return tmp_path / "backup"
