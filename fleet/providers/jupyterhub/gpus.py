"""The hub knows nothing of GPUs, so they are read from a server's options as the settings say."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fleet.providers.jupyterhub.wire import Server, word
from fleet.providers.utils.text import clean

EXAMPLE = "cpu=0, small=1, large=4:a100"
_COUNT = r"([0-9]{1,4})(?:\.0)?"


@dataclass(frozen=True)
class Size:
    profile: str
    gpus: int | None
    model: str

    def __str__(self) -> str:
        gpus = "" if self.gpus is None else f"{self.gpus} GPU{'' if self.gpus == 1 else 's'}"
        return ", ".join(filter(None, [self.profile and f"profile {self.profile}", gpus]))


@lru_cache(maxsize=32)
def profile_table(text: str) -> dict[str, tuple[int, str]]:
    table: dict[str, tuple[int, str]] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(rf"([^=]*[^=\s])\s*=\s*{_COUNT}(?:\s*:\s*([^=]+))?", entry)
        if not match:
            raise ValueError(f"{entry[:60]!r} is not PROFILE=GPUS or PROFILE=GPUS:MODEL. Example: {EXAMPLE}")
        if match[1] in table:
            raise ValueError(f"The profile {match[1][:60]!r} is given twice.")
        table[match[1]] = int(match[2]), match[3] or ""
    return table


def size_of(server: Server, config: Mapping[str, Any]) -> Size:
    profile = word(server.user_options, config["profile_option"])
    gpus, model = profile_table(config["profiles"] or "").get(profile, (None, ""))
    if asked := word(server.user_options, config["gpu_option"]):
        count = re.fullmatch(_COUNT, asked)
        gpus = int(count[1]) if count else None
    return Size(clean(profile, 100), gpus, model if gpus else "")
