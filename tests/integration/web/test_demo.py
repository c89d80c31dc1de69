import re
import subprocess
from contextlib import closing

import httpx
import pytest

from tests.support.demo import GPUDECK, Demo
from tests.support.ports import free_port, listening
from tests.support.tools import wait_for


def signed_in(demo, name):
    client = httpx.Client(base_url=demo.url, follow_redirects=True, trust_env=False, timeout=30)
    token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', client.get("/accounts/login/").text)[1]
    form = {"username": name, "password": demo.password, "csrfmiddlewaretoken": token}
    assert client.post("/accounts/login/", data=form).url.path == "/"
    return client


@pytest.mark.embedded  # as the demo always is
def test_the_demo_lives_apart_from_real_data_and_its_buttons_work(tmp_path):
    nowhere, real = f"127.0.0.1:{free_port()}", tmp_path / "real"
    services = {"DATABASE_URL": f"postgresql://{nowhere}/real", "REDIS_URL": f"redis://{nowhere}"}
    with closing(Demo(tmp_path, GPUDECK_HOME=str(real), **services)) as demo:
        api = demo.up("--demo-gpus", "16", "--demo-seed", "5").api("maya")
        with closing(signed_in(demo, "admin")) as admin:
            for path in ("/providers/", "/accounts/login/", "/admin/", "/api/v1/docs", "/nothing/", demo.wall):
                assert len(re.findall("Demo: [a-z ]*simulated", admin.get(path).text)) == 1, path
            assert all(name in admin.get("/actions/").text for name in ("Demo wall", "the budget of maya", "campus"))
        with closing(signed_in(demo, "maya")) as researcher:
            wait_for(lambda: "interactive-debug" in researcher.get("/").text, "the idle holder")
            lobby = demo.run("display", "add", "Lobby", "--hide-names")
            wait_for(lambda: "A job on campus holds" in researcher.get(lobby).text, "its alert on a wall", 90)
            assert not re.search("interactive-debug|maya|language", researcher.get(lobby).text)
        providers = api.get("providers").json()["items"]
        assert {item["kind"] for item in providers} == {"slurm", "kubernetes", "jupyterhub", "exporter"}
        assert not any(item["stale"] or item["error"] for item in providers)

        job = next(item for item in api.get("jobs?state=running").json()["items"] if item["name"] == "llama-8b-sft")
        metrics = f"jobs/{job['id']}/metrics"
        shortfall = wait_for(lambda: api.get(metrics).json().get("shortfall_minutes"), "the run to report")
        action = api.post(f"jobs/{job['id']}/extend", json={"minutes": shortfall + 10}).json()
        wait_for(lambda: api.get(f"actions/{action['id']}").json()["state"] == "confirmed", "the extension")
        assert api.get(metrics).json()["shortfall_minutes"] is None

        demo.wait_for_history()
        assert not re.search("WARNING|ERROR|Traceback", demo.output), demo.output
    assert (demo.process.returncode, demo.home.exists(), real.exists(), listening(demo.port)) == (
        0,
        False,
        False,
        False,
    )


def test_the_simulator_runs_alone_and_its_file_can_be_applied(deck):
    file = deck.folder / "simulated.toml"
    command = [*GPUDECK, "simulate", str(file), "--gpus", "8"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as simulator:
        try:
            assert "are running" in simulator.stdout.readline()
            deck.run("apply", str(file))
            assert "campus jobs: ok" in deck.run("poll").stdout.replace("/", " ")
            assert "File exists" in subprocess.run(command, capture_output=True, text=True).stderr
        finally:
            simulator.terminate()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["up", "--demo", "--demo-gpus", "3"], "Invalid value for '--demo-gpus'"),
        (["up", "--demo-seed", "3"], "need --demo"),
        (["simulate", "--epoch", "5"], "within the last 7 days"),
        (["backfill", "--epoch", "5"], "not a demo's home"),
    ],
)
def test_wrong_use_is_refused(tmp_path, arguments, said):
    command = [*GPUDECK, *arguments]
    done = subprocess.run(command, env={"GPUDECK_HOME": str(tmp_path)}, capture_output=True, text=True, timeout=60)
    assert done.returncode and said in done.stderr
