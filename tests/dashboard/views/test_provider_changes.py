"""Adding a cluster again, and renaming and deleting a provider."""

import pytest
from typer.testing import CliRunner

from dashboard.cli.main import app
from dashboard.reclaim.models import Policy
from dashboard.wall.models import Display
from fleet import config, deletion
from fleet.models import AuditEntry, Machine, Node, Provider
from fleet.providers.settings import SettingsError
from jobs.models import Job
from tests.support.deck import toml
from tests.support.ports import free_port
from tests.support.readings import card
from tests.support.web import words


@pytest.fixture
def admin(browse):
    return browse("admin")


@pytest.fixture
def run(db, tmp_path, monkeypatch):
    monkeypatch.setattr("dashboard.cli.providers.start_django", lambda: None)

    def command(*arguments, **providers):
        (path := tmp_path / "providers.toml").write_text(toml(providers))
        return CliRunner().invoke(app, arguments or ["apply", str(path)])

    return command


def names():
    return list(Provider.objects.values_list("name", flat=True))


def test_a_second_connection_is_added_only_when_asked_twice(provider, slurm, admin):
    fields = {"name": "again", **slurm.settings()}
    for button in ({}, {"test": 1}, {"restore": provider.pk}):
        assert "already connected, as hpc" in words(admin.post("/providers/add/", fields | button))
    assert names() == ["hpc"]
    admin.post("/providers/add/", fields | {"anyway": 1})
    assert names() == ["again", "hpc"]
    assert admin.post(f"/providers/{provider.pk}/", slurm.settings(interval=9)).status_code == 302


@pytest.mark.parametrize("name", ["hpc", "again"])
def test_an_archived_one_is_offered_and_restored_with_the_new_settings(name, provider, slurm, admin, poll):
    config.set_archived(provider, True)
    slurm.token = "renewed"
    fields = {"name": name, **slurm.settings(token="renewed")}
    assert "Restore hpc with these settings" in words(admin.post("/providers/add/", fields))
    assert "Choose another name" in words(admin.post("/providers/add/", fields | {"name": "hpc", "anyway": 1}))
    admin.post("/providers/add/", fields | {"restore": provider.pk})
    poll()
    restored = Provider.objects.get()
    assert (restored.pk, restored.archived_at, restored.settings["same_usernames"]) == (provider.pk, None, True)
    assert Job.objects.get().state == "running"


def test_apply_names_the_twin(provider, slurm, run):
    config.set_archived(provider, True)
    said = run(again=slurm.settings()).output
    assert "again: created" in said and "the same cluster as hpc" in said and "to restore it" in said


def test_a_renamed_provider_keeps_its_site_and_a_stale_file_is_refused(provider, slurm, admin, measure, run, api):
    measure({"gpu01": [card(0)]})
    for bad, said in (("gpus", "exists"), ("a b", "Use up to 64")):
        assert said in words(admin.post(f"/providers/{provider.pk}/rename/", {"name": bad}))
    admin.post(f"/providers/{provider.pk}/rename/", {"name": "alpha"})
    assert len(api.items("jobs?provider=alpha")) == 1
    refused = run(hpc=slurm.settings())
    assert refused.exit_code == 1 and "'hpc' was renamed to 'alpha'" in refused.output
    assert "alpha: updated" in run(alpha=slurm.settings(interval=7)).output
    assert "The earlier hpc is now alpha" in run(hpc=slurm.settings(url=f"http://127.0.0.1:{free_port()}")).output
    assert dict(Provider.objects.values_list("name", "site")) == {"alpha": "hpc", "gpus": "hpc", "hpc": "hpc-2"}
    assert "is now called beta" in run("provider", "rename", "alpha", "beta").output


@pytest.mark.both_databases
def test_deleting_shows_what_goes_and_widens_nothing(provider, slurm, add_provider, poll, admin, api, work, client):
    work(api.ask(1, "extend", {"minutes": 5}))
    add_provider(slurm.settings(), "again")
    poll()
    wall = Display.add("Lobby", [provider])
    Policy.objects.create(provider=provider, project="vision")
    path, entries = f"/providers/{provider.pk}/delete/", AuditEntry.objects.count()
    page = words(admin.post(path, {"name": "hpx"}))
    for said in ("nothing was deleted", "Jobs 1, of which 1 live", "Reclaim policies 1", "Lobby will show nothing"):
        assert said in page
    assert "train" in words(client.get(wall))
    admin.post(path, {"name": "hpc"})
    assert (names(), Job.objects.count(), Policy.objects.count()) == (["again"], 1, 0)
    assert (Node.objects.current().count(), Provider.objects.get().site) == (len(slurm.nodes), "again")
    assert "train" not in words(client.get(wall))
    assert AuditEntry.objects.count() == entries + 2  # it was archived and removed
    assert ["outcome", None, "confirmed"] in AuditEntry.objects.get(verb="extend").changes
    assert admin.get("/actions/").status_code == 200 and api.items("audit")


def test_an_interrupted_deletion_is_taken_up_again(provider, slurm, add_provider, admin, monkeypatch):
    sent = []
    monkeypatch.setattr(deletion, "enqueue", lambda *message: sent.append(message[0]))
    assert not deletion.delete_provider(provider, seconds=-1)
    assert not deletion.delete_provider(provider, seconds=-1)
    assert "It is being deleted" in words(admin.get("/providers/"))
    assert admin.post(f"/providers/{provider.pk}/restore/").status_code == 404
    with pytest.raises(SettingsError, match="being deleted"):
        add_provider(slurm.settings())
    deletion.finish_deletions()
    assert (names(), Job.objects.count(), sent[0]) == ([], 0, "fleet.tasks.finish_deletions")


def test_the_command_and_the_api_delete_only_when_confirmed(provider, measure, run, api_of):
    measure({"gpu01": [card(0)]})
    assert api_of("admin").get(f"providers/{provider.pk}/deletion")["jobs"] == 1
    assert api_of("admin").post(f"providers/{provider.pk}/delete", {"name": "gpus"}).status_code == 409
    shown = run("provider", "delete", "hpc")
    assert (shown.exit_code, "GPU-hours of usage" in shown.output, names()) == (1, True, ["gpus", "hpc"])
    run("provider", "delete", "hpc", "--confirm", "hpc")
    assert Machine.objects.count() == Node.objects.current().count() == 1
    run("provider", "delete", "gpus", "--confirm", "gpus")
    assert (names(), Machine.objects.count()) == ([], 0)
