"""SGLang's names for requests, rooms and pages, and pdsim's."""

from bisect import bisect_right
from collections.abc import Iterable

from pdsim.core.pages import Pages
from pdsim_backends.engines.sglang.wire import Buffers

# A room's remainder picks prefill's DP rank, and this is a multiple of every DP size up to 16.
_ROOMS_PER_REQUEST = 720_720


def name_of(rid: int) -> str:
    return f"{rid}."  # an abort matches by prefix, and 1 must not take 10 with it


def rid_of(name: str) -> int:
    return int(name[:-1])


def room_of(rid: int, routers_room: int) -> int:
    return (rid + 1) * _ROOMS_PER_REQUEST + routers_room % _ROOMS_PER_REQUEST


def rid_of_room(room: int) -> int:
    return room // _ROOMS_PER_REQUEST - 1


def runs_of(indices: Iterable[int], first: int = 1) -> Pages:
    """SGLang keeps page 0 for padding, so its pages count from 1."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][0] + runs[-1][1] == index - first:
            runs[-1][1] += 1
        else:
            runs.append([int(index) - first, 1])
    return tuple((start, count) for start, count in runs)


def units_at(pool: Buffers, stretches: Iterable[tuple[int, int]]) -> Pages:
    """The pages or slots that lie at these addresses and lengths."""
    units: dict[int, None] = {}
    for address, size in stretches:
        offset = address - pool.starts[bisect_right(pool.starts, address) - 1]
        if 0 <= offset < pool.size_bytes:
            last = (offset + size - 1) // pool.unit_bytes
            units |= dict.fromkeys(range(offset // pool.unit_bytes, last + 1))
    return runs_of(units, pool.first_unit)
