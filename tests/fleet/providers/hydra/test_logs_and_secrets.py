import logging

import pytest
from django.apps import apps

from fleet.polling.engine import online_adapter
from fleet.providers.errors import ProviderError
from fleet.providers.hydra.client import public_address, redact
from fleet.providers.hydra.schemas import Source
from tests.fleet.providers.hydra.conftest import FAILED_PULL, RUNNING_PULL
from tests.standins.hydra import SERVING, TOKEN


def read_log(provider, part="", max_bytes=100_000):
    return online_adapter(provider, 10).read_log(provider.jobs.get(native_id=RUNNING_PULL).as_report(), part, max_bytes)


def test_a_prepulls_log(hydra, connect):
    provider = connect("prepulls")
    tail = read_log(provider, "../unknown")
    assert tail.text == "fetching https://…@files.example.org/qwen.tar?…\nsending … as …\ncopied 12 files\n"
    assert (tail.cut, tail.part, tail.parts) == (False, "corpus-pod/loader", (tail.part, "corpus-pod/sidecar"))
    assert read_log(provider, "corpus-pod/sidecar").text == "idle\n"
    short = read_log(provider, max_bytes=6)
    assert (short.text, short.cut) == ("files\n", True)
    hydra.prepulls[1]["_log"] = []
    with pytest.raises(ProviderError, match="has no pod"):
        read_log(provider)


@pytest.mark.parametrize("newest_first", [False, True])
def test_the_end_of_a_long_log_in_either_order(hydra, connect, newest_first):
    hydra.newest_line_first, hydra.prepulls[1]["_log"] = newest_first, [f"{n}\n" for n in range(1001)]
    tail = read_log(connect("prepulls"))
    assert tail.cut
    assert tail.text.split()[-100:] == [str(n) for n in range(901, 1001)]


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("huggingface://Qwen/Qwen3-8B", "huggingface://Qwen/Qwen3-8B"),
        ("s3://key:se/cr@et@bucket/a", "s3://…@bucket/a"),
        ("https://token@git.example.org/a.git", "https://…@git.example.org/a.git"),
        ("user:secret@git.example.org:a.git", "…@git.example.org:a.git"),
        ("https://u:se?cret@host/a", "https://…@?…"),
        ("https://host/a?user=a@b&key=secret", "https://…@?…"),
        ("https://host/a#secret", "https://host/a?…"),
    ],
)
def test_credentials_in_an_address(address, shown):
    assert public_address(address) == shown


def test_a_secret_is_struck_out_as_json_quotes_it():
    assert (
        redact(r'{"password": "pa\"ss\\word"}', Source(uri="https://me:pa%22ss%5Cword@host/a")) == '{"password": "…"}'
    )


def test_a_secret_is_struck_out_as_it_was_decoded_and_short_values_are_not():
    source = Source(uri="https://me:pass%2Fword@host/a?download=true")
    assert redact("login with pass/word: true", source) == "login with …: true"


def test_no_secret_reaches_the_database_a_log_or_a_page(hydra, connect, poll, api, work, browse, caplog):
    caplog.set_level(logging.DEBUG)
    connect()
    client = browse("admin")
    paths = ["/", "/jobs/?state=all", "/nodes/", "/quotas/", "/providers/", "/actions/"]
    paths += [f"/jobs/{job['id']}/" for job in api.items("jobs")]
    paths += [f"/nodes/{node['id']}/" for node in api.items("nodes")]
    paths += [f"/jobs/{api.job(pull)['id']}/log/" for pull in (FAILED_PULL, RUNNING_PULL)]

    def everything():
        pages = [client.get(path) for path in paths]
        assert {page.status_code for page in pages} == {200}
        rows = [list(model.objects.values()) for model in apps.get_models()]
        return f"{[page.content for page in pages]} {api.items('jobs')} {rows} {caplog.text}"

    seen = everything()
    assert "copied 12 files" in seen
    assert work(api.ask(FAILED_PULL, "rerun")).state == "confirmed"
    hydra.fault = lambda request: hydra.servings[0].update(status="STOPPED") if request.body else None
    assert "USER-INVALID_ARGUMENT" in work(api.ask(SERVING, "stop")).message
    hydra.revoke()
    poll()
    seen += everything()
    assert "PLANTED-in-an-error" in str(hydra.exchanges)
    assert "PLANTED" not in seen
    assert TOKEN not in seen
