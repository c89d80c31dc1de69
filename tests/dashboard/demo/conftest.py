import threading
import time

import pytest

from dashboard.demo.launch import add_providers
from dashboard.demo.simulation.hardware import Scenario
from dashboard.demo.simulator import Simulator, listen, provider_settings
from fleet.providers.jupyterhub import jobs

TOKEN = "simulator-token"


@pytest.fixture
def serve():
    """Starts a simulator, whose clock is stopped until its world is advanced."""
    started = []

    def start(gpus=64, **options):
        scenario = Scenario(int(time.time()), gpus, backlog=options.pop("backlog", 0))
        simulator = Simulator(scenario, listen(), TOKEN, clock=lambda: 0, **options)
        simulator.port = simulator.socket.getsockname()[1]
        threading.Thread(target=simulator.serve_forever, args=[0.01], daemon=True).start()
        started.append(simulator)
        return simulator

    yield start
    for simulator in started:
        simulator.shutdown()
        simulator.server_close()


@pytest.fixture
def connect(db, serve, poll, monkeypatch):
    """Starts a simulator, adds its providers, and polls them."""
    monkeypatch.setattr(jobs, "SETTLE_SECONDS", 0)

    def start(gpus=64, **options):
        simulator = serve(gpus, **options)
        add_providers(provider_settings(gpus, simulator.port, TOKEN))
        poll()
        return simulator

    return start
