"""The same faults for the sources of readings, from the poll to the API. They have no paging and no job states."""

import os
from contextlib import closing
from datetime import timedelta

import pytest
from django.utils import timezone

from fleet import config
from fleet.models import Feed, Provider
from fleet.polling import engine
from fleet.polling.engine import online_adapter
from tests.standins.exporter import dcgm_page
from tests.standins.prometheus import FakePrometheus
from tests.support.fake_nvidia_smi import card, install, report
from tests.support.loopback import LoopbackServer, send

FAULTS = {
    "refused": ((401, b""), "credentials"),
    "429": ((429, b"", {"Retry-After": "120"}), "fewer requests"),
    "500": ((500, {"message": "boom"}), "500"),
    "502": ((502, b"<html><h1>Bad Gateway</h1></html>"), "502"),
    "html": ((200, b"<!doctype html><title>Sign in</title>", {"Content-Type": "text/html"}), "HTML|not from Prom"),
    "other json": ((200, "hello"), "not a metrics page|cut short"),
}


class Exporter(LoopbackServer):
    kind = "exporter"

    def __init__(self):
        self.page, self.reply, self.hangs = dcgm_page(), None, False
        super().__init__(self.respond)
        self.settings = {"targets": [f"{self.url}/metrics"]}

    def respond(self, handler):
        return self.closing.wait(120) if self.hangs else send(handler, *self.reply or (200, self.page.encode()))

    def clear(self):
        self.page = ""

    def add_novelties(self):
        self.page = self.page.replace("SM_CLOCK", "MOOD").replace('gpu="0"', 'gpu="0",mood="hibernating"')

    def corrupt(self):
        self.page = self.page.replace("} 97", "} NaN", 1)  # a line that breaks the format fails its whole target


class Prometheus(FakePrometheus):
    kind = "prometheus"

    def __init__(self):
        self.hangs = False
        super().__init__()
        self.settings = {"url": self.url}
        for index in "01":
            self.add("gpu01", age=0, value=97, gpu=index)

    def respond(self, handler):
        return self.closing.wait(120) if self.hangs else super().respond(handler)

    def clear(self):
        self.series = []

    def add_novelties(self):
        self.extra = {"novelty": {"nested": None}}
        self.series[0][0]["mood"] = "hibernating"

    def corrupt(self):
        self.series[0] = (self.series[0][0], 0, "busy")


@pytest.fixture(params=[Exporter, Prometheus], ids=lambda source: source.kind)
def source(request, add_provider, poll, api):
    """Polled once: two cards at 97%."""
    with closing(request.param()) as server:
        server.provider = add_provider(server.settings, "it", server.kind)
        poll("metrics")
        assert loads(api) == [97, 97]
        yield server


@pytest.fixture
def smi(tmp_path, monkeypatch, add_provider, poll, api):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    install(tmp_path, report(card(1, util="97 %"), card(2, util="97 %")))
    add_provider({}, "it", "nvidia-smi")
    poll("metrics")
    assert loads(api) == [97, 97]
    return lambda output: install(tmp_path, output)


def loads(api):
    return [gpu["util_pct"] for gpu in api.items("gpus")]


def feed():
    return Feed.objects.get(name="metrics")


def assert_fails_and_keeps_the_cards(poll, api, words):
    poll("metrics")
    assert feed().failures == 1
    assert any(choice in feed().error for choice in words.split("|")), feed().error
    assert len(loads(api)) == 2 and set(loads(api)) <= {97, None}
    assert api.items("providers")[0]["stale"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_answer_and_the_recovery(source, poll, api, fault):
    source.reply, words = FAULTS[fault]
    assert_fails_and_keeps_the_cards(poll, api, words)
    findings = config.test_connection(source.provider.adapter_class, source.settings)
    assert "error" in {finding.level for finding in findings}
    source.reply = None
    poll("metrics")
    assert (api.items("providers")[0]["stale"], loads(api)) == (False, [97, 97])


def test_a_429_is_waited_out(source, poll):
    source.reply = FAULTS["429"][0]
    poll("metrics")
    assert feed().due_at > timezone.now() + timedelta(seconds=100)


def test_a_time_out(source, poll, api, monkeypatch):
    monkeypatch.setattr(engine, "POLL_SECONDS", 0.3)
    source.hangs = True
    assert_fails_and_keeps_the_cards(poll, api, "did not finish")


def test_an_empty_answer_is_no_vanished_gpu(source, poll, api):
    source.clear()
    assert_fails_and_keeps_the_cards(poll, api, "empty|no data")


def fetched_loads():
    """From the adapter, because the store takes a second reading within half a second for a repeat."""
    metrics = online_adapter(Provider.objects.get(), 60).fetch("metrics")
    return [gpu.util_pct for reading in metrics.readings for gpu in reading.gpus]


def test_unknown_fields(source):
    source.add_novelties()
    assert fetched_loads() == [97, 97]


def test_one_value_that_is_no_number_costs_only_itself(source):
    source.corrupt()
    assert fetched_loads() == [None, 97]


@pytest.mark.parametrize(("output", "words"), [(bytes(range(256)), "It said"), (b"", "nothing"), (report(), "no GPU")])
def test_nvidia_smi_exits_0_with_garbage_or_nothing(output, words, smi, poll, api):
    smi(output)
    assert_fails_and_keeps_the_cards(poll, api, words)


def test_nvidia_smi_hangs(smi, poll, api, monkeypatch):
    smi(b"").write_text("#!/bin/sh\nexec sleep 600\n")
    monkeypatch.setattr(engine, "POLL_SECONDS", 0.3)
    assert_fails_and_keeps_the_cards(poll, api, "did not finish")


def test_nvidia_smi_with_unknown_fields_and_one_malformed_card(smi):
    smi(report(card(1, util="<very/>busy"), card(2, util="40 %", more="<mood><is>hibernating</is></mood>")))
    assert fetched_loads() == [None, 40]
