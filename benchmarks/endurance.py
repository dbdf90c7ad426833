"""`reference` under long searches: `python -m benchmarks.endurance`. Exits with 1 on any finding.

Each search is `pdsim fuzz --keep-going`, in stretches that have a seed each, so that it can resume.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

import pdsim
from benchmarks.resuming import store_row, stored_rows
from pdsim.core.events import FaultStarted
from pdsim.scenario.load import dump_scenario
from pdsim.search.execution import Execution, execute
from pdsim.search.explore import Budget, Explorer
from pdsim.search.moves import KINDS

STRETCH = 10_000  # executions
TWO_RANKS = "fuzz.ranges={prefill.tp_size: [1, 1, 1, 2], decode.tp_size: [1, 1, 1, 2]}"
MIXED = "colocated=true", "prefill.enable_mixed_chunk=true", "prefill.max_total_tokens=null"
FEATURES = {
    "pull": ("transfer.mode=pull", TWO_RANKS),
    "speculation": ("speculative={}", TWO_RANKS),
    "window": ("model=toy-swa", TWO_RANKS),
    "state": ("model=toy-hybrid", TWO_RANKS),
    "decode-cache": ("decode.enable_radix_cache=true", TWO_RANKS),
    "host-tier": ("prefill.enable_hierarchical_cache=true", TWO_RANKS),
    "lora": ("lora={}", TWO_RANKS),
    "priority": ("priority={}", TWO_RANKS),
    "mixed-batches": (*MIXED, "fuzz.ranges={decode.tp_size: [1, 1, 1, 2]}"),
}
# The executions, the scenario and its overrides.
SEARCHES = {
    "topologies": (170_000, "all-topologies", ()),
    "topologies-pulled": (30_000, "all-topologies", ("transfer.mode=pull",)),
    **{name: (50_000, "toy", overrides) for name, overrides in FEATURES.items()},
    "all-features": (80_000, "all-features", ()),
    "colocated-features": (20_000, "colocated-features", ()),
}


def layouts_of(execution: Execution) -> list[str]:
    prefill, decode = (execution.deployment.layouts[role] for role in ("prefill", "decode"))
    is_there = {
        "more TP on prefill": prefill.attn_tp_size > decode.attn_tp_size,
        "more TP on decode": prefill.attn_tp_size < decode.attn_tp_size,
        "pipeline stages": prefill.pp_size > 1,
        "DP attention": max(prefill.dp_size, decode.dp_size) > 1,
        "several replicas": max(prefill.replicas, decode.replicas) > 1,
    }
    return [name for name, there in is_there.items() if there]


def run_stretch(name: str, seed: int, executions: int) -> dict:
    _, scenario, overrides = SEARCHES[name]
    struck, layouts, started_s = Counter(), Counter(), time.process_time()

    def watched(candidate, with_tokens):
        execution = execute(candidate, with_tokens)
        indices = {event.index for _, _, event in execution.events if type(event) is FaultStarted}
        struck.update({candidate.faults[index].__struct_config__.tag for index in indices})
        layouts.update(layouts_of(execution))
        return execution

    base = pdsim.load(scenario, [*overrides, f"seed={seed}"])
    budget = Budget(examples=executions, keep_going=True, most_executions_for_a_small_case=0)
    found = Explorer(base, budget, watched).run()
    if found.was_interrupted:
        raise KeyboardInterrupt
    return {
        "name": name,
        "seed": seed,
        "executions": found.executions,
        "cpu_s": round(time.process_time() - started_s, 1),
        "findings": {key: dump_scenario(case.scenario) for key, case in found.cases.items()},
        "reached": {state: found.reached[state] for state in found.rare_states},
        "struck": struck,
        "layouts": layouts,
    }


def total(rows: list[dict], key: str) -> Counter:
    counts = Counter()
    for row in rows:
        counts.update(row[key])
    return counts


def report(searches: dict[str, list[dict]]) -> bool:
    print("| Search | Executions | CPU-s | Findings | Rare states | The rarest | Not reached |")
    print("|---" * 7 + "|")
    for name, rows in searches.items():
        reached = total(rows, "reached")
        rarest, count = (+reached).most_common()[-1]
        missed = ", ".join(f"`{state}`" for state, hits in reached.items() if not hits)
        print(
            f"| {name} | {sum(row['executions'] for row in rows):,} "
            f"| {sum(row['cpu_s'] for row in rows):,.0f} "
            f"| {sum(len(row['findings']) for row in rows)} | {len(+reached)} "
            f"| `{rarest}`, {count:,} | {missed} |"
        )
    rows = [row for each in searches.values() for row in each]
    struck = total(rows, "struck")
    print(f"\nExecutions by layout: {dict(total(rows, 'layouts'))}")
    print(f"Executions in which each kind of fault struck: {dict(struck.most_common())}")
    print(f"Kinds that never struck: {[kind for kind in KINDS if kind not in struck]}")
    for row in rows:
        for mechanism, scenario in row["findings"].items():
            print(f"\n{row['name']}, seed {row['seed']}: {mechanism}\n{scenario}")
    return any(row["findings"] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="search", help=f"of {', '.join(SEARCHES)}")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--executions", type=int, help="of each search, in place of its own")
    parser.add_argument("--state", type=Path, help="gets a line for each stretch, to resume from")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SEARCHES):
        parser.error(f"no such search: {', '.join(sorted(unknown))}")
    state = arguments.state
    done = {(row["name"], row["seed"], row["executions"]): row for row in stored_rows(state)}
    searches = {name: [] for name in arguments.names or SEARCHES}
    for name, rows in searches.items():
        wanted = arguments.executions or SEARCHES[name][0]
        first_seed = arguments.first_seed + 100 * list(SEARCHES).index(name)
        for seed, start in enumerate(range(0, wanted, STRETCH), first_seed):
            key = name, seed, min(STRETCH, wanted - start)
            if not (row := done.get(key)):
                row = run_stretch(*key)
                print(f"{name}, seed {seed}: {list(row['findings']) or 'ok'}", file=sys.stderr)
                store_row(state, row)
            rows.append(row)
    return report(searches)


if __name__ == "__main__":
    sys.exit(main())
