"""What plug-ins import: `fleet.providers` today, and its five modules in release 0.1.0."""

import re
import tomllib
from contextlib import closing
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from fleet import config, providers
from fleet.providers import base, errors, registry, reports
from tests.support.loopback import LoopbackServer, send


@pytest.mark.parametrize("module", [base, errors, reports], ids=lambda module: module.__name__)
def test_every_class_of_the_contract_is_exported(module):
    classes = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and value.__module__ == module.__name__ and not name.startswith("_")
    }
    assert classes
    assert classes.items() <= {name: getattr(providers, name) for name in providers.__all__}.items()


def test_the_example_of_release_0_1_0_still_works(tmp_path, monkeypatch, add_provider, poll, api, work):
    example = Path(__file__).with_name("plugin-0.1.0.txt").read_text()
    files = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", example, re.DOTALL))
    (tmp_path / "gpudeck_tiny.py").write_text(files["gpudeck_tiny.py"])
    monkeypatch.syspath_prepend(tmp_path)
    groups = tomllib.loads(files["pyproject.toml"])["project"]["entry-points"]
    monkeypatch.setattr(
        registry, "entry_points", lambda group: [EntryPoint(*it, group) for it in groups[group].items()]
    )
    loaded = registry._load.__wrapped__()
    monkeypatch.setattr(registry, "_load", lambda: loaded)
    assert registry.plug_in_problems() == []
    jobs = [{"id": "j1", "user": "ann", "status": "run", "gpus": 2}, {"id": "j2", "status": "unheard of"}]

    def respond(request):
        if (request.command, request.path) == ("DELETE", "/jobs/j1"):
            jobs[0]["status"] = "cancel"
        send(request, 200 if request.headers["Authorization"] == "Bearer tiny-token" else 401, jobs)

    with closing(LoopbackServer(respond)) as tiny:
        settings = {"url": tiny.url, "token": "tiny-token"}
        provider = add_provider(settings, "lab", "tiny")
        assert providers.Finding("ok", "Tiny lists 1 jobs.") in config.test_connection(provider.adapter_class, settings)
        poll()
        [job] = api.items("jobs")
        assert (job["owner"], job["state"], job["gpus"], job["actions"]) == ("ann", "running", 2, ["stop"])
        action = work(api.ask("j1", "stop"))
        assert (action.state, action.message) == ("confirmed", "It ended as 'cancel'.")
