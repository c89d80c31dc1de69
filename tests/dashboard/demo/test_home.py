import os

import pytest
import typer

from dashboard.cli.demo import forget_real_settings, fresh_home


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    (tmp_path / "gpudeck").mkdir()
    return tmp_path / "gpudeck" / "demo-8000"


def refusal(capsys):
    with pytest.raises(typer.Exit), fresh_home(8000):
        pass
    return capsys.readouterr().err


def test_what_a_killed_demo_left_is_replaced_and_nothing_is_left_afterwards(home):
    home.mkdir()
    (home / "demo").touch()
    (home / "gpudeck.sqlite3").touch()
    with fresh_home(8000):
        assert ([path.name for path in home.iterdir()], os.environ["GPUDECK_HOME"]) == (["demo"], str(home))
    assert not home.exists()


def test_a_folder_that_is_not_a_demos_is_left_alone(home, capsys):
    home.mkdir()
    (home / "gpudeck.sqlite3").touch()
    assert "is not a demo's" in refusal(capsys)
    assert [path.name for path in home.iterdir()] == ["gpudeck.sqlite3"]


def test_a_running_demo_keeps_its_home(home, capsys):
    with fresh_home(8000):
        assert "another demo is running" in refusal(capsys)
        assert (home / "demo").exists()


def test_no_setting_of_a_real_installation_is_kept(home):
    real = "DATABASE_URL REDIS_URL EMAIL_URL CELERY_BROKER_URL GPUDECK_EMAIL_URL GPUDECK_URL GPUDECK_SECRET_KEY"
    os.environ.update(dict.fromkeys(real.split(), "real"), GPUDECK_TIME_ZONE="Asia/Tokyo", NO_PROXY="intranet")
    forget_real_settings()
    assert "real" not in os.environ.values()
    assert (os.environ["GPUDECK_TIME_ZONE"], os.environ["no_proxy"]) == ("Asia/Tokyo", "intranet,127.0.0.1")
