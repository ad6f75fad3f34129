"""Enforces `load.requests` exactly over any number of workers, with no message per request. No I/O.

The master leases each worker a quota of measured requests. The quotas never add up to more than the
total, and what one worker does not use is moved to another. Only a request that starts
is counted, so a conversation that ends early or a task that sends nothing needs no correction.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec


class Lease(msgspec.Struct, tag=True, frozen=True):
    """A worker's request quota, with an expiry, so that a worker that has lost its master stops sending."""

    until: float
    limit: int | None = None
    """None without `load.requests`."""
    number: int = 0
    """Goes up each time `limit` changes, so that a worker can confirm which limit it has seen."""


class Usage(msgspec.Struct):
    """How much of its quota a worker has used."""

    used: int = 0
    blocked: int = 0
    """Requests that wait for a higher limit."""
    lease: int = 0
    """The `number` of the latest lease that the worker has seen."""

    def take(self, lease: Lease, now: float) -> bool:
        """Count a request that is about to start, if the lease allows it."""
        if lease.limit is not None and (self.used >= lease.limit or now > lease.until):
            return False
        self.used += 1
        return True


@dataclass
class _Share:
    used: int = 0
    blocked: int = 0
    limit: int = 0
    number: int = 0
    most: int = 0
    """The most that it may have used by now. A lower limit frees nothing until the worker confirms it."""

    def set_limit(self, limit: int) -> None:
        self.limit, self.number, self.most = limit, self.number + 1, max(self.most, limit)


class Budget:
    def __init__(self, total: int) -> None:
        self.total = total
        self._shares: dict[str, _Share] = defaultdict(_Share)

    @property
    def left(self) -> int:
        return max(self.total - sum(share.used for share in self._shares.values()), 0)

    def lease(self, worker: str, until: float) -> Lease:
        share = self._shares[worker]
        return Lease(until, share.limit, share.number)

    def note(self, worker: str, usage: Usage) -> None:
        share = self._shares[worker]
        share.used, share.blocked = usage.used, usage.blocked
        share.most = max(usage.used, share.limit if usage.lease == share.number else share.most)

    def release(self, worker: str) -> None:
        """Take back the share of a worker that has left, or whose lease has run out."""
        share = self._shares[worker]
        if share.most > share.used:
            share.set_limit(share.used)
            share.most = share.used

    def share_out(self, jobs: Mapping[str, int]) -> list[str]:
        """Share what is left among the workers in `jobs`, which says how many jobs each holds.

        Nothing moves until one of them runs low. Returns the workers whose lease has changed.
        """
        shares, left = self._shares, self.left
        needs = dict.fromkeys(jobs, 0)
        for wants in ({worker: shares[worker].blocked for worker in jobs}, jobs):
            for worker, wanted in wants.items():
                needs[worker] += min(wanted, left)
                left -= min(wanted, left)
        spare = left // max(len(jobs), 1)
        free = self.total - sum(share.most for share in shares.values())
        if free >= 0 and all(shares[w].limit - shares[w].used >= needs[w] + (spare + 1) // 2 for w in jobs):
            return []
        changed = []
        for worker, share in shares.items():
            fair = share.used + (needs[worker] + spare if worker in jobs else 0)
            limit = min(fair, share.most + max(free, 0))
            if limit != share.limit:
                free -= max(limit - share.most, 0)
                share.set_limit(limit)
                changed.append(worker)
        return changed
