"""`gpudeck up --demo`: an ordinary gpudeck, with the simulated providers and the backfill as two more children."""

import secrets
import time

from django.conf import settings
from django.db import connection

from dashboard.accounts.models import ApiToken
from dashboard.demo.seed import add_people, add_policies, add_providers
from dashboard.demo.simulation.hardware import Scenario
from dashboard.demo.simulator import listen, provider_settings
from dashboard.ops.settings_history import record_settings
from dashboard.runtime.supervisor import Child, local_address, supervise
from dashboard.wall.models import Display
from fleet import audit


def run_demo(host: str, port: int, gpus: int, seed: int) -> None:
    scenario = Scenario(int(time.time()), gpus, seed)
    # Ours, so that no poll finds the port closed, and a restarted simulator has the same one.
    with listen() as listener:
        token = secrets.token_urlsafe(24)
        admin, researcher, password = add_people()
        with audit.acting_as(audit.Author(admin.username, "web", admin.pk)):
            add_providers(provider_settings(gpus, listener.getsockname()[1], token))
            add_policies(gpus, researcher)
            wall = Display.add("Demo wall")
        with audit.acting_as(audit.Author(researcher.username, "web", researcher.pk)):
            report_token = ApiToken.issue(researcher, "training runs", report_only=True)
        record_settings()
        address = local_address(host, port)
        fleet = ["--gpus", str(gpus), "--seed", str(seed), "--epoch", str(scenario.epoch)]
        simulator = Child(
            "The simulator",
            ["simulate", *fleet, "--socket", str(listener.fileno()), "--report-to", address],
            settings.HOME,
            sockets=(listener.fileno(),),
            environment={
                "GPUDECK_SIMULATOR_TOKEN": token,
                "GPUDECK_TOKEN": report_token,
            },
        )
        greeting = [
            f"The gpudeck demo is running at {address}/",
            f"Its {gpus:,} GPUs are simulated. Its data is in {settings.HOME}, until Ctrl-C stops it.",
            "",
            f"Sign in as {admin.username}, or as {researcher.username}, a researcher with jobs.",
            f"  Password: {password}",
            "The wall display needs no sign-in:",
            f"  {address}{wall}",
        ]
        backfill = Child("The backfill", ["backfill", *fleet], settings.HOME, once=True)
        connection.close()
        supervise(settings.HOME, host, port, "\n".join(greeting), [simulator, backfill])
