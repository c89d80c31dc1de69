from contextlib import closing

import pytest

from fleet.actions import engine
from fleet.models import Action
from tests.standins.dhbw import Dhbw


@pytest.fixture
def cloud():
    with closing(Dhbw()) as stand_in:
        yield stand_in


@pytest.fixture
def feeds():
    """Those that `connect` polls: all, unless a test file names fewer."""
    return ()


@pytest.fixture
def connect(cloud, add_provider, poll, feeds):
    def run(**settings):
        provider = add_provider(cloud.settings(**settings), "uni", "dhbw")
        poll(*feeds)
        provider.refresh_from_db()
        return provider

    return run


@pytest.fixture
def uni(connect):
    return connect()


@pytest.fixture
def start(api, uni):
    return lambda option, by=api: by.post(f"providers/{uni.pk}/start_server", {"params": {"option": option}})


@pytest.fixture
def look_again():
    def run(action):
        engine.advance(action.pk)
        return Action.objects.get(pk=action.pk)

    return run


@pytest.fixture
def lose_answers(cloud):
    """From now on the connection breaks on each such call, after it was carried out or before."""

    def arm(method, carried_out):
        def fault(request):
            if request.method != method:
                return None
            if carried_out:
                cloud.answer(request)
            return lambda handler: None

        cloud.fault = fault

    return arm
