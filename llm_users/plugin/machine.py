"""What this process may use of its machine. In a container that is less than what it sees."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Machine(NamedTuple):
    cores: int
    memory: int
    """In bytes."""


def this_machine(root: Path = Path("/")) -> Machine:
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    memory = [psutil.virtual_memory().available]
    for group in _control_groups(root):
        # Of each pair of lines, the first is for version 2 of cgroups, and the second for version 1.
        quota = _numbers(group / "cpu.max")
        quota = quota or _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        memory += _numbers(group / "memory.max")
        memory += _numbers(group / "memory.limit_in_bytes")
        if len(quota) == 2:
            cores.append(max(quota[0] // quota[1], 1))
    return Machine(min(cores), min(memory))


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups, and those above them, whose limits apply too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """No limit is written as `max` or -1, which are left out."""
    with suppress(OSError):
        return [int(word) for word in file.read_text().split() if word.isdecimal()]
    return []


def is_this_machine(host: str) -> bool:
    """No name is looked up, as that may take seconds."""
    own = {"localhost", "host.docker.internal", socket.gethostname().lower()}
    own |= {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    with suppress(ValueError):
        if (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified:
            return True
    return host.lower() in own
