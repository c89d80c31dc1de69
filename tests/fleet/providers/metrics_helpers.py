"""Exporter and Prometheus adapters with checked settings, and the sample pages with their answers."""

import json
from pathlib import Path

import pytest

from fleet.providers.exporter.adapter import ExporterAdapter
from fleet.providers.prometheus.adapter import PrometheusAdapter
from fleet.providers.settings import SettingsError, clean_settings
from fleet.providers.utils.deadline import Deadline


def checked(adapter_class, values):
    cleaned = clean_settings(adapter_class.all_settings(), values, Path())
    if problems := adapter_class.settings_problems(cleaned):
        raise SettingsError(problems)
    return adapter_class.with_defaults(cleaned)


def exporter(*targets, seconds=60, **values):
    return ExporterAdapter(checked(ExporterAdapter, {"targets": list(targets), **values}), {}, Deadline(seconds))


def prometheus(url, **values):
    return PrometheusAdapter(checked(PrometheusAdapter, {"url": url, **values}), {}, Deadline(60))


def scrape(site, page):
    """The readings of one page, over real HTTP."""
    site.pages["/metrics"] = page
    return exporter(site.url).fetch("metrics").readings


def scrape_gpus(site, page):
    (reading,) = scrape(site, page)
    return reading.gpus


def assert_matches(found, expected):
    """Only what `expected` names, and decimals to 0.01."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_matches(found[key], value)
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_matches(one, other)
    else:
        assert found == (pytest.approx(expected, abs=0.01) if isinstance(expected, int | float) else expected)


def sample_pages(samples):
    expected = json.loads((samples / "expected.json").read_text())
    pages = {name: answers for name, answers in expected.items() if name.endswith(".prom")}
    assert len(pages) >= 13
    return pages
