"""The form of a provider, and the pages that ask for credentials again."""

import pytest

from dashboard.alerts.models import Destination
from fleet import config, encryption
from fleet.models import Provider
from fleet.polling.engine import online_adapter
from tests.support.fake_slurm import TOKEN
from tests.support.ports import free_port
from tests.support.web import words

NOWHERE = f"127.0.0.1:{free_port()}"
ADDRESS = f"json://{NOWHERE}/hook"


def test_testing_saves_nothing_and_saving_tidies_the_input(slurm, browse):
    fields = {"name": "hpc", **slurm.settings(url=slurm.url + "/", token=TOKEN + "\n")}
    tested = browse("admin").post("/providers/add/", {**fields, "test": 1})
    assert "Connected to Slurm 26.05.1" in tested.text and TOKEN not in tested.text
    assert not Provider.objects.exists()
    browse("admin").post("/providers/add/", fields)
    saved = Provider.objects.get()
    assert (saved.settings["url"], encryption.decrypt(saved.secrets)) == (slurm.url, {"token": TOKEN})
    assert "exists" in browse("admin").post("/providers/add/", fields).text


def test_a_refused_token_is_named(slurm, browse):
    fields = {"name": "hpc", "test": 1, **slurm.settings(token="wrong")}
    assert "refused the token" in browse("admin").post("/providers/add/", fields).text


def test_commands_and_files_cannot_be_set_from_the_web(slurm, browse):
    extra = {"command_prefix": '["sh"]', "ssh": "127.0.0.1", "ca_file": __file__, "token": '{ env = "HOME" }'}
    browse("admin").post("/providers/add/", {"name": "hpc", **slurm.settings(**extra)})
    saved = Provider.objects.get()
    assert set(saved.settings) == {"url", "user", "history_days"}
    assert online_adapter(saved, 1).cluster.rest.token() == '{ env = "HOME" }'


def test_an_edit_keeps_the_secret_and_the_command_line_settings(slurm, add_provider, browse):
    provider = add_provider(slurm.settings(command_prefix=[]))
    path = f"/providers/{provider.pk}/"
    assert TOKEN not in browse("admin").get(path).text
    browse("admin").post(path, slurm.settings(token="", interval=5, max_extension_minutes=0))
    provider.refresh_from_db()
    assert (provider.settings["command_prefix"], encryption.decrypt(provider.secrets)) == ([], {"token": TOKEN})
    assert (provider.feeds.get(name="jobs").interval, provider.config()["max_extension_minutes"]) == (5, 0)


def test_a_stored_secret_is_never_sent_to_a_new_address(slurm, add_provider, browse):
    provider = add_provider(slurm.settings(url=f"http://{NOWHERE}"))
    reply = browse("admin").post(f"/providers/{provider.pk}/", {**slurm.settings(token=""), "test": 1})
    assert "Enter it again" in reply.text and slurm.requests == []


# After a restore without the encryption key


@pytest.fixture
def admin(provider, browse, settings):
    Destination.objects.create(name="Chat", service="JSON", secret=encryption.encrypt({"address": ADDRESS}))
    settings.ENCRYPTION_KEY = "another"
    return browse("admin")


def test_a_provider_asks_for_its_credentials_and_keeps_the_old_until_then(admin, provider, slurm, browse, poll, api):
    edit = f"/providers/{provider.pk}/"
    assert "Ask an admin to enter them" in words(browse("viewer").get("/providers/"))
    assert "It needs its credentials again" in words(admin.get("/providers/"))
    assert "Enter its credentials again" in words(admin.get(edit))
    poll()
    assert api.job(1)["state"] == "running"
    assert admin.post(edit, slurm.settings(token="")).status_code == 200
    assert Provider.objects.get().secrets == provider.secrets
    assert admin.post(edit, slurm.settings()).status_code == 302
    poll()
    assert "credentials" not in words(admin.get("/providers/"))


def test_optional_credentials_are_dropped_only_when_told(add_provider, browse, settings):
    targets = {"targets": f"http://{NOWHERE}/metrics"}
    add_provider({"targets": [targets["targets"]]}, "gpus", "exporter")
    Provider.objects.update(secrets=encryption.encrypt({"token": "t"}))
    settings.ENCRYPTION_KEY, edit = "another", f"/providers/{Provider.objects.get().pk}/"
    assert "or tick this to do without them" in words(browse("admin").post(edit, targets))
    assert Provider.objects.get().needs_credentials
    browse("admin").post(edit, targets | {"no_credentials": "on"})
    assert Provider.objects.get().secrets == ""


def test_a_file_without_credentials_clears_those_that_cannot_be_read(add_provider, settings):
    gpus = add_provider({"targets": [f"http://{NOWHERE}/metrics"]}, "gpus", "exporter")
    Provider.objects.update(secrets=encryption.encrypt({"token": "t"}))
    settings.ENCRYPTION_KEY = "another"
    assert config.save_provider("gpus", gpus.adapter_class, gpus.settings) == "updated"
    assert not Provider.objects.get().needs_credentials


def test_a_destination_asks_for_its_address(admin):
    assert "Failing Chat" in (page := words(admin.get("/alerts/destinations/"))) and "needs its address again" in page
    edit = f"/alerts/destinations/{Destination.objects.get().pk}/"
    assert "Enter it again" in admin.get(edit).text
    admin.post(edit, {"name": "Chat", "address": ADDRESS, "enabled": "on"})
    assert "Active Chat" in words(admin.get("/alerts/destinations/"))


def test_the_form_folds_away_what_a_first_connection_does_not_need(browse):
    first, _, folded = browse("admin").get("/providers/add/").text.rpartition("<summary>")
    assert 'name="token"' in first
    for field in ('name="max_jobs"', 'name="rack_feature"', 'name="interval"'):
        assert field in folded and field not in first
