"""How many servers some commands make, when a server may have a command on each of its nodes."""

from collections import Counter
from math import ceil

from pdsim.importers.launch.launch import Launch
from pdsim.importers.launch.unknown import is_known, unknowns_in

NODE_RANKS = ("--node-rank", "--data-parallel-start-rank", "--data-parallel-rank")


def count_replicas(launches: list[Launch], warnings: list[str]) -> int:
    """Of launches that are alike. Each node's rank stands once in a server, so any one counts."""
    by_rank = Counter[str]()
    for launch in launches:
        ranks = [launch.settings.get(name, "0") for name in NODE_RANKS]
        is_second = "--headless" in launch.settings and set(ranks) == {"0"}
        by_rank[" ".join(ranks) + "+" * is_second] += launch.copies
    most = max((count for rank, count in by_rank.items() if is_known(rank)), default=1)
    nodes = nodes_of(launches[0])
    if all(map(is_known, by_rank)):
        return most
    if nodes is None:
        warnings.append(
            f"{launches[0].where}: {unknowns_in(*by_rank)} and the number of nodes are not known, "
            f"so its commands were counted as {most} server{'s' * (most > 1)}"
        )
        return most
    return max(most, ceil(by_rank.total() / nodes))


def nodes_of(launch: Launch) -> int | None:
    """The commands that one server has."""

    def number(flag: str, default: str) -> int | None:
        text = launch.settings.get(flag, default)
        return int(text) or None if text.isdecimal() and len(text) < 9 else None

    if "--nnodes" in launch.settings or launch.engine == "sglang":
        return number("--nnodes", "1")
    size = number("--data-parallel-size", "1")
    local = number(
        "--data-parallel-size-local", "1" if NODE_RANKS[2] in launch.settings else str(size)
    )
    return size and local and ceil(size / local)


def without_alternatives(launches: list[Launch], warnings: list[str]) -> list[Launch]:
    """Only one arm of a condition runs, so the first that has a server is kept."""
    kept, chosen = [], dict[int, int]()
    for launch in launches:
        if all(chosen.get(choice, arm) == arm for choice, arm in launch.arms.items()):
            chosen |= launch.arms
            kept.append(launch)
        else:
            warnings.append(f"{launch.where}: left out, as another way to start {kept[-1].where}")
    return kept
