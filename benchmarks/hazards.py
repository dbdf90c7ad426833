"""H1 to H6: each is found by `pdsim fuzz`, then shown on SGLang by `pdsim confirm`.

    python benchmarks/hazards.py [h1 ...] [--tries 5] [--seed 0] [--out DIR]

Each try is a new command, so its time includes importing SGLang. Exits 1 unless every try is
confirmed within 60 s.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

HAZARDS = [f"h{number}" for number in range(1, 7)]
LIMIT_S = 60


def command(*words):
    started_s = perf_counter()
    line = [sys.executable, "-m", "pdsim", *map(str, words), "--json"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=1800)
    if not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout), perf_counter() - started_s


def measure(hazard, flags):
    budget = "--examples", 20_000, "--seed", flags.seed
    found, _ = command("fuzz", f"sglang-{hazard}", *budget, "--out", flags.out / hazard)
    print(f"{hazard}: {found['verdict']} after {found['executions']} executions", flush=True)
    if not found["counterexample"]:
        return False
    tries = [command("confirm", found["counterexample"]) for _ in range(flags.tries)]
    confirmed = sum(result["status"] == "confirmed" for result, _ in tries)
    times_s = [seconds for _, seconds in tries]
    print(f"  confirmed {confirmed} of {len(tries)} in {min(times_s):.1f} to {max(times_s):.1f} s")
    said = {(result["reason"], (result["finding"] or {}).get("summary")) for result, _ in tries}
    for reason, summary in said:
        print(f"  {reason}: {summary}", flush=True)
    return confirmed == len(tries) and max(times_s) < LIMIT_S


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hazards", nargs="*", default=HAZARDS)
    parser.add_argument("--tries", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("build/hazards"))
    flags = parser.parse_args()
    passed = [measure(hazard, flags) for hazard in flags.hazards]
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
