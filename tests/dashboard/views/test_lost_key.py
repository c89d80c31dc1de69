"""The pages after a restore without the encryption key."""

import pytest

from dashboard.alerts.models import Destination
from fleet import config, encryption
from fleet.models import Provider
from tests.support.ports import free_port
from tests.support.web import words

NOWHERE = f"127.0.0.1:{free_port()}"
ADDRESS = f"json://{NOWHERE}/hook"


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
