"""`pdsim triage` on the real engines' own output: `python -m benchmarks.triage_engines FOLDER`.

Each entry of tests/interop/hangs.yaml is run once, and its output is kept in FOLDER for next time.
Exits 1 unless nine findings in ten get their category, none gets a wrong suspect, and no healthy
run is blamed for a hang.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import pdsim
from tests.interop.hangs import HANGS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="those with this in their name")
    arguments = parser.parse_args()
    right, wrong_suspects, blamed = [], [], []
    for hang in (each for each in HANGS if arguments.only in str(each)):
        folder = arguments.folder / str(hang)
        if not (folder / "result.json").exists():
            if hang.obstacle:
                print(f"{hang}: not run; {hang.obstacle}")
                continue
            shutil.rmtree(folder, ignore_errors=True)
            hang.run(folder)
        verdict = json.loads((folder / "result.json").read_text())["verdict"]
        triage = pdsim.triage(folder / "engine")
        if hang.is_healthy:
            blamed.append(not hang.has_right_category(triage))
        elif verdict != "ok":  # a fault that the engine survived is no finding
            right.append(hang.has_right_category(triage))
        wrong_suspects.append(hang.has_wrong_suspect(triage))
        told = f"{triage.category}, {triage.suspect}"
        told += f"; NOT {hang.category or 'unknown'}" * (not hang.has_right_category(triage))
        print(f"{hang} ({verdict}): {told}{'; WRONG SUSPECT' * wrong_suspects[-1]}", flush=True)
    print(
        f"right category: {sum(right)} of {len(right)}; wrong suspects: {sum(wrong_suspects)}; "
        f"healthy runs blamed: {sum(blamed)} of {len(blamed)}"
    )
    return not right or sum(right) < 0.9 * len(right) or any(wrong_suspects) or any(blamed)


if __name__ == "__main__":
    sys.exit(main())
