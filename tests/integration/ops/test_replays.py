"""A what-if through a running gpudeck, whose poll worker starts the replay's process."""

import subprocess
import sys
from contextlib import closing

import pytest

from dashboard.capacity.replay.worker import COMMAND
from tests.support.deck import Deck
from tests.support.replays import PERIOD
from tests.support.tools import ROOT, wait_for

SEED = "import django; django.setup(); from tests.support.replays import congested; congested()"


def check_replay(deck):
    deck.up().add_user("olga", "operator")
    ours = deck.env | {"PYTHONPATH": str(ROOT), "DJANGO_SETTINGS_MODULE": "dashboard.settings"}
    with closing(deck.api("olga")) as api:
        subprocess.run([sys.executable, "-c", SEED], env=ours, check=True)
        address = f"capacity/replays/{api.post('capacity/replays', json=PERIOD | {'add_gpus': 4}).json()['id']}"
        wait_for(lambda: api.get(address).json()["ended_at"], "the replay")
        found = api.get(address).json()
    assert found["summary"] == "The mean wait for GPUs would have fallen from 10 min to 0 s.", deck.output
    assert not any("replay" in command for command in deck.family().values())
    orphan = subprocess.run([*COMMAND, str(found["id"])], env=ours, input=b"", capture_output=True)
    assert (orphan.returncode, orphan.stdout) == (1, b"")


@pytest.mark.embedded
def test_embedded(tmp_path):
    with closing(Deck(tmp_path)) as deck:
        check_replay(deck)


def test_scaled_and_from_a_wheel(installed_gpudeck, tmp_path):
    with closing(Deck(tmp_path, installed_gpudeck)) as deck:
        check_replay(deck)
