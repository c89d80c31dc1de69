"""A 0 from a sensor that a card lacks is no reading."""

from datetime import UTC, datetime

import pytest

from fleet.providers.exporter.layouts import Layouts
from fleet.providers.exporter.targets import Target
from tests.fleet.providers.exporter.test_adapter import lines

AMD, DCGM, SMI = ('gpu_id="0"', "gpu_"), ('gpu="0"', "DCGM_FI_"), ('uuid="a"', "nvidia_smi_")


@pytest.mark.parametrize(
    ("exporter", "values", "field", "expected"),
    [
        (AMD, {"package_power": 0, "average_package_power": 41}, "power_w", 41),
        (AMD, {"package_power": 0, "average_package_power": 0, "power_usage": 38}, "power_w", 38),
        (AMD, {"package_power": 0, "average_package_power": 0}, "power_w", None),
        (AMD, {"junction_temperature": 0, "edge_temperature": 35}, "temp_c", 35),
        (AMD, {"gfx_activity": 80, "usage": 0}, "util_pct", 80),
        (AMD, {"total_vram": 65_520, "total_memory": 0}, "mem_total_mib", 65_520),
        (AMD, {"total_vram": 0, "used_vram": 0}, "mem_used_mib", None),
        (AMD, {"total_vram": 65_520, "used_vram": 0}, "mem_used_mib", 0),
        (DCGM, {"DEV_GPU_UTIL": 0, "PROF_GR_ENGINE_ACTIVE": 0.5}, "util_pct", 50),
        (DCGM, {"DEV_GPU_UTIL": 0, "PROF_GR_ENGINE_ACTIVE": 0}, "util_pct", 0),
        (DCGM, {"DEV_GPU_UTIL": 0, "DEV_GPU_TEMP": 30}, "util_pct", 0),
        (DCGM, {"DEV_POWER_USAGE": 250, "DEV_BOARD_POWER_WATTS": 0}, "power_w", 250),
        (SMI, {"power_draw_watts": 0, "power_draw_instant_watts": 70}, "power_w", 70),
        (SMI, {"clocks_event_reasons_active": 0, "clocks_event_reasons_hw_slowdown": 1}, "throttle", 8),
    ],
)
def test_another_source_of_the_figure_is_taken(exporter, values, field, expected):
    page, reader = lines(*exporter, **values).encode(), Layouts()
    for _ in ("parsed", "by its layout"):
        [reading] = reader.read(page, Target("http://gpu01/metrics"), datetime.now(UTC)).readings
        assert getattr(reading.gpus[0], field) == expected
