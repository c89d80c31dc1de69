"""Creating, moving and cancelling reservations on each real Slurm, from a login host in another time zone."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from fleet.polling.engine import online_adapter
from fleet.providers import Order, ProviderError
from fleet.providers.reports import ReservationReport

HOUR = timedelta(hours=1)
ELSEWHERE = ["env", "TZ=XST-05:30"]


def window(name, hours, nodes=("gpu01",), maintenance=True, **whose):
    start = datetime.now(UTC).replace(microsecond=0) + hours * HOUR
    return ReservationReport(name, start, start + HOUR, list(nodes), maintenance, **whose)


@pytest.fixture
def lab(each_lab):
    yield each_lab
    each_lab.cancel_submitted()
    for name in listed(each_lab):
        each_lab.run("scontrol", "delete", f"ReservationName={name}")


def listed(lab):
    text = lab.run("env", "SLURM_TIME_FORMAT=%s", "scontrol", "-o", "show", "reservation")
    rows = re.findall(r"^ReservationName=(.*?) (StartTime=.*)", text, re.MULTILINE)
    return {name: dict(re.findall(r"(\w+)=(\S*)", rest)) for name, rest in rows}


def times(row):
    return [datetime.fromtimestamp(int(row[key]), UTC) for key in ("StartTime", "EndTime")]


@pytest.fixture
def connect(lab, add_provider, poll):
    def adapter(route):
        provider = add_provider(lab.rest if route == "rest" else {"command_prefix": [*lab.prefix, *ELSEWHERE]})
        poll("nodes")
        provider.refresh_from_db()
        return online_adapter(provider, 120)

    return adapter


def carry_out(adapter, verb, wanted):
    order = Order(verb, {}, "", privileged=True)
    plan = adapter.plan_reservation(order, wanted)
    assert adapter.check_reservation(order, wanted, plan.expect).done is None
    plan.send()
    evidence = adapter.check_reservation(order, wanted, plan.expect)
    assert evidence.done, evidence.message
    assert evidence.reservations == adapter.fetch("nodes").reservations
    return {item.name: item for item in evidence.reservations}.get(wanted.name)


def routes(lab):
    return ["commands", "rest"] if lab.release == "26.05" else ["commands"]


def test_maintenance_is_made_over_running_jobs_moved_and_cancelled(lab, connect):
    for adapter in map(connect, routes(lab)):
        wanted = window("fix", 1, ["gpu01", "gpu02"])
        assert carry_out(adapter, "reserve", wanted) == replace(wanted, users=["root"])
        assert times(listed(lab)["fix"]) == [wanted.starts_at, wanted.ends_at]

        begun = carry_out(adapter, "move_reservation", window("fix", 0, ["gpu01", "gpu03"]))
        assert (listed(lab)["fix"]["Nodes"], lab.show(3)["JobState"]) == ("gpu[01,03]", "RUNNING")
        carry_out(adapter, "move_reservation", longer := replace(begun, ends_at=begun.ends_at + HOUR))
        assert times(listed(lab)["fix"])[1] == longer.ends_at

        assert carry_out(adapter, "cancel_reservation", longer) is None
        assert listed(lab) == {}


def test_one_made_with_scontrol_keeps_its_other_properties(lab, connect):
    for adapter in map(connect, routes(lab)):
        options = ["StartTime=now+2days", "Duration=60", "CoreCnt=2", "Accounts=nlp", "Flags=weekly,magnetic"]
        lab.run("scontrol", "create", "reservation", "ReservationName=our course", *options)
        before, [stored] = listed(lab)["our course"], adapter.fetch("nodes").reservations
        assert stored.magnetic
        moved = replace(stored, starts_at=stored.starts_at + HOUR, ends_at=stored.ends_at + 2 * HOUR)
        carry_out(adapter, "move_reservation", moved)
        after = listed(lab)["our course"]
        assert {key for key in before if before[key] != after[key]} == {"StartTime", "EndTime", "Duration"}
        carry_out(adapter, "cancel_reservation", moved)


def test_what_is_refused_changes_nothing(lab, connect):
    ours = window("ours", 20, maintenance=False, users=["alice"], accounts=["vision"])
    assert carry_out(connect("commands"), "reserve", ours) == ours
    lab.submit("--reservation=ours", until="PENDING")
    before = listed(lab)
    for adapter in map(connect, routes(lab)):
        for verb, wanted, words in [
            ("reserve", window("fix", 20.5), "overlap the reservation ours on gpu01"),
            ("reserve", window("OURS", 30), "already has a reservation named OURS"),
            ("reserve", window("fix", 30, ["gpu09"]), "no node named gpu09"),
            ("reserve", window("soon", 1, maintenance=False, users=["bob"]), "may still be running at its start"),
            ("reserve", window("who", 30, maintenance=False, users=["nemo"]), "does not know"),
            ("reserve", window("who", 30, maintenance=False, accounts=["nemo"]), "does not know one of these accounts"),
            ("move_reservation", window("ours", 1), "may still be running at its start"),
            ("cancel_reservation", ours, "Jobs run in this reservation, or wait for it"),
        ]:
            with pytest.raises(ProviderError) as refusal:
                carry_out(adapter, verb, wanted)
            assert words in refusal.value.explanation and not refusal.value.may_have_acted
            assert listed(lab) == before


def test_slurmrestd_alone_can_from_25_05_and_otherwise_the_line_to_type_does_it(lab, connect):
    adapter = connect("rest")
    assert {bool(ability.blocked) for ability in adapter.reservation_abilities().values()} == {lab.release != "26.05"}
    for verb, wanted in [("reserve", window("fix", 1, ["gpu01", "gpu02"])), ("move_reservation", window("fix", 3))]:
        lab.run(*ELSEWHERE, "sh", "-c", adapter.reservation_command(verb, wanted))
        assert adapter.fetch("nodes").reservations == [replace(wanted, users=["root"])]
    lab.run("sh", "-c", adapter.reservation_command("cancel_reservation", wanted))
    assert listed(lab) == {}
