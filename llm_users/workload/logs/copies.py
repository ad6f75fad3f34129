"""Joins the records that an application, a gateway and a server each wrote of one call."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from llm_users.limits import MIB
from llm_users.workload.files.times import MICROSECONDS
from llm_users.workload.logs.call import Call

_SKEW = 1 * MICROSECONDS
"""How far the layers' clocks may differ where no id links their records."""
_SKEW_WITH_ID = 30 * MICROSECONDS
_MOST_HELD = 64 * MIB
_RECORD_BYTES = 2000
"""The memory that a record takes beside its fingerprint."""
_MOST_COMPARED = 500

Copies = list[Call]
"""The records of one call by their starts, so the outermost layer's is first."""


def group_copies(records: Iterable[Call], has_layers: bool) -> Iterator[Copies]:
    """`records` are in time order, and so are the groups. `has_layers` is false if all are of one layer."""
    waiting: deque[tuple[Copies, set[Hashable]]] = deque()
    by_key: dict[Hashable, dict[int, tuple[Copies, set[Hashable]]]] = {}
    held = 0
    for record in records:
        while waiting and (waiting[0][0][0].end + _SKEW_WITH_ID < record.start or held > _MOST_HELD):
            copies, keys = waiting.popleft()
            for key in keys:
                del by_key[key][id(copies)]
                if not by_key[key]:
                    del by_key[key]
            held -= sum(map(_size, copies))
            yield copies
        exact = _ids(record) or {(record.start, record.lengths)}
        loose = {record.lengths, record.trace} - {""} if has_layers else set()
        for wanted in (exact, loose):
            near = (
                each
                for key in wanted
                for each in islice(reversed(by_key.get(key, {}).values()), _MOST_COMPARED)
            )
            if fitting := [each for each in near if _belongs(record, each[0])]:
                group = min(fitting, key=lambda each: _distance(record, each[0][0]))
                break
        else:
            waiting.append(group := ([], set()))
        group[0].append(record)
        group[1].update(exact, loose)
        for key in (*exact, *loose):
            by_key.setdefault(key, {})[id(group[0])] = group
        held += _size(record)
    yield from (copies for copies, _ in waiting)


def joined(copies: Copies) -> Call:
    """The lengths are the innermost layer's, as the server counts best. The rest is the outermost's."""
    if len(copies) == 1:
        return copies[0]
    counted = next((each for each in reversed(copies) if all(each.lengths)), None)
    counted = counted or max(copies, key=lambda each: all(each.estimates))
    named = {
        name: next(filter(None, (getattr(each, name) for each in copies)), None) or getattr(counted, name)
        for name in ("text", "model", "tenant", "session", "trace", "response_id", "cache_hit")
    }
    cached = max((each.cached_tokens for each in copies if each.cached_tokens is not None), default=None)
    return replace(
        counted, start=copies[0].start, end=max(each.end for each in copies), cached_tokens=cached, **named
    )


def _size(record: Call) -> int:
    return _RECORD_BYTES + (len(record.text.checksums) if record.text else 0)


def _ids(record: Call) -> set[Hashable]:
    return {each for each in (record.record_id, record.response_id, record.parent, *record.other_ids) if each}


def _distance(record: Call, first: Call) -> tuple[int, int, str]:
    return abs(record.start - first.start) + abs(record.end - first.end), first.start, first.record_id


def _belongs(record: Call, copies: Copies) -> bool:
    if peers := [each for each in copies if each.layer == record.layer]:
        if record.lengths != peers[0].lengths:
            return False
        if not record.record_id:  # Equal lines are two calls in one file, and one call in two files.
            return all(each.start == record.start and each.file != record.file for each in peers)
        return any(each.record_id == record.record_id for each in peers) or (
            any(_is_child(record, each) for each in peers)
            and all(each.parent != record.parent for each in peers)
        )
    own = {record.response_id, *record.other_ids} - {""}
    if any(
        _is_child(record, each) or not own.isdisjoint((each.response_id, *each.other_ids)) for each in copies
    ):
        return True
    first = copies[0]
    is_inside = (record.end if first.end > first.start else record.start) <= first.end + _SKEW
    return is_inside and all(_are_alike(record, each) for each in copies)


def _is_child(one: Call, other: Call) -> bool:
    """Either way round, as their clocks may differ."""
    return any(
        child.parent and child.parent == parent.record_id for child, parent in ((one, other), (other, one))
    )


def _are_alike(one: Call, other: Call) -> bool:
    """Whether the records of two layers, which share no id, can be of one call."""
    if one.trace and one.trace == other.trace:
        return one.lengths == other.lengths or not (one.input_tokens and other.input_tokens)
    in_two_traces = all(each.trace and each.layer.startswith("span") for each in (one, other))
    return one.lengths == other.lengths and not (in_two_traces or (one.response_id and other.response_id))
