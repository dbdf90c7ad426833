"""Whether the gate finds bugs put back into an engine: `python -m benchmarks.undone_fixes`.

The gate gets `model: toy`, an entry's `needs` and the two trees, and nothing of its trigger.
With --harmless it is given the engine itself, and a copy with an edit that changes nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from pdsim_backends.engines.engine import unchanging_trees

import pdsim
from benchmarks.live_bugs import edited_tree
from pdsim.backends.engines import set_up
from pdsim.report.store import to_json
from pdsim.scenario.load import dump_scenario
from pdsim.search.exploration import Case
from pdsim.search.fuzz import FuzzOptions, search
from pdsim.search.gate.options import EngineOptions
from pdsim.search.results import FuzzResult

SHARED = Path(__file__).parents[2] / "shared"
LIMIT_CPU_S = 240  # which leaves a minute of the five for importing, shrinking and replaying
# A function that every execution calls, by the file that has it.
HOT_FUNCTIONS = {
    "sglang": ("srt/managers/scheduler.py", "run_batch"),
    "vllm": ("v1/core/sched/scheduler.py", "schedule"),
}


def undo(listing: Path, name: str, package_dir: Path, tree: Path) -> None:
    command = [sys.executable, SHARED / "tools/undo_fix.py", listing, name, package_dir, tree]
    subprocess.run(command, check=True, capture_output=True)


def gate(
    arguments: argparse.Namespace,
    needs: dict,
    trees: tuple[Path, Path],
    seed: int,
    stops_at: Collection[str] = (),
) -> FuzzResult:
    """It is interrupted once it has reported one of `stops_at`: the rest would change no figure."""

    def on_case(found: Case, _: Case | None) -> None:
        if found.finding.verdict in stops_at:
            raise KeyboardInterrupt

    options = FuzzOptions(
        examples=arguments.examples,
        backend=arguments.engine,
        engine=EngineOptions.of(None, *trees, None),
        on_case=on_case,
    )
    result, cases = search(pdsim.load({"model": "toy", "seed": seed} | needs), options)
    if result.interrupted and not any(bug.finding.verdict in stops_at for bug in result.findings):
        raise KeyboardInterrupt
    if arguments.out:
        (folder := arguments.out / f"{arguments.engine}-{trees[0].name}-{seed}").mkdir(
            parents=True, exist_ok=True
        )
        (folder / "result.json").write_text(to_json(result))
        for index, case in enumerate(cases):
            (folder / f"{index}.yaml").write_text(dump_scenario(case))
    return result


def measure_undone(arguments: argparse.Namespace, package_dir: Path, scratch: Path) -> bool:
    entries = [
        entry
        for entry in json.loads(arguments.list.read_text())
        if entry["engine"] == arguments.engine and entry["id"] in (arguments.only or [entry["id"]])
    ]
    found = 0
    for entry in entries:
        undo(arguments.list, entry["id"], package_dir, tree := scratch / entry["id"])
        with unchanging_trees():
            for seed in arguments.seeds:
                trees = tree, package_dir.parent
                result = gate(arguments, entry["needs"], trees, seed, entry["verdicts"])
                new = [bug for bug in result.findings if bug.status == "new"]
                right = [bug for bug in new if bug.finding.verdict in entry["verdicts"]]
                found += bool(right and right[0].first_cpu_seconds <= LIMIT_CPU_S)
                told = f"missed in {result.executions} executions, {result.verdict}"
                for first in right[:1]:
                    told = (
                        f"{first.finding.verdict} at execution {first.first_execution}, "
                        f"{first.first_cpu_seconds:.1f} CPU-s, {first.requests} requests and "
                        f"{first.faults} faults"
                    )
                verdicts = sorted({bug.finding.verdict for bug in new})
                print(f"{entry['id']}, seed {seed}: {told}; new: {verdicts}", flush=True)
    print(f"found {found} of {len(entries) * len(arguments.seeds)}")
    return found == len(entries) * len(arguments.seeds)


def measure_harmless(arguments: argparse.Namespace, package_dir: Path, scratch: Path) -> bool:
    edit = *HOT_FUNCTIONS[arguments.engine], "_ = self"
    edited = edited_tree(package_dir, scratch / "edited", [edit])
    verdicts = []
    with unchanging_trees():
        for seed in arguments.seeds:
            for name, tree in (("itself", package_dir.parent), ("edited", edited)):
                if name in (arguments.only or [name]):
                    result = gate(arguments, {}, (tree, package_dir.parent), seed)
                    verdicts.append(result.verdict)
                    statuses = dict(Counter(bug.status for bug in result.findings))
                    print(f"{name}, seed {seed}: {result.verdict}, with {statuses}", flush=True)
    return set(verdicts) == {"ok"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=HOT_FUNCTIONS)
    parser.add_argument("--list", type=Path, default=SHARED / "incidents/undone-fixes.json")
    parser.add_argument("--only", nargs="+", metavar="ID", help="or `itself` or `edited`")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--examples", type=int, default=2500, help="executions of each search")
    parser.add_argument("--harmless", action="store_true")
    parser.add_argument("--out", type=Path, help="keep the results and counterexamples here")
    arguments = parser.parse_args()
    package_dir = Path(set_up(arguments.engine, print)["package_dir"])
    with tempfile.TemporaryDirectory() as scratch:
        measure = measure_harmless if arguments.harmless else measure_undone
        sys.exit(not measure(arguments, package_dir, Path(scratch)))


if __name__ == "__main__":
    main()
