"""The processor, and the cores and memory that this process may use, which a container makes fewer."""

import math
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
TOPOLOGY = Path("/sys/devices/system/cpu")
CPU_INFO = Path("/proc/cpuinfo")
ZEN_5 = 26  # as a family; Intel's are all below it


def default_threads() -> int:
    """One for each core that this process may run on, within its quota."""
    return max(1, math.floor(min([_allowed_cores(), *_cpu_quotas()])))


def free_memory() -> int:
    return max(0, min([psutil.virtual_memory().available, *_room_under_limits()]))


def largest_cache_bytes() -> int:
    sizes = re.findall(r"(\d+)K", _read(*TOPOLOGY.glob("cpu0/cache/index*/size")))
    return 1024 * max(map(int, sizes), default=0)


def has_deep_l1() -> bool:
    """Whether L1 keeps as many misses in flight as L2. A Zen 5's has 124, and a Zen 4's 24."""
    family = re.search(r"cpu family\s*: (\d+)", _read(CPU_INFO))
    return bool(family and int(family[1]) >= ZEN_5)


def _allowed_cores() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    # Hardware threads of one core share its vector units, and list the same siblings.
    return len({_read(TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)})


def _cpu_quotas() -> Iterator[float]:
    for group in _cgroups("cpu"):
        words = _read(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us").split()
        if len(words) == 2 and words[0].isdigit():
            yield int(words[0]) / int(words[1])


def _room_under_limits() -> Iterator[int]:
    for group in _cgroups("memory"):
        if (limit := _read(group / "memory.max", group / "memory.limit_in_bytes").strip()).isdigit():
            # A group's usage would count its cached files too, which give way.
            held = re.findall(r"(?m)^(?:anon|total_rss) (\d+)", _read(group / "memory.stat"))
            yield int(limit) - sum(map(int, held))
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        yield address_space - psutil.Process().memory_info().vms


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's groups and those above them. Version 1 has a tree for each controller, and version 2 has one."""
    for controllers, own in re.findall(r"(?m)^\d+:(.*?):/(.*)", _read(OWN_CGROUPS)):
        if not controllers or controller in controllers.split(","):
            yield from (CGROUPS / controllers / group for group in (Path(own), *Path(own).parents))


def _read(*paths: Path) -> str:
    """Those that exist, joined."""
    return "".join(path.read_text() for path in paths if os.access(path, os.R_OK))
