"""How many threads to use when the user does not say."""

import math
import os
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
TOPOLOGY = Path("/sys/devices/system/cpu")


def default_threads() -> int:
    """One for each core that this process may run on, within its container's quota."""
    return max(1, math.floor(min([_allowed_cores(), *_quotas()])))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _allowed_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    # Hardware threads of one core share its vector units, and list the same siblings.
    return len({_read(TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)})


def _quotas() -> list[float]:
    """In CPUs, from cgroup v1, and from this process's v2 group and those above it."""
    limits = [_read(CGROUPS / "cpu/cpu.cfs_quota_us").split() + _read(CGROUPS / "cpu/cpu.cfs_period_us").split()]
    own = Path(_read(OWN_CGROUP).partition("0::/")[2].partition("\n")[0])
    limits += [_read(CGROUPS / group / "cpu.max").split() for group in (own, *own.parents)]
    return [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdigit()]
