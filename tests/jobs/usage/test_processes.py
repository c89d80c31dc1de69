"""Real processes, read by the nvidia-smi adapter: when they hold a card, and when a hub already bills it."""

import getpass
import os
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.jobs.usage.helpers import billed_and_uncertain, usage
from tests.support import fake_nvidia_smi as smi

USER = getpass.getuser()


@pytest.fixture
def kernel():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def see(add_provider, poll, kernel, tmp_path, monkeypatch):
    """Polls every provider, so many hours after the kernel's start."""

    def run(hours_on, *, on_card=True):
        monkeypatch.setattr("django.utils.timezone.now", lambda: run.began + timedelta(hours=hours_on))
        smi.install(tmp_path, smi.report(smi.card(1, smi.process(kernel.pid) if on_card else "")))
        poll("jobs")

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    add_provider({}, "box", "nvidia-smi")
    run.began = datetime.now(UTC)
    return run


def about(*hours):
    return pytest.approx(hours, abs=0.002)


def test_the_time_before_the_first_poll_is_uncertain(see):
    see(72)
    see(74)
    assert billed_and_uncertain() == {"box": about(2, 72)}


def test_a_poll_that_did_not_show_it_on_a_card_limits_the_doubt(see):
    see(48, on_card=False)
    see(72)
    see(74)
    assert billed_and_uncertain() == {"box": about(2, 24)}


def test_it_is_not_billed_for_the_time_in_which_it_gave_its_card_back(see):
    see(0)
    see(1)
    see(1.01, on_card=False)
    see(5)
    see(6)
    assert (billed_and_uncertain()["box"][0], usage()[USER].jobs) == (pytest.approx(2), 1)


@pytest.mark.parametrize("hub_first", [True, False], ids=["hub first", "process first"])
@pytest.mark.parametrize(
    ("site", "user", "state", "gpus", "billed"),
    [
        pytest.param("", USER, {"pid": os.getpid()}, 1, {"hub"}, id="its child"),
        pytest.param("", USER, {"pid": os.getppid()}, 1, {"hub"}, id="its grandchild"),
        pytest.param("", "zoe", {"pid": os.getpid()}, 1, {"hub", "box"}, id="the same pid elsewhere"),
        pytest.param("", USER, {}, 1, {"hub", "box"}, id="not named, elsewhere"),
        pytest.param("box", "zoe", {"pid": os.getpid()}, 1, {"hub"}, id="under another account"),
        pytest.param("box", USER, {}, 1, {"hub"}, id="not named"),
        pytest.param("box", USER, {"pid": os.getpid()}, 0, {"box"}, id="a server with no GPU"),
        pytest.param("box", USER, {"pid": 2**22 + 1}, 1, {"hub"}, id="detached"),
        pytest.param("box", "zoe", {"pid": 2**22 + 1}, 1, {"hub", "box"}, id="another process"),
        pytest.param("box", USER, {"unit_name": "jupyter-zoe"}, 1, {"hub", "box"}, id="another service"),
        pytest.param("box", USER, {"object_id": "ab" * 32}, 1, {"hub", "box"}, id="another container"),
    ],
)
def test_a_kernel_and_its_server_count_once(see, jupyterhub, add_provider, hub_first, site, user, state, gpus, billed):
    add_provider(jupyterhub.settings(**{"site": site} if site else {}), "hub", "jupyterhub")
    see(0, on_card=not hub_first)
    server = jupyterhub.add(user, "", {"gpus": gpus}, state).finish()
    server.started = server.last_activity = (see.began - timedelta(minutes=1)).isoformat()
    see(0.001, on_card=not hub_first)
    see(0.002)
    see(2)
    found = {name: hours for name, (hours, _) in billed_and_uncertain().items()}
    assert {name for name, hours in found.items() if hours > 1.99} == billed
    assert sum(found.values()) <= 2 * len(billed) + 1e-9


@pytest.fixture
def serve(see, jupyterhub, add_provider):
    """Starts a server of one GPU in the machine's site, so many hours after the kernel's start."""
    add_provider(jupyterhub.settings(site="box"), "hub", "jupyterhub")

    def run(hours_on):
        server = jupyterhub.add(USER, "", {"gpus": 1}).finish()
        server.started = server.last_activity = (see.began + timedelta(hours=hours_on)).isoformat()
        return server

    return run


def test_a_process_that_is_older_than_a_server_is_not_inside_it(see, serve):
    see(0)
    serve(1)
    see(1)
    see(2)
    assert billed_and_uncertain() == {"box": about(2, 0), "hub": about(1, 0)}


def test_a_process_that_outlives_its_server_is_billed_from_then_on(see, serve):
    server = serve(0)
    see(0, on_card=False)
    see(2)
    server.end().last_activity = (see.began + timedelta(hours=2)).isoformat()
    see(2.0005)
    see(2.001)
    see(50)
    assert billed_and_uncertain() == {"box": about(48, 0), "hub": about(2, 0)}
