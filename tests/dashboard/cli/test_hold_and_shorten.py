"""`gpudeck hold`, `unhold` and `shorten`, against the real API."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.models import Action
from fleet.providers import Ability, WaitCause, Waiting
from tests.support.scripted import batch


@pytest.fixture(autouse=True)
def waiting(gpudeck, script, poll):
    script.abilities = dict.fromkeys(("shorten", "hold", "unhold"), Ability())
    by_operator = Waiting(cause=WaitCause.HELD, held_by="operator")
    script.jobs = [batch(state="queued", time_limit=720), batch("b2", "queued", waiting=by_operator)]
    poll("jobs")


@pytest.mark.parametrize(
    ("command", "params"),
    [
        ("hold b1", {}),
        ("unhold b1", {}),
        ("shorten b1 --by 2h", {"minutes": 120, "from_limit": 720}),
        ("shorten b1 --to 5h50m", {"minutes": 370, "from_limit": 720}),
    ],
)
def test_each_is_confirmed(gpudeck, script, command, params):
    assert gpudeck.run(f"{command} -y")[0] == 0
    assert [(order.verb, order.params) for order in script.calls] == [(command.split()[0], params)]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("shorten b1 --to 5h", "Shorten b1 by 7 h, to 5 h? [y/N]"),
        ("shorten b1 -y", "either"),
        ("shorten b1 --by 1h --to 2h -y", "either"),
        ("shorten b1 --to soon -y", "the new time limit with --to, as in"),
        ("shorten b1 --to 12h -y", "already 12 h"),
        ("shorten b1 --by 12h -y", "at most 11 h 59 min"),
        ("shorten b2 --to 1h -y", "no time limit"),
        ("unhold b2 -y", "Only an operator"),
    ],
)
def test_refusals_send_nothing(gpudeck, command, said):
    status, _, error = gpudeck.run(command)
    assert status == 1 and said in error
    assert not Action.objects.exists()


def test_the_list_says_why_a_job_waits_and_when_it_may_start(gpudeck, script, poll):
    start = timezone.now() + timedelta(hours=3, seconds=59)
    script.jobs = [batch(state="queued", reason="Other jobs go first", estimated_start=start)]
    poll("jobs")
    assert "Other jobs go first (the scheduler's estimate: in 3 h)" in gpudeck.run("jobs")[1]
