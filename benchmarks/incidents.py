"""How long the search takes to find each serving incident: `python -m benchmarks.incidents`.

The search gets an incident's patch and topology, and a seed. It goes on, as under `--keep-going`,
until a finding has the incident's mechanism. Time spent shrinking other findings counts.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path
from statistics import median

import pdsim
from benchmarks.resuming import store_row, stored_rows
from pdsim.search.explore import Budget, Case, Explorer
from tests.incidents.support import EXPECTED, is_incident

LIMIT_S, MEDIAN_S, FOUND_SHARE = 60, 5, 0.9
MOST_REQUESTS, MOST_FAULTS = 4, 3


class Hunt(Explorer):
    """Differs from `pdsim fuzz` only in when it stops."""

    def __init__(self, name: str, seed: int, limit_s: float, page_size: int, shrinks: bool) -> None:
        pinned = [f"fuzz.ranges={{page_size: [{page_size}]}}"] * bool(page_size)
        scenario = pdsim.load(name, [f"seed={seed}", *pinned])
        super().__init__(scenario, Budget(keep_going=True, shrinks=shrinks))
        self._name, self._end_cpu_s = name, time.process_time() + limit_s

    @property
    def case(self) -> Case | None:
        cases = self.found.cases.values()
        return next((each for each in cases if is_incident(self._name, each.finding)), None)

    def _is_spent(self) -> bool:
        return self.case is not None or time.process_time() > self._end_cpu_s


def measure(name: str, seed: int, limit_s: float, page_size: int, shrinks: bool) -> dict:
    hunt, started_s = Hunt(name, seed, limit_s, page_size, shrinks), time.process_time()
    if hunt.run().was_interrupted:
        raise KeyboardInterrupt
    case = hunt.case
    row = {"name": name, "seed": seed, "found": bool(case)}
    row["others"] = [key for key, each in hunt.found.cases.items() if each is not case]
    if cases := hunt.found.cases.values():
        row["any_s"] = round(min(each.cpu_seconds for each in cases), 3)
    if not case:
        return row | {"executions": hunt.found.executions}
    return row | {
        "executions": case.executions,
        "cpu_s": round(case.cpu_seconds, 3),
        "shrink_s": round(time.process_time() - started_s - case.cpu_seconds, 3),
        "requests": len(case.scenario.workload.script),
        "faults": len(case.scenario.faults),
    }


def report(rows: dict[str, list[dict]], shrinks: bool) -> bool:
    """Prints the table, and says whether every target is met. A miss counts as endless."""
    print("| Incident | Verdict | Found | CPU-s | Worst | Executions | Requests | Faults |")
    print("|---|---|---|---|---|---|---|---|")
    medians, misses = [], []
    for name, runs in rows.items():
        found = [run for run in runs if run["found"]]
        seconds = [run.get("cpu_s", math.inf) for run in runs]
        executions = median(run["executions"] if run["found"] else math.inf for run in runs)
        requests, faults = ([run[key] for run in found] for key in ("requests", "faults"))
        medians.append(median(seconds))
        print(
            f"| `{name}` | {EXPECTED[name][0]} | {len(found)}/{len(runs)} | {medians[-1]:.2f} "
            f"| {max(seconds):.2f} | {executions:.0f} | {_span(requests)} | {_span(faults)} |"
        )
        if sum(each <= LIMIT_S for each in seconds) < FOUND_SHARE * len(runs):
            misses.append(f"{name} is found too rarely")
        if shrinks and (
            max(requests, default=0) > MOST_REQUESTS or max(faults, default=0) > MOST_FAULTS
        ):
            misses.append(f"{name} does not always shrink far enough")
    if median(medians) > MEDIAN_S:
        misses.append("the median incident takes too long")
    found = [run for runs in rows.values() for run in runs if run["found"]]
    shrink_s = [run["shrink_s"] for run in found] or [math.nan]
    print(f"\nThe median incident takes {median(medians):.2f} CPU-seconds.")
    print(
        f"Shrinking takes a median of {median(shrink_s):.2f} more, and at most {max(shrink_s):.2f}."
    )
    first = sum(not run["others"] for run in found)
    print(f"In {first} of {len(found)} finds, no other mechanism came first.")
    slowest_s = max(run.get("any_s", math.inf) for runs in rows.values() for run in runs)
    print(f"Every search had a finding of some mechanism within {slowest_s:.2f} CPU-seconds.")
    print(*(f"Missed: {each}" for each in misses), sep="\n")
    return not misses


def _span(numbers: list[int]) -> str:
    ends = sorted({min(numbers), max(numbers)}) if numbers else []
    return "-".join(map(str, ends))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="incident", help="all, if none is named")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=LIMIT_S, help="of CPU for each search")
    parser.add_argument("--state", type=Path, help="gets a line for each search, to resume from")
    parser.add_argument("--page-size", type=int, default=0, help="pin it; by default it is drawn")
    parser.add_argument("--no-shrinking", action="store_true", help="stop at the find")
    arguments = parser.parse_args()
    shrinks = not arguments.no_shrinking
    if unknown := set(arguments.names) - set(EXPECTED):
        parser.error(f"no such serving incident: {', '.join(sorted(unknown))}")
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    state = arguments.state
    setting = f"{arguments.seconds} s, page size {arguments.page_size}, shrinks {shrinks}"
    done = {(row["name"], row["seed"]): row for row in stored_rows(state, setting)}
    rows = {name: [] for name in arguments.names or EXPECTED}
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        for name, runs in rows.items():
            if not (row := done.get((name, seed))):
                row = measure(name, seed, arguments.seconds, arguments.page_size, shrinks)
                print(json.dumps(row), file=sys.stderr)
                store_row(state, row, setting)
            runs.append(row)
    return not report(rows, shrinks)


if __name__ == "__main__":
    sys.exit(main())
