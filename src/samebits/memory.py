"""What this process may use of the machine."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")  # a container's limits, which psutil does not see


def available_bytes() -> int:
    free = psutil.virtual_memory().available
    limit = _cgroup_limit("memory.max")
    return min(free, max(0, limit[0] - psutil.Process().memory_info().rss)) if limit else free


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = _cgroup_limit("cpu.max")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _cgroup_limit(name: str) -> list[int]:
    words = (_CGROUP / name).read_text().split() if (_CGROUP / name).exists() else ["max"]
    return [] if words[0] == "max" else [int(word) for word in words]
