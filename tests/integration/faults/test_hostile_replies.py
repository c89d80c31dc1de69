"""Hostile values on the wire, through every adapter."""

import gzip
import json
import tracemalloc
import zlib
from contextlib import closing, contextmanager

import pytest

from fleet.providers.errors import ProviderError
from fleet.providers.reports import LIVE_STATES
from fleet.providers.utils import hostlist
from fleet.providers.utils.deadline import Deadline
from fleet.providers.utils.http import Http
from jobs.models import Job
from tests.fleet.providers.stand_ins import STAND_INS
from tests.integration.faults.hostile import MARKUP, assert_everything_shows
from tests.support.fake_slurm import job
from tests.support.loopback import LoopbackServer, send

SLOT = "@@hostile@@"
# What is spoiled, and the JSON that takes its place.
CASES = {
    "first date": ("date", b'"0001-01-01T00:00:00+14:00"'),
    "last date": ("date", b'"9999-12-31T23:59:59-12:00"'),
    "not finite": (float, b"NaN"),
    "negative": (float, b"-99999999999"),
    "huge": (float, b"9223372036854775807"),
    "giant": (float, b"1e308"),
    "odd text": (str, b'"a\\u0000b\\u202e' + json.dumps(MARKUP).encode()[1:]),
    "broken text": (str, b'"a\\ud800b\xff"'),
    "megabyte": (str, b'"' + b"x" * 2**20 + b'"'),
}
IDENTITIES = ("id", "job_id", "uid", "namespace", "address", "slug", "workspace", "workspaceId", "projectId")
# These feeds read their reply as one piece, so they fail with a message, and keep their last data.
READ_WHOLE = {"dhbw": {"nodes", "hours"}, "nosana": {"metrics"}}


def spoil(value, what, spared, inside=False):
    """Every suitable value in the first record of each list, but for its state and the `spared` keys."""
    if isinstance(value, list):
        return [spoil(value[0], what, spared, inside or isinstance(value[0], dict)), *value[1:]] if value else value
    if isinstance(value, dict):
        kept = lambda key: key in spared or key.lower().endswith(("state", "status", "phase"))  # noqa: E731
        return {key: item if kept(key) else spoil(item, what, spared, inside) for key, item in value.items()}
    if isinstance(value, str):
        is_date = value[:2] == "20" and value[4:5] == "-"
        return SLOT if inside and what == ("date" if is_date else str) else value
    return SLOT if inside and what is float and type(value) in (int, float) else value


def spoiling(server, what, text, spared):
    def answer(request):
        reply = server.answer(request)
        if callable(reply) or isinstance(reply[1], bytes):
            return reply
        if request.path.endswith("/clusters") and what is str:  # these names are the addresses of the other lists
            return reply
        body = json.dumps(spoil(reply[1], what, spared)).encode()
        return reply[0], body.replace(f'"{SLOT}"'.encode(), text), *reply[2:]

    return answer


def live():
    return set(Job.objects.filter(state__in=LIVE_STATES).values_list("native_id", flat=True))


@pytest.mark.scaled  # the stricter database
@pytest.mark.parametrize("kind", STAND_INS)
def test_one_bad_record_fails_no_feed(kind, add_provider, poll, api, browse):
    with closing(STAND_INS[kind]()) as server:
        provider, browser, failed = add_provider(server.settings(), "it", kind), browse("admin"), {}
        poll()
        before = live()
        for case, (what, text) in CASES.items():
            server.fault = spoiling(server, what, text, IDENTITIES)
            poll()
            assert what is str or before <= live(), case  # where a name is the identity, another is another job
            failing = [feed for feed in provider.feeds.all() if feed.failures]
            assert not any("gpudeck" in feed.error for feed in failing), case
            failed |= {(case, feed.name): feed.error[:150] for feed in failing}
            if case in ("odd text", "megabyte", "last date", "huge"):
                assert_everything_shows(api, browser, each=1)
        assert {feed for _, feed in failed} <= READ_WHOLE.get(kind, set()), failed
        server.fault = None
        poll()
        assert before <= live()


@pytest.mark.parametrize(
    ("packing", "pack"), [("gzip, gzip", lambda data: gzip.compress(gzip.compress(data))), ("deflate", zlib.compress)]
)
def test_a_packing_whose_size_cannot_be_watched_is_refused(packing, pack):
    with (
        closing(LoopbackServer(lambda it: send(it, 200, pack(bytes(2**22)), {"Content-Encoding": packing}))) as server,
        pytest.raises(ProviderError, match="compressed in another way"),
    ):
        Http({}, Deadline(20), max_bytes=2**20).request("GET", server.url, headers={})


RANGES = {
    "one range": ("n[1-999999999999]", "more than 100,000 hosts"),
    "many ranges": ("n" + "[1-999999999999]" * 60_000, "more than 255 characters"),
    "many lists": ("n[1-99999]," * 1000, "more than 100,000 hosts"),
    "long names": ("n" * 10_000 + "[1-99999]", "more than 255 characters"),
    "no ranges": ("n," * 2_000_000, "more than 100,000 hosts"),
}


@contextmanager
def allocating_at_most(mebibytes):
    """Spelling out millions of anything takes more."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", RANGES)
def test_a_host_list_of_millions_is_refused_without_spelling_it_out(case):
    text, said = RANGES[case]
    with allocating_at_most(15), pytest.raises(ValueError, match=said):
        hostlist.expand(text)


def test_an_array_of_millions_is_skipped_or_kept_as_one_row(slurm, provider, poll, api):
    arrays = {2: "0-99999999", 3: "0-4000000," * 50_000 + "1", 4: "0-4000000:2"}
    slurm.jobs += [job(n, "PENDING", array_job_id=n, array_task_string=tasks) for n, tasks in arrays.items()]
    api.items("jobs")  # the first request imports the API
    with allocating_at_most(15):
        poll("jobs")
        assert {item["native_id"]: item["tasks"] for item in api.items("jobs")} == {"1": 1, "4": 2_000_001}
        assert api.ask(4, "stop").status_code == 409  # its tasks would have to be spelt out
    assert [notice[:16] for notice in provider.feeds.get(name="jobs").notices] == [f"Skipped record {n}" for n in "23"]
