"""Reading nvidia-smi's XML."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.providers.errors import Cause, ProviderError
from fleet.providers.nvidia_smi import jobs, schemas
from fleet.providers.nvidia_smi.metrics import parse_host
from fleet.providers.nvidia_smi.schemas import parse_report
from fleet.providers.reports import BELIEVABLE
from tests.fleet.providers.nvidia_smi.helpers import tags
from tests.support.fake_nvidia_smi import card, process, report

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
WHOLE = report(card(1, process(7, "/usr/bin/python train.py")), card(2)).decode()


def reading(text):
    [found] = parse_report(report(text).decode()).cards
    return found.reading


@pytest.mark.parametrize(
    ("name", "programs", "health"),
    [
        ("a100-sxm4-v12", [], (0, 0, None, None)),
        ("a10g", [], (1, 0, 0, None)),
        ("quadro-p400", [], (1, None, None, None)),
        ("rtx-4000-sff-ada-v13", ["python", "chromium"], (1, None, 0, None)),
        ("tesla-t4", ["python"], (0, 0, None, 0)),
    ],
)
def test_processes_and_health_in_captures(name, programs, health, samples):
    [found] = parse_report((samples / f"nvidia-smi/{name}.xml").read_text()).cards
    gpu = found.reading
    assert (list(found.processes.values()), gpu.in_use) == (programs, bool(programs))
    assert (gpu.throttle, gpu.ecc_uncorrected, gpu.remapped_rows, gpu.retired_pages) == health


@pytest.mark.parametrize("word", ["throttle", "event"])
def test_throttle_bits(word):
    states = {"gpu_idle": "Not Active", "sw_power_cap": "Active", "hw_thermal_slowdown": "Active", "sync_boost": "N/A"}
    reasons = tags(**{f"clocks_{word}_reason_{name}": state for name, state in states.items()})
    assert reading(card(more=tags(**{f"clocks_{word}_reasons": reasons}))).throttle == 0x44


@pytest.mark.parametrize(
    "volatile",
    [
        tags(single_bit=tags(device_memory=5, total=5), double_bit=tags(device_memory=3, total=3)),
        tags(sram_correctable=1, sram_uncorrectable=1, dram_correctable=4, dram_uncorrectable=2),
        tags(sram_uncorrectable_parity=1, sram_uncorrectable_secded=2, dram_correctable=5, dram_uncorrectable="N/A"),
    ],
)
def test_volatile_ecc_of_each_generation(volatile):
    gpu = reading(card(more=tags(ecc_errors=tags(volatile=volatile, aggregate=tags(dram_uncorrectable=99)))))
    assert (gpu.ecc_corrected, gpu.ecc_uncorrected) == (5, 3)


def test_remaps_and_retired_pages():
    rows = tags(remapped_row_corr=1, remapped_row_unc=2, remapped_row_pending="Yes", remapped_row_failure="No")
    pages = tags(multiple_single_bit_retirement=tags(retired_count=4), double_bit_retirement=tags(retired_count=7))
    gpu = reading(card(more=tags(remapped_rows=rows, retired_pages=pages + tags(pending_blacklist="Yes"))))
    assert (gpu.remapped_rows, gpu.remap_pending, gpu.remap_failed) == (3, True, False)
    assert (gpu.retired_pages, gpu.retirement_pending) == (11, True)


def test_compute_instances_of_one_slice_count_once():
    device = tags(mig_device=tags(gpu_instance_id=2, fb_memory_usage=tags(used="9 MiB")))
    assert [(item.id, item.mem_used_mib) for item in reading(card(more=tags(mig_devices=device * 2))).mig] == [(2, 9)]


@pytest.mark.parametrize(
    ("listing", "driver", "in_use"),
    [
        ("", "N/A", False),
        ("N/A", "N/A", None),
        ("Not Supported", "N/A", None),
        (process(1, kind="G"), "N/A", False),
        (process(1, kind="M+C"), "N/A", True),
        (process(1, kind="C+G"), "N/A", True),
        (process(1, kind="C+G"), "WDDM", False),
    ],
)
def test_in_use(listing, driver, in_use):
    assert reading(card(1, listing, more=tags(driver_model=tags(current_dm=driver)))).in_use is in_use


@SEEDED
@given(st.integers(0, len(WHOLE.rstrip()) - 1))
def test_a_truncated_report_is_refused(length):
    with pytest.raises(ProviderError) as caught:
        parse_report(WHOLE[:length])
    assert "train.py" not in str(caught.value)


@SEEDED
@given(st.integers(0, len(WHOLE)), st.integers(0, 40), st.text() | st.text("<>/&;gpu0-. "))
def test_a_damaged_report_is_read_or_refused(start, length, garbage):
    try:
        found = parse_report(WHOLE[:start] + garbage + WHOLE[start + length :])
    except ProviderError as error:
        assert error.cause is Cause.BAD_REPLY
    else:
        assert all(item.reading.util_pct is None or 0 <= item.reading.util_pct <= 100 for item in found.cards)


@SEEDED
@given(st.text(), st.text())
def test_banners_and_arguments_change_nothing(banner, arguments):
    assert parse_report(banner + WHOLE.replace("train.py", arguments) + banner) == parse_report(WHOLE)


@SEEDED
@given(st.text())
def test_garbage_is_nothing(text):
    with pytest.raises(ProviderError):
        parse_report(text)
    assert (parse_host(text), jobs.parse_identities(text, {})) == (None, {})


@SEEDED
@given(st.sampled_from([("util_pct", "%"), ("mem_mib", "MiB"), ("temp_c", "C"), ("power_w", "W")]), st.floats())
def test_a_number_is_read_if_it_is_believable(unit, number):
    kind, symbol = unit
    low, high = BELIEVABLE[kind]
    text = f"{number:.2f}"
    believed = low <= float(text) <= high and not text.startswith("-")
    assert schemas.measure(kind, f"{text} {symbol}") == (float(text) if believed else None)
    assert schemas.measure(kind, f"{text} furlongs") is None


@SEEDED
@given(st.text() | st.text("0123456789.e-[] "))
def test_any_text_is_a_count_or_unknown(text):
    assert schemas.count(text) is None or schemas.count(text) == float(schemas.bare(text))
