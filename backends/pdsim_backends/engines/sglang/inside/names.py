"""SGLang's names for requests, rooms and pages, and pdsim's."""

from collections.abc import Iterable

from pdsim.core.pages import Pages


def name_of(rid: int) -> str:
    return f"{rid}."  # an abort matches by prefix, and 1 must not take 10 with it


def rid_of(name: str) -> int:
    return int(name[:-1])


def room_of(rid: int) -> int:
    return rid + 1  # an empty metadata slot reads as room 0


def rid_of_room(room: int) -> int:
    return room - 1


def runs_of(indices: Iterable[int], first: int = 1) -> Pages:
    """SGLang keeps page 0 for padding, so its pages count from 1."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][0] + runs[-1][1] == index - first:
            runs[-1][1] += 1
        else:
            runs.append([int(index) - first, 1])
    return tuple((start, count) for start, count in runs)
