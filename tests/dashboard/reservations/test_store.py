"""Polls of reservations: stable rows, the order of reads, and what is kept of the past."""

from datetime import timedelta

from django.utils import timezone

from dashboard.tasks import prune
from fleet.models import Reservation
from fleet.polling.stores import store_reservations
from fleet.providers.reports import ReservationReport
from tests.dashboard.reservations.helpers import at, window
from tests.support.scripted import ago


def course(start, end, **fields):
    return ReservationReport("course", start, end, ["gpu02"], False, **fields)


def seen(provider, *reports):
    """A poll that follows the last without a gap."""
    provider.feeds.update(succeeded_at=timezone.now())
    return store_reservations(provider, reports, timezone.now())


def test_an_older_poll_does_not_undo_an_action(hpc, api, work):
    before = timezone.now()
    pk = work(api.post("reservations", window())).target_id
    assert not store_reservations(hpc, [], before)
    listing, before = [Reservation.objects.get(pk=pk).as_report()], timezone.now()
    work(api.post(f"reservations/{pk}/cancel"))
    assert not store_reservations(hpc, listing, before) and not Reservation.objects.exists()


def test_polls_leave_a_window_of_gpudecks_own_alone(kube, api, poll):
    api.post("reservations", window())
    poll()
    assert [(item["name"], item["listed"]) for item in api.items("reservations")] == [("fix", False)]


def test_each_repeat_is_kept_with_its_own_times(provider, clock):
    start, end, day = at(0), at(2), timedelta(days=1)
    assert seen(provider, course(start, end, repeats="daily"))
    assert not seen(provider, course(start, end, repeats="daily"))
    pk = Reservation.objects.get().pk
    clock.advance(hours=3)
    seen(provider, course(start + day, end + day, repeats="daily"))
    assert Reservation.objects.get().pk == pk
    assert Reservation.records.exclude(pk=pk).values_list("starts_at", "ended_at").get() == (start, end)


def test_a_name_that_is_used_again_is_another_reservation(provider, clock):
    start, end = at(0), at(1)
    seen(provider, course(start, end))
    pk = Reservation.objects.get().pk
    clock.advance(hours=2)
    assert not Reservation.objects.exists()
    seen(provider, course(at(1), at(2)))
    assert Reservation.objects.get().pk != pk and Reservation.records.get(pk=pk).ended_at == end


def test_one_that_went_during_a_gap_ends_at_its_last_sighting_and_is_pruned_in_time(provider, clock, settings):
    seen(provider, course(ago(60), at(9)))
    last = provider.feeds.get(name="nodes").succeeded_at
    clock.advance(hours=2)
    store_reservations(provider, [], timezone.now())
    prune()
    assert Reservation.records.get().ended_at == last
    clock.advance(days=settings.RETENTION_DAYS)
    prune()
    assert not Reservation.records.exists()
