"""The metrics that are read, under every name that an exporter release gives them."""

import re
from functools import lru_cache
from typing import NamedTuple

DCGM, SMI, AMD, NODE = "dcgm-exporter", "nvidia_gpu_exporter", "device-metrics-exporter", "node_exporter"
PER_MIB = 1 / 2**20


class Metric(NamedTuple):
    exporter: str
    field: str  # empty if it only shows that a card is there
    kind: str = "count"  # of BELIEVABLE, for a GPU's metric
    scale: float = 1.0


# nvidia_gpu_exporter's flags, as NVML's bits.
THROTTLE_BITS = {
    "gpu_idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}

_KINDS = {
    **dict.fromkeys(("util", "engine"), "util_pct"),
    **dict.fromkeys(("used", "free", "reserved", "total"), "mem_mib"),
    **dict.fromkeys(("temp", "edge_temp"), "temp_c"),
    **dict.fromkeys(("power", "average_power", "instant_power"), "power_w"),
}


def _table(exporter: str, prefix: str = "", scale: float = 1.0, **fields: str) -> dict[str, Metric]:
    return {
        prefix + name: Metric(exporter, field, _KINDS.get(field, "count"), scale)
        for field, names in fields.items()
        for name in names.split()
    }


_DCGM = {
    # Where there are two names, the second is that of dcgm-exporter 4.9.
    **_table(
        DCGM,
        "DCGM_FI_DEV_",
        util="GPU_UTIL",
        used="FB_USED",
        free="FB_FREE",
        reserved="FB_RESERVED",
        total="FB_TOTAL",
        temp="GPU_TEMP GPU_TEMP_CELSIUS",
        power="POWER_USAGE BOARD_POWER_WATTS",
        throttle="CLOCK_THROTTLE_REASONS CLOCKS_EVENT_REASONS",
        xid="XID_ERRORS XID_ERROR",
        ecc_corrected="ECC_SBE_VOL_TOTAL",
        ecc_uncorrected="ECC_DBE_VOL_TOTAL",
        rows_correctable="CORRECTABLE_REMAPPED_ROWS ROW_REMAP_CORRECTABLE_TOTAL",
        rows_uncorrectable="UNCORRECTABLE_REMAPPED_ROWS ROW_REMAP_UNCORRECTABLE_TOTAL",
        remap_pending="ROW_REMAP_PENDING",
        remap_failed="ROW_REMAP_FAILURE ROW_REMAP_FAILED",
        pages_single="RETIRED_SBE PAGE_RETIRED_SBE_TOTAL",
        pages_double="RETIRED_DBE PAGE_RETIRED_DBE_TOTAL",
        pages_pending="RETIRED_PENDING PAGE_RETIRED_PENDING",
    ),
    **_table(
        DCGM, "DCGM_FI_", 100, util="DEV_GPU_UTIL_RATIO", engine="PROF_GR_ENGINE_ACTIVE PROF_GR_ENGINE_UTIL_RATIO"
    ),
    **_table(
        DCGM,
        "DCGM_FI_DEV_FB_",
        PER_MIB,
        used="USED_BYTES",
        free="FREE_BYTES",
        reserved="RESERVED_BYTES",
        total="CAPACITY_BYTES",
    ),
    **_table(DCGM, xid_count="DCGM_EXP_XID_ERRORS_COUNT"),
    # Releases 1.x.
    **_table(DCGM, "dcgm_", 100, engine="fi_prof_gr_engine_active"),
    **_table(
        DCGM,
        "dcgm_",
        info="gpu_info",
        util="gpu_utilization",
        used="fb_used",
        free="fb_free",
        total="fb_total",
        temp="gpu_temp",
        power="power_usage",
        xid="xid_errors",
        ecc_corrected="ecc_sbe_volatile_total",
        ecc_uncorrected="ecc_dbe_volatile_total",
        pages_single="retired_pages_sbe",
        pages_double="retired_pages_dbe",
        pages_pending="retired_pages_pending",
    ),
}

_SMI = {
    **_table(SMI, "nvidia_smi_", 100, util="utilization_gpu_ratio"),
    **_table(
        SMI,
        "nvidia_smi_memory_",
        PER_MIB,
        used="used_bytes",
        free="free_bytes",
        reserved="reserved_bytes",
        total="total_bytes",
    ),
    **_table(
        SMI,
        "nvidia_smi_",
        info="gpu_info",
        index="index",
        processes="compute_apps",
        temp="temperature_gpu",
        power="power_draw_watts",
        average_power="power_draw_average_watts",
        instant_power="power_draw_instant_watts",
        throttle="clocks_throttle_reasons_active clocks_event_reasons_active",
        ecc_corrected="ecc_errors_corrected_volatile_total",
        ecc_uncorrected="ecc_errors_uncorrected_volatile_total",
        rows_correctable="remapped_rows_correctable",
        rows_uncorrectable="remapped_rows_uncorrectable",
        remap_pending="remapped_rows_pending",
        remap_failed="remapped_rows_failure",
        pages_single="retired_pages_single_bit_ecc_count",
        pages_double="retired_pages_double_bit_count",
        pages_pending="retired_pages_pending",
    ),
    **{
        f"nvidia_smi_clocks_{word}_reasons_{reason}": Metric(SMI, reason)
        for word in ("throttle", "event")
        for reason in THROTTLE_BITS
    },
}

# A site may put a prefix of its own before these.
_AMD = _table(
    AMD,
    "gpu_",
    util="gfx_activity",
    used="used_vram",
    free="free_vram",
    total="total_vram",
    temp="junction_temperature",
    edge_temp="edge_temperature",
    power="package_power",
    average_power="average_package_power",
    ecc_corrected="ecc_correct_total",
    ecc_uncorrected="ecc_uncorrect_total",
)
# With a prefix, these could be any other exporter's.
_AMD_PLAIN = _table(AMD, "gpu_", util="usage", total="total_memory", instant_power="power_usage")

_NODE = {
    **_table(NODE, "node_", info="uname_info", load1="load1", cpu_seconds="cpu_seconds_total"),
    **_table(NODE, "node_memory_", PER_MIB, mem_total="MemTotal_bytes", mem_available="MemAvailable_bytes"),
    **_table(NODE, "node_filesystem_", PER_MIB, disk_total="size_bytes", disk_available="avail_bytes"),
    # What a query works out. No exporter uses a colon.
    **_table(NODE, "gpudeck:", cpu_count="cpu_count", cpu_pct="cpu_pct"),
}

METRICS = {**_DCGM, **_SMI, **_AMD, **_AMD_PLAIN, **_NODE}
_PREFIXED = re.compile(rf"\w*({'|'.join(_AMD)})", re.ASCII)


@lru_cache(maxsize=4096)
def metric(name: str) -> Metric | None:
    if name in METRICS:
        return METRICS[name]
    if name.startswith(("DCGM_FI_DEV_", "DCGM_FI_PROF_")):
        return Metric(DCGM, "")
    prefixed = _PREFIXED.fullmatch(name)
    return _AMD[prefixed[1]] if prefixed else None


def pattern(*, history: bool) -> str:
    """A regular expression for the names of which a node or a GPU has one series each."""
    fields = {*_KINDS, "info", "index"} if history else {item.field for item in METRICS.values()}
    gpus = [name for name, item in METRICS.items() if item.exporter != NODE and item.field in fields]
    hosts = [name for name, item in _NODE.items() if item.field in ("info", "load1", "mem_total", "mem_available")]
    prefixed = "|".join(name for name in gpus if name in _AMD)
    return "|".join([*(name for name in gpus if name not in _AMD), *hosts, f"[a-zA-Z0-9_]*({prefixed})"])
