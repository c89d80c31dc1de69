from datetime import datetime, timedelta

import pytest
from django.utils import timezone

from dashboard.wall.models import Display
from fleet.models import Provider, Quota
from fleet.polling.stores import store_quotas
from fleet.providers.errors import Cause, ProviderError
from tests.support.scripted import ago, batch, quota
from tests.support.web import words


def test_unlimited_zero_and_unknown_are_three_things(script, poll, api, browse):
    script.quotas = [
        quota("free", unlimited=True, used=3),
        quota("barred", limit=0, used=0),
        quota("vague", used=float("nan")),
        quota("busy", limit=10, used=6, reserved=3),
    ]
    poll()
    limits = [(item["limit"], item["unlimited"], item["used"], item["remaining"]) for item in api.items("quotas")]
    assert limits == [(None, True, 3, None), (0, False, 0, 0), (None, False, None, None), (10, False, 6, 1)]
    page = words(browse("viewer").get("/quotas/"))
    for row in ("No limit 3 - Unlimited", "None allowed 0 - 0", "Limit not known - - -", "1 GPU left 6 3 10"):
        assert row.replace("-", "\N{EN DASH}") in page
    script.quotas.pop()
    poll()
    assert len(api.items("quotas")) == 3


@pytest.mark.parametrize(
    ("used", "fields", "hours"),
    [
        ([10, 20, 30], {}, 7),
        ([90, 5, 15], {}, 17),  # the reset is neither use nor a refund
        ([10, 20, 30], {"resets_at": timezone.now() + timedelta(hours=6)}, None),
        ([10, 20, 30], {"accumulates": False}, None),
        ([30, 30, 30], {}, None),
        ([30], {}, None),
    ],
)
def test_when_it_runs_out(script, poll, api, used, fields, hours):
    poll()
    for hours_ago, amount in zip(range(len(used) - 1, -1, -1), used, strict=True):
        report = quota("q", limit=100, used=amount, **{"accumulates": True} | fields)
        store_quotas(Provider.objects.get(), [report], ago(3600 * hours_ago), "quotas")
    at = api.quota("q")["runs_out_at"]
    assert (at and round((datetime.fromisoformat(at) - timezone.now()) / timedelta(hours=1))) == hours


def test_a_balance_runs_out_too(script, poll):
    for hours_ago, left in ((2, 50), (0, 40)):
        store_quotas(Provider.objects.get(), [quota("q", remaining=left, accumulates=True)], ago(3600 * hours_ago))
    assert round((Quota.objects.get().runs_out_at - timezone.now()) / timedelta(hours=1)) == 8


def test_a_failing_or_withdrawn_feed_keeps_its_quotas_and_says_so(script, poll, api, browse):
    script.quotas = [quota("q", limit=4, used=1)]
    poll()
    for cause, offered in ((Cause.SERVER, True), (Cause.FORBIDDEN, False)):
        script.failing["quotas"] = ProviderError(cause, "No.")
        poll()
        (provider,) = api.items("providers")
        assert (provider["stale"], provider["feeds"][2]["offered"], api.quota("q")["stale"]) == (False, offered, True)
        assert "Stale: from" in words(browse("viewer").get("/quotas/"))
    assert "Not offered here" in words(browse("viewer").get("/providers/"))


def test_a_waiting_job_links_to_its_quota_and_the_overview_shows_ones_own(script, poll, api, browse):
    script.quotas = [
        quota("a&b", subject="vision", limit=4, used=4, project="vision"),
        quota("own", subject="alice", limit=2, used=0, members=("alice",)),
        quota("others", subject="nlp", limit=4, used=1, members=("bob",), project="vision"),
    ]
    script.jobs = [batch(state="queued", project="vision", reason="Over quota", waits_on="a&b")]
    poll()
    alice = browse("researcher", "alice")
    assert [row.item.subject for row in alice.get("/").context["quotas"]] == ["vision", "alice"]
    assert "/quotas/?provider=cloud&amp;q=a%26b" in alice.get(f"/jobs/{api.job('b1')['id']}/").text
    assert [row.item.key for row in alice.get("/quotas/?provider=cloud&q=a%26b").context["rows"]] == ["a&b"]


def test_a_limit_on_single_jobs_is_not_called_unknown_use(script, poll, browse):
    script.quotas = [quota("job", title="For one job", limit=4), quota("time", limit=9, accumulates=True)]
    poll()
    page = words(browse("viewer").get("/quotas/"))
    assert "For one job At most 4 GPUs" in page and page.count("Use not known") == 1


def test_people_read_gpu_hours_and_the_api_keeps_the_providers_unit(script, poll, api, browse, client):
    script.quotas = [
        quota("minutes", title="GPU time", unit="GPU-minutes", limit=6000, used=4530, members=("alice",)),
        quota("seconds", title="GPU time", unit="GPU-seconds", unlimited=True, used=90),
    ]
    poll()
    alice = browse("researcher", "alice")
    listed, overview, wall = map(words, (alice.get("/quotas/"), alice.get("/"), client.get(Display.add("hall"))))
    assert "75% used · 24.5 GPU-hours left 75.5" in listed and "No limit <0.1" in listed
    assert "75.5 of 100 75% used · 24.5 GPU-hours left" in overview
    assert "Quotas used minutes 75%" in wall and "24.5 GPU-hours left" in wall
    assert not any(unit in listed + overview + wall for unit in ("GPU-minutes", "GPU-seconds"))
    assert [api.quota("minutes")[name] for name in ("unit", "limit", "remaining")] == ["GPU-minutes", 6000, 1470]


def test_a_bar_is_filled_as_far_as_its_label_says(script, poll, browse):
    script.quotas = [quota("busy", limit=10, used=6, reserved=3)]
    poll()
    page = browse("viewer").get("/quotas/")
    assert "Share used" in words(page) and "90% used or reserved" in words(page)
    assert '<rect class="left" x="900" width="100"' in page.text
