from fleet import encryption
from fleet.models import Provider
from fleet.polling.engine import online_adapter
from tests.support.fake_slurm import TOKEN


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
    provider = add_provider(slurm.settings(url="http://127.0.0.1:1"))
    reply = browse("admin").post(f"/providers/{provider.pk}/", {**slurm.settings(token=""), "test": 1})
    assert "Enter it again" in reply.text and slurm.requests == []
