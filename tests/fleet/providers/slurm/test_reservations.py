"""What is sent for a reservation, what is refused beforehand, and what confirms it."""

from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from fleet.providers import Cause, Order, ProviderError
from fleet.providers.reports import ReservationReport
from fleet.providers.slurm.adapter import SlurmAdapter
from fleet.providers.utils.deadline import Deadline
from tests.fleet.providers.slurm.records import reservation
from tests.support.fake_slurm import boxed

HOUR = timedelta(hours=1)
SCONTROL = """cd "$(dirname "$0")"; printf '%s\\n' "$@" >> calls"""


@pytest.fixture
def at():
    """The time so many hours from now."""
    now = datetime.now(UTC).replace(microsecond=0)
    return lambda hours: now + hours * HOUR


@pytest.fixture
def window(at):
    def make(start=2, end=3, name="fix", nodes=("gpu02",), maintenance=True, **more):
        return ReservationReport(name, at(start), end and at(end), list(nodes), maintenance, **more)

    return make


@pytest.fixture
def listed(slurm, at):
    def add(start=2, end=3, nodes="gpu02", **fields):
        times = {"start_time": boxed(int(at(start).timestamp())), "end_time": boxed(int(at(end).timestamp()))}
        slurm.reservations.append(reservation(nodes, **times, **fields))

    return add


@pytest.fixture
def connect(slurm):
    slurm.overrides["(POST|DELETE) slurm/reservation.*"] = (200, {"errors": []})

    def adapter(**settings):
        config = SlurmAdapter.with_defaults(slurm.settings(**settings))
        return SlurmAdapter(config, {"api": slurm.version}, Deadline(30))

    return adapter


def order(verb, **params):
    return Order(verb, params, "", privileged=True)


def refusal(adapter, verb, wanted, **params):
    with pytest.raises(ProviderError) as raised:
        adapter.plan_reservation(order(verb, **params), wanted).send()
    assert not raised.value.may_have_acted
    return raised.value.explanation


def test_maintenance_ignores_running_jobs_and_a_reservation_for_people_does_not(slurm, connect, window, at):
    for wanted in (window(), window(maintenance=False, users=["alice", "alice"], accounts=["vision"])):
        connect().plan_reservation(order("reserve"), wanted).send()
    both = {"name": "fix", "start_time": at(2).timestamp(), "end_time": at(3).timestamp(), "node_list": ["gpu02"]}
    assert [body for _, body in slurm.writes] == [
        both | {"users": ["root"], "flags": ["MAINT", "IGNORE_JOBS"]},
        both | {"users": ["alice"], "accounts": ["vision"]},
    ]


def test_a_start_of_minutes_ago_means_now(slurm, connect, window, at):
    connect().plan_reservation(order("reserve"), window(start=-0.1)).send()
    assert slurm.writes[0][1]["start_time"] >= at(0).timestamp()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"start": -1}, "start has passed"),
        ({"start": -0.1, "end": -0.05}, "end has passed"),
        ({"start": 3}, "end must come after"),
        ({"end": None}, "needs an end"),
        ({"end": 24 * 365 * 90}, "needs an end"),
        ({"nodes": []}, "at least one node"),
        ({"nodes": ["gpu02", "gpu77"]}, "no node named gpu77."),
        ({"maintenance": False}, "Name the users or the accounts"),
        ({"repeats": "daily"}, "only whole nodes, once"),
        ({"whole_nodes": False}, "only whole nodes, once"),
        ({"users": [f"user{number}" for number in range(5000)]}, "list of users is longer"),
        *(({"name": name}, "name has up to 64") for name in ("", "a Flags=x", "-M", "a,b", "a\n", "a" * 65)),
        *(({"nodes": [name]}, "node name") for name in ("ALL", "all", "gpu[01-02]", "a,b", "+gpu01", "-gpu01", "")),
        *(({"users": [name]}, "user name") for name in ("-alice", "+bob", "a,b", "a b", "a=b", "ALL", "é", "a\n")),
        ({"accounts": ["-nlp"]}, "account name"),
    ],
)
def test_a_bad_request_is_refused_and_nothing_is_sent(changes, words, slurm, connect, window):
    assert words in refusal(connect(), "reserve", window(**changes))
    assert slurm.writes == []


def test_the_name_of_one_without_nodes_is_taken_too(slurm, connect, window, listed):
    listed(nodes="", name="FIX")
    assert "already has" in refusal(connect(), "reserve", window())


@pytest.mark.parametrize(
    ("other", "clashes"),
    [
        ({"start": 2.9, "end": 5}, True),
        ({"start": 3, "end": 5}, False),
        ({"start": 1, "end": 2}, False),
        ({"nodes": "gpu01"}, False),
        ({"cores": {"gpu02": "0-1"}}, True),
        ({"start": 0.5, "end": 0.7, "flags": ["HOURLY"]}, True),
        ({"start": 0.5, "end": 0.7, "flags": ["WEEKLY"]}, False),
        ({"flags": ["TIME_FLOAT"]}, False),
    ],
)
def test_overlaps(other, clashes, slurm, connect, window, listed):
    listed(**other)
    if clashes:
        assert "overlap the reservation course on gpu02" in refusal(connect(), "reserve", window())
    else:
        connect().plan_reservation(order("reserve"), window()).send()
    assert len(slurm.writes) == (not clashes)


def test_a_move_makes_no_new_overlap_and_may_keep_an_old_one(slurm, connect, window, listed):
    listed(name="fix", flags=["WEEKLY"])
    listed(0, 5)
    listed(24 * 70 + 10, 24 * 70 + 14, name="far")
    assert "overlap the reservation far" in refusal(connect(), "move_reservation", window(11, 13))
    connect().plan_reservation(order("move_reservation"), window(3, 4)).send()
    assert [set(body) for _, body in slurm.writes] == [{"name", "start_time", "end_time"}]


def test_one_that_has_begun_can_only_last_longer(slurm, connect, window, listed, at):
    listed(-1, 3, name="fix")
    for wanted in (window(1, 4), window(-1, 2), window(-1, 4, nodes=["gpu01"])):
        assert "has begun" in refusal(connect(), "move_reservation", wanted)
    connect().plan_reservation(order("move_reservation"), window(-1, 4)).send()
    assert [body for _, body in slurm.writes] == [{"name": "fix", "end_time": at(4).timestamp()}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"flags": ["TIME_FLOAT"]}, "no start to move"), ({"cores": {"gpu02": "0"}}, "only a part of its nodes")],
)
def test_what_cannot_be_moved(fields, words, connect, window, listed):
    listed(name="fix", **fields)
    assert words in refusal(connect(), "move_reservation", window(4, 5, nodes=["gpu01"]))


@pytest.mark.parametrize("verb", ["move_reservation", "cancel_reservation"])
def test_one_that_is_gone_or_has_changed_is_left_alone(verb, slurm, connect, window, listed, at):
    assert "no longer lists" in refusal(connect(), verb, window())
    listed(name="fix")
    assert "have changed" in refusal(connect(), verb, window(), was=[at(2).timestamp(), at(4).timestamp()])
    assert slurm.writes == []
    connect().plan_reservation(order(verb, was=[int(at(2).timestamp()), int(at(3).timestamp())]), window()).send()
    assert len(slurm.writes) == 1


@pytest.mark.parametrize("name", ["007", "1e3", "0x10", "null", "No", "~7", ".."])
def test_a_name_that_slurmrestd_would_misread_goes_to_scontrol(name, slurm, connect, window, listed, tmp_path):
    listed(name=name)
    assert "misread" in refusal(connect(), "cancel_reservation", window(name=name))
    (tmp_path / "slurm.sh").write_text(SCONTROL)
    adapter = connect(command_prefix=["sh", str(tmp_path / "slurm.sh")])
    adapter.plan_reservation(order("cancel_reservation"), window(name=name)).send()
    assert (tmp_path / "calls").read_text().split() == ["scontrol", "delete", f"ReservationName={name}"]
    assert slurm.writes == []


@pytest.mark.parametrize(
    ("fields", "done"),
    [({}, True), ({"start": 1}, None), ({"end": 4}, None), ({"nodes": "gpu01"}, None), ({"flags": []}, None)],
)
def test_only_the_same_reservation_confirms(fields, done, connect, window, listed):
    adapter, wanted = connect(), window()
    plan = adapter.plan_reservation(order("reserve"), wanted)
    plan.send()
    assert adapter.check_reservation(order("reserve"), wanted, plan.expect).done is None
    listed(8, 9)
    listed(**{"name": "fix", "flags": ["MAINT"]} | fields)
    evidence = adapter.check_reservation(order("reserve"), wanted, plan.expect)
    assert (evidence.done, [item.name for item in evidence.reservations]) == (done, ["course", "fix"])


def test_a_vague_error_stays_open_unless_slurm_shows_that_nothing_was_made(slurm, connect, window):
    plan = connect().plan_reservation(order("reserve"), window(users=["nemo"]))
    vague = (500, {"errors": [{"error_number": -1, "error": "Unspecified error"}]})
    for route, cause in (("POST slurm/reservation", Cause.REFUSED), (".*", Cause.SERVER)):
        slurm.overrides = {route: vague}
        with pytest.raises(ProviderError) as raised:
            plan.send()
        assert raised.value.cause is cause


def test_an_old_slurmrestd_alone_gives_the_line_to_type(slurm, connect, window):
    slurm.version = 42
    adapter = connect()
    assert all("Use scontrol" in ability.blocked for ability in adapter.reservation_abilities().values())
    assert "Use scontrol" in refusal(adapter, "reserve", window())
    start = datetime.fromisoformat("2099-03-01T08:00:00+05:30").astimezone(UTC)
    wanted = ReservationReport("fix", start, start + HOUR, ["gpu02", "gpu01"], True)
    for at_start in (start, datetime.fromisoformat("2099-03-01T08:00:00+05:30")):
        assert adapter.reservation_command("reserve", replace(wanted, starts_at=at_start)) == (
            "env TZ=UTC scontrol create reservation ReservationName=fix StartTime=2099-03-01T02:30:00 "
            "EndTime=2099-03-01T03:30:00 'Nodes=gpu[01-02]' Users=root Flags=MAINT,IGNORE_JOBS"
        )
    assert "StartTime" not in adapter.reservation_command("move_reservation", window(-1, 4))
    assert adapter.reservation_command("reserve", replace(wanted, nodes=["ALL"])) == ""
    line = adapter.reservation_command("cancel_reservation", replace(wanted, name="a; b"))
    assert line == "scontrol delete 'ReservationName=a; b'"
