"""Which CPU this is, since a measurement holds only for the kind of CPU that it was made on."""

import re
from functools import cache
from pathlib import Path

import torch

_DESCRIPTION = Path("/proc/cpuinfo")
_ZEN_3_TO_5 = ("25", "26")  # AMD's family numbers


@cache
def _field(label: str) -> str | None:
    """Only Linux tells."""
    found = re.search(rf"^{label}\s*: (.*)", _DESCRIPTION.read_text(), re.MULTILINE) if _DESCRIPTION.exists() else None
    return found[1] if found else None


def name() -> str:
    """Virtual machines give several generations one brand name, so this has the generation's numbers too."""
    numbers = [f"{label} {value}" for label in ("cpu family", "model", "CPU part") if (value := _field(label))]
    brand = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return f"{brand} ({', '.join(numbers)})" if numbers else brand


def is_zen_3_to_5() -> bool:
    is_amd = bool(torch.cpu.get_capabilities().get("sse4a"))  # no other maker has that extension
    return is_amd and _field("cpu family") in _ZEN_3_TO_5


def cache_bytes() -> int:
    """Of the largest cache that the first core can use, or a server's where the system does not tell."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().removesuffix("K")) * 2**10 for size in sizes), default=2**27)
