import pytest

from fleet import config
from fleet.providers.jupyterhub.adapter import JupyterHubAdapter
from fleet.providers.settings import SettingsError
from tests.fleet.providers.jupyterhub.helpers import states
from tests.standins.jupyterhub import READ
from tests.support.ports import free_port

DEAD_ADDRESS = f"http://127.0.0.1:{free_port()}"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"profiles": "small=1, large"}, "'large' is not PROFILE=GPUS"),
        ({"profiles": "small=1 large=4"}, "is not PROFILE=GPUS"),
        ({"profiles": "a=1, a=2"}, "given twice"),
        ({"url": f"{DEAD_ADDRESS}/hub/api"}, "Leave out /hub/api"),
    ],
)
def test_bad_settings(hub, add_provider, settings, words):
    with pytest.raises(SettingsError, match=words):
        add_provider(hub.settings(**settings), "other", "jupyterhub")


def test_a_token_that_may_no_longer_see_servers_ends_none(hub, poll):
    poll()
    hub.scopes = ["list:users"]
    poll("jobs")
    assert "lacks read:servers" in hub.provider.feeds.get(name="jobs").error
    assert set(states().values()) == {"running"}


def test_the_connection_test_names_what_is_missing(hub):
    def findings(**settings):
        return " ".join(found.text for found in config.test_connection(JupyterHubAdapter, hub.settings(**settings)))

    assert findings() == "Connected to JupyterHub 6.1.1 as gpudeck."
    assert "Check the address" in findings(url=f"{hub.url}/wrong")
    assert "GPUs will be unknown" not in findings(profiles=None)
    assert "no running server has the option cards" in findings(gpu_option="cards", profiles=None)
    hub.scopes = [*READ, "delete:servers!group=nlp"]
    assert (
        "can stop servers only for group=nlp. The token cannot start servers: it lacks the scope servers" in findings()
    )


@pytest.mark.parametrize("version", ["5.5.4", "6.1.1"])
def test_a_bad_token_is_not_called_a_missing_right(hub, poll, version):
    hub.version = version
    hub.revoke()
    poll("jobs")
    assert "refused the token" in hub.provider.feeds.get(name="jobs").error
