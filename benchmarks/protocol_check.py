"""CPU time and peak memory of whole `pdsim check` commands. Exits with 1 on a missed target."""

import json
import os
import subprocess
import sys
import tempfile

SIZES = "calls=[2,1,1,2]"
# Overrides of the `lamport` scenario, the expected verdict, and any target in seconds.
CASES = [
    ([], "ok", 2),
    (["ranks=3", SIZES], "ok", 60),
    (["ranks=3", SIZES, "clear_extent=current"], "corruption", None),
    (["ranks=3", SIZES, "buffers=2"], "deadlock", None),
    (["ranks=4", SIZES], "ok", None),
    (["ranks=5"], "ok", None),
]
TARGET_MB = 1000


def measure(overrides: list[str]) -> tuple[dict, float, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-c", "from pdsim.cli.main import main; main()"]
        command += ["check", "lamport", "--json", "--out", out]
        command += [word for override in overrides for word in ("--set", override)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return result, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    missed = False
    print("| Keys | Verdict | States | CPU s | Peak MB | Target |\n|---|---|---|---|---|---|")
    for overrides, expected, target_s in CASES:
        result, cpu_s, peak_mb = measure(overrides)
        keys = f"`{' '.join(overrides)}`" if overrides else "defaults"
        target = f"{target_s} s, {TARGET_MB} MB" if target_s else ""
        cells = [keys, result["verdict"], f"{result['states']:,}", f"{cpu_s:.1f}", f"{peak_mb:.0f}"]
        print(f"| {' | '.join(cells)} | {target} |", flush=True)
        missed |= result["verdict"] != expected
        missed |= bool(target_s) and (cpu_s > target_s or peak_mb > TARGET_MB)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
