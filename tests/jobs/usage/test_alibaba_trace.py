"""A production cluster's pods, most of which share a card. The figures were worked out from the file itself."""

import csv
from datetime import timedelta

import pytest

from fleet.providers.reports import JobReport, JobState
from tests.jobs.usage.helpers import HOUR, at, total

BEGINNING = at("2024-01-01 00:00")  # the trace counts seconds from a day that it does not name


def report_of(pod):
    created, scheduled, deleted = (
        BEGINNING + timedelta(seconds=int(pod[f"{event}_time"])) if pod[f"{event}_time"] else None
        for event in ("creation", "scheduled", "deletion")
    )
    gpus = int(pod["num_gpu"])
    return JobReport(
        native_id=pod["name"],
        state=JobState.STOPPED,
        gpus=gpus,
        cards=gpus * int(pod["gpu_milli"]) / 1000,
        submitted_at=created,
        started_at=scheduled,
        ended_at=deleted,
        listed=False,
    )


def test_shares_of_cards_are_billed_as_shares(samples, store):
    with (samples / "traces" / "alibaba-2023-pods.csv").open() as file:
        reports = [report_of(pod) for pod in csv.DictReader(file) if int(pod["num_gpu"])]
    store(*reports)
    line = total()
    assert line.jobs - line.never_started == 6203
    assert (line.billed_gpu_hours, line.uncertain_gpu_hours) == (pytest.approx(51_470.67, abs=0.005), 0)
    whole = sum(it.gpus * (it.ended_at - it.started_at).total_seconds() for it in reports if it.started_at)
    assert whole / HOUR == pytest.approx(59_612.21, abs=0.005)
