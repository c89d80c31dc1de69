"""Asking a what-if and reading its result: on the page, in the API and as a file."""

import csv
import io
from html import unescape

import msgspec
import pytest
from django.utils.html import strip_tags

from fleet.deletion import delete_provider
from fleet.models import AuditEntry
from jobs.capacity.replay import questions
from jobs.capacity.replay.models import Replay, State
from jobs.capacity.replay.results import Shift
from tests.support.replays import FIRST, LAST, PERIOD, Past, answered, congested

pytestmark = pytest.mark.django_db
DAYS = {"first": str(FIRST), "last": str(LAST)}


@pytest.fixture
def fleet():
    hpc, cloud, desks = Past(), Past("cloud"), Past("desks", kinds=["process"])
    hpc.node("gpu01", partitions=("debug", "gpu"))
    hpc.node("gpu02")
    hpc.node("big01", partitions=("large",))
    hpc.node("old01", model="v100")
    cloud.node("gpu01", model="NVIDIA-L40S", partitions=())
    cloud.node("pool-a", model="NVIDIA-L40S", partitions=())
    desks.node("desk", model="RTX 4090")


def text_of(response):
    assert response.status_code == 200
    return " ".join(unescape(strip_tags(response.content.decode().replace("<", " <"))).split())


def rows_of(response):
    return list(csv.DictReader(io.StringIO(b"".join(response.streaming_content).decode("utf-8-sig"))))


@pytest.mark.parametrize(
    ("body", "question"),
    [
        ({"add_gpus": 16, "model": "H100", "partition": "gpu"}, "With 16 more H100 in debug, gpu at hpc"),
        ({"add_gpus": 8, "model": "l40s"}, "With 8 more L40S at cloud"),
        ({"remove_nodes": ["gpu[01-02]", "gpu02"]}, "Without gpu[01-02] at hpc"),
        ({"remove_nodes": ["gpu01"], "provider": "cloud"}, "Without gpu01 at cloud"),
        (
            {"remove_nodes": ["old01"], "add_gpus": 4, "partition": "large"},
            "With 4 more H100 in large and without old01 at hpc",
        ),
    ],
)
def test_a_question_is_stored_and_a_worker_woken(
    fleet, api, body, question, enqueued, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks(execute=True):
        reply = api.post("capacity/replays", PERIOD | body)
    assert (reply.status_code, reply.json()["question"], reply.json()["state"]) == (202, question, "queued")
    assert api.items("capacity/replays") == [reply.json()]
    assert enqueued == [("polls",)]
    assert AuditEntry.objects.get(target_type="replay").target_label == question


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({}, "Say how many GPUs to add, or which nodes to remove."),
        ({"model": "v100", "remove_nodes": ["old01"]}, "Say how many GPUs"),
        ({"add_gpus": -1}, "between 1 and 100,000"),
        ({"add_gpus": 10**30}, "between 1 and 100,000"),
        ({"add_gpus": 8, "model": "h100"}, "which GPUs are meant: H100 in debug, gpu at hpc; H100 in large at hpc."),
        ({"add_gpus": 8, "model": "B200"}, "There is no 'B200' to add to. There are: L40S at cloud; H100"),
        ({"add_gpus": 8, "model": "v100", "partition": "large"}, "There is no 'v100' in 'large'"),
        ({"add_gpus": 8, "provider": "desks"}, "No provider named 'desks' has a queue for GPUs. These do: cloud, hpc."),
        ({"remove_nodes": ["gpu[02-09]"]}, "no node with GPUs named gpu03, gpu04, gpu05, gpu06, gpu07 and 2 more."),
        ({"remove_nodes": ["pool-a"], "provider": "hpc"}, "no node with GPUs at hpc named pool-a."),
        ({"remove_nodes": ["gpu01"]}, "Say which provider is meant. These have such nodes: cloud, hpc."),
        ({"remove_nodes": ["old01", "pool-a"]}, "belong to different providers"),
        ({"remove_nodes": ["gpu[01"]}, "unbalanced brackets"),
        ({"remove_nodes": ["gpu[1-99999999]"]}, "more than 10,000 hosts"),
        ({"remove_nodes": ["g" * 10_001]}, "more than 10,000 characters"),
        ({"remove_nodes": ["gpu\0"]}, "plain text"),
        ({"add_gpus": 8, "from": "2024-04-01"}, "ends before it begins"),
        ({"add_gpus": 8, "from": "2999-01-01", "to": "2999-01-02"}, "has not begun"),
    ],
)
def test_a_bad_question_is_named_and_not_stored(fleet, api, body, problem):
    reply = api.post("capacity/replays", PERIOD | body)
    assert (reply.status_code, Replay.objects.count()) == (422, 0)
    assert problem in str(reply.json()["detail"])


def test_questions_are_limited_for_each_person_and_in_all(fleet, api_of, monkeypatch):
    def statuses(name, count):
        api = api_of("operator", name)
        return [api.post("capacity/replays", {"add_gpus": 1, "model": "v100"}).status_code for _ in range(count)]

    monkeypatch.setattr(questions, "OPEN_IN_ALL", 4)
    monkeypatch.setattr(questions, "DAILY_FOR_EACH", 4)
    assert (statuses("ann", 4), statuses("bob", 2)) == ([202, 202, 202, 429], [202, 429])
    Replay.objects.update(state=State.CANCELLED)
    assert statuses("ann", 2) == [202, 429]


def test_the_form_asks_and_the_page_follows_until_it_is_over(fleet, browse):
    client = browse("operator")
    form = client.get("/capacity/", PERIOD).context["form"]
    places = {label: value for value, label in form.fields["place"].choices}
    assert list(places) == [
        "L40S at cloud (has 8)",
        "H100 in debug, gpu at hpc (has 8)",
        "H100 in large at hpc (has 4)",
        "V100 in gpu at hpc (has 4)",
    ]
    assert (form["first"].value(), form["last"].value()) == (FIRST, LAST)
    page = client.post(
        "/capacity/replays/", DAYS | {"add_gpus": 16, "place": places["H100 in large at hpc (has 4)"]}
    ).url
    assert "With 16 more H100 in large at hpc" in (shown := text_of(client.get(page))) and "waits for a worker" in shown
    assert client.get(f"{page[:-1]}.csv").status_code == 409
    Replay.objects.update(state=State.RUNNING, progress=0.427)
    assert "42%" in text_of(client.get(f"{page}progress/"))
    assert "was cancelled" in text_of(client.post(f"{page}cancel/", follow=True))
    assert client.get(f"{page}progress/").headers["HX-Refresh"] == "true"


def test_the_form_comes_back_with_what_was_typed(fleet, browse):
    client, typed = browse("operator"), DAYS | {"remove_nodes": "<b>gpu9"}
    reply = client.post("/capacity/replays/", typed)
    assert "named <b>gpu9." in text_of(reply) and b'value="&lt;b&gt;gpu9"' in reply.content
    assert "no longer has these GPUs" in text_of(client.post("/capacity/replays/", DAYS | {"place": "gone"}))
    cloud = next(iter(reply.context["form"].places))
    mixed = DAYS | {"add_gpus": 4, "place": cloud, "remove_nodes": "gpu01", "provider": "hpc"}
    assert "must be at one provider" in text_of(client.post("/capacity/replays/", mixed))


def test_a_site_without_a_queue_gets_no_form(browse, api):
    assert "A replay needs a provider with a queue" in text_of(browse("admin").get("/capacity/replays/"))
    assert "nothing to replay" in api.post("capacity/replays", {"add_gpus": 1}).json()["detail"]


def test_anyone_reads_the_answer_beside_the_match_and_it_names_nobody(person, browse, api_of, settings):
    settings.PRIVATE_JOBS = True
    congested()
    replay, client = answered(person("operator", "olga"), add_gpus=4), browse("viewer")
    sentence = "The mean wait for GPUs would have fallen from 10 min to 0 s."
    page = text_of(client.get(f"/capacity/replays/{replay.pk}/"))
    for words in (sentence, "Demand is taken as fixed", "Mean wait 10 min 10 min 0%", "33% From 67%", "Good match"):
        assert words in page
    assert "the nodes are not known" not in page and "did not see the cause of 100% of the waiting" in page
    assert sentence in (report := text_of(client.get("/capacity/", PERIOD))) and "GPUs to add" not in report
    found = api_of("viewer").get(f"capacity/replays/{replay.pk}")
    assert (found["summary"], found["verdict"], found["scope"]["since"]) == (sentence, "good", "2024-03-01T00:00:00Z")
    assert found["answer"]["mean"] == {"before": 600, "low": 0, "high": 0}
    assert [check["reproduced"] for check in found["match"]["checks"]] == [True] * 4
    rows = rows_of(client.get(f"/capacity/replays/{replay.pk}.csv"))
    assert rows == rows_of(api_of("viewer").client.get(f"/api/v1/capacity/replays/{replay.pk}.csv"))
    means = [row for row in rows if (row["group"], row["figure"]) == ("", "mean_wait_seconds")]
    assert [(row["part"], row["happened"], row["replayed"], row["changed_high"]) for row in means] == [
        ("answer", "", "600.0", "0.0"),
        ("match", "600.0", "600.0", ""),
    ]
    assert not any(name in f"{page}{found}{rows}" for name in ("olga", "alice", "vision"))


def test_a_poor_match_gives_no_answer_anywhere(person, browse, api):
    past = Past()
    past.node("gpu01", gpus=8)
    past.pairs(wait=0.6)
    replay = answered(person("operator"), add_gpus=4)
    page = text_of(browse("viewer").get(f"/capacity/replays/{replay.pk}/"))
    assert "its mean wait is 0 s, and the real one was 18 min" in page and "too far" in page
    assert "Changed fleet" not in page
    found = api.get(f"capacity/replays/{replay.pk}")
    assert (found["verdict"], found["answer"], found["summary"][:10]) == ("poor", None, "No answer.")
    rows = rows_of(api.client.get(f"/api/v1/capacity/replays/{replay.pk}.csv"))
    assert {row["changed_high"] for row in rows} == {""} and "answer" not in {row["part"] for row in rows}


def test_the_page_says_what_is_not_known_and_what_no_longer_fits(person, browse):
    past, client = Past(), browse("viewer")
    past.node("gpu01", since=48)
    past.pairs()
    page = text_of(client.get(f"/capacity/replays/{answered(person('operator'), remove_nodes='gpu01').pk}/"))
    assert "Only 3 Mar 2024, 00:00 to 11 Mar 2024, 00:00 counts." in page
    assert "None of the 384 jobs could have run." in page and "(384 no longer fit)" in page
    short = answered(person("operator"), FIRST, FIRST.replace(day=5), add_gpus=1)
    page = text_of(client.get(f"/capacity/replays/{short.pk}/"))
    assert "gpudeck knew the nodes for 3 d of this period, and a replay needs 7 days." in page


def test_the_summary_warns_of_unchecked_waits_and_of_work_that_is_left_over(person, api):
    past = Past()
    past.node("gpu01")
    past.node("gpu02")
    past.store(*(past.job(at, at, at + 0.75) for at in range(240) for _ in range(2)))
    summary = api.get(f"capacity/replays/{answered(person('operator'), remove_nodes='gpu02').pk}")["summary"]
    assert "could not be checked against real ones. At the period's end, 159 jobs would still" in summary


def test_one_that_is_over_cannot_be_cancelled_and_goes_with_its_provider(person, api):
    past = Past()
    past.node("gpu01")
    replay = answered(person("operator"), add_gpus=4)
    assert api.post(f"capacity/replays/{replay.pk}/cancel").status_code == 409
    delete_provider(past.provider)
    assert api.items("capacity/replays") == []


def test_a_range_and_a_wait_that_is_not_reproduced_read_as_such(person, browse, api):
    congested()
    replay = answered(person("operator"), add_gpus=4)
    result = replay.result
    result.answer.mean, result.answer.median, result.match.checks[1].real = Shift(600, 60, 300), None, 200
    result.match.checks[1].allowed = 500
    Replay.objects.update(stored_result=msgspec.json.encode(result).decode())
    page = text_of(browse("viewer").get(f"/capacity/replays/{replay.pk}/"))
    for words in ("from 10 min to between 1 min and 5 min.", "Median wait Not reproduced", "90% to", "not reproduced"):
        assert words in page
    rows = rows_of(api.client.get(f"/api/v1/capacity/replays/{replay.pk}.csv"))
    medians = [row for row in rows if (row["group"], row["figure"]) == ("", "median_wait_seconds")]
    assert [(row["changed_low"], row["text"]) for row in medians] == [("", "not reproduced")] * 2
