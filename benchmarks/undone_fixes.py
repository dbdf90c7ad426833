"""Whether the gate finds bugs put back into an engine: `python -m benchmarks.undone_fixes`.

The gate gets `model: toy`, an entry's `needs` and the two trees, and nothing of its trigger.
With --harmless it is given the engine itself, and a copy with an edit that changes nothing.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pdsim
from pdsim.backends.engines import set_up

SHARED = Path(__file__).parents[2] / "shared"
LIMIT_CPU_S = 300
# A function that every execution calls, by the file that has it.
HOT_FUNCTIONS = {
    "sglang": ("srt/managers/scheduler.py", "def run_batch("),
    "vllm": ("v1/core/sched/scheduler.py", "def schedule("),
}


def undo(listing: Path, name: str, package_dir: Path, tree: Path) -> None:
    command = [sys.executable, SHARED / "tools/undo_fix.py", listing, name, package_dir, tree]
    subprocess.run(command, check=True, capture_output=True)


def edit_harmlessly(engine: str, package_dir: Path, tree: Path) -> None:
    file, start = HOT_FUNCTIONS[engine]
    shutil.copytree(package_dir, tree / engine, copy_function=lambda a, b: Path(b).symlink_to(a))
    head, _, rest = (package_dir / file).read_text().partition(start)
    signature, _, body = rest.partition(":\n")
    (tree / engine / file).unlink()
    (tree / engine / file).write_text(f"{head}{start}{signature}:\n        _ = self\n{body}")


def gate(arguments: argparse.Namespace, needs: dict, tree: Path, base: Path, seed: int, out: Path):
    return pdsim.fuzz(
        {"model": "toy"} | needs,
        backend=arguments.engine,
        engine_path=tree,
        against_path=base,
        examples=arguments.examples,
        seed=seed,
        out=out,
    )


def measure_undone(arguments: argparse.Namespace, package_dir: Path, scratch: Path) -> bool:
    entries = [
        entry
        for entry in json.loads(arguments.list.read_text())
        if entry["engine"] == arguments.engine and entry["id"] in (arguments.only or [entry["id"]])
    ]
    found = 0
    for entry in entries:
        undo(arguments.list, entry["id"], package_dir, tree := scratch / entry["id"])
        for seed in arguments.seeds:
            out = (arguments.out or scratch) / f"{entry['id']}-{seed}"
            result = gate(arguments, entry["needs"], tree, package_dir.parent, seed, out)
            new = [bug for bug in result.findings if bug.status == "new"]
            right = [bug for bug in new if bug.finding.verdict in entry["verdicts"]]
            first = min(right, key=lambda bug: bug.first_cpu_seconds, default=None)
            found += bool(first and first.first_cpu_seconds <= LIMIT_CPU_S)
            told = f"missed in {result.executions} executions, {result.verdict}"
            if first:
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
    edit_harmlessly(arguments.engine, package_dir, edited := scratch / "edited")
    verdicts = []
    for name, tree in (("itself", package_dir.parent), ("a harmless edit", edited)):
        for seed in arguments.seeds:
            result = gate(arguments, {}, tree, package_dir.parent, seed, scratch / "out")
            verdicts.append(result.verdict)
            old = sum(bug.status == "already there" for bug in result.findings)
            print(f"{name}, seed {seed}: {result.verdict}, with {old} already there", flush=True)
    return set(verdicts) == {"ok"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=HOT_FUNCTIONS)
    parser.add_argument("--list", type=Path, default=SHARED / "incidents/undone-fixes.json")
    parser.add_argument("--only", nargs="+", metavar="ID")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--examples", type=int, default=2500, help="executions of each search")
    parser.add_argument("--harmless", action="store_true")
    parser.add_argument("--out", type=Path, help="keep the results and the engine's logs here")
    arguments = parser.parse_args()
    package_dir = Path(set_up(arguments.engine, print)["package_dir"])
    with tempfile.TemporaryDirectory() as scratch:
        measure = measure_harmless if arguments.harmless else measure_undone
        sys.exit(not measure(arguments, package_dir, Path(scratch)))


if __name__ == "__main__":
    main()
