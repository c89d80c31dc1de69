"""Figures whose units Lightning does not publish. Each is taken only where its value settles the unit."""

import re

from fleet.providers.lightning import wire
from fleet.providers.reports import believable

MAX_GPUS = 64  # on one machine
# What the drivers of the T4, L4, A100 40 GB, L40S, A100 80 GB, H100, RTX PRO 6000, H200 and B200 report.
CARD_MIB = (15_360, 23_034, 40_960, 46_068, 81_920, 81_559, 97_887, 143_771, 183_359)
_GPU_MACHINE = re.compile(r"lit-([a-z][0-9]+s?|rtx-6000-pro)x?(-[0-9]+gb)?-([1-8])(-small)?")
_CPU_MACHINE = re.compile(r"cpu-[0-9]+|data-prep-[a-z-]+")
_MIB_IN = {"Ki": 1 / 1024, "Mi": 1, "Gi": 1024, "Ti": 1024**2}


def machine_gpus(name: str | None) -> tuple[int | None, str]:
    """The count and model in one of Lightning's own machine names, such as lit-l4-2."""
    if match := _GPU_MACHINE.fullmatch(name or ""):
        return int(match[3]), (match[1] + (match[2] or "")).replace("-", " ").upper()
    return 0 if _CPU_MACHINE.fullmatch(name or "") else None, ""


def spec_gpus(spec: wire.Spec) -> tuple[int | None, str]:
    count, model = machine_gpus(spec.instance_name)
    if count is None:
        count, model = machine_gpus(spec.instance_type)
    given = spec.resources or wire.Resources()
    # A `gpu` of 0 is also what an unset field looks like.
    return given.gpu if given.gpu and 0 < given.gpu <= MAX_GPUS else count, given.gpu_type or model


def card_memory(used: float | None, total: float | None) -> tuple[float | None, float | None]:
    """In MiB, if the total is a known card's size in MiB, KiB or bytes. The driver's reserve may be missing from it."""
    for per_mib in (1, 2**10, 2**20):
        if total and any(0.96 <= total / per_mib / size <= 1.005 for size in CARD_MIB):
            return used / per_mib if used is not None and 0 <= used <= total else None, total / per_mib
    return None, None


def watts(power: float | None) -> float | None:
    """As milliwatts, these would be less than any card draws."""
    return power if power is not None and 5 <= power <= 2000 else None


def percent(value: float | None, scale_known: bool) -> float | None:
    """Until some value has been above 1, the scale could be 0 to 1."""
    return believable("util_pct", value) if scale_known or value == 0 else None


def whole(text: str | None, most: int) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) and int(text) <= most else None


def quantity_mib(text: str | None) -> int | None:
    match = re.fullmatch(r"([0-9]{1,12})([KMGT]i)", text or "")
    mib = int(int(match[1]) * _MIB_IN[match[2]]) if match else 0
    return mib if 0 < mib < 2**31 else None
