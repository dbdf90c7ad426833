"""`pdsim check --kernels` on FlashInfer's four kernels, and on one-line edits of them.

Run it as `python -m benchmarks.kernel_faults`. It needs nvcc and the flashinfer-python wheel.
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pdsim
from benchmarks.kernel_faults_blind import BLIND
from tests.kernels.faults import FAULTS, HARMLESS
from tests.kernels.trees import KERNELS, installed_tree

EDITS = {"faults": FAULTS, "blind": BLIND, "harmless": HARMLESS}


def check(name: str, keys: dict[str, object], folder: str, on_card: bool = False) -> None:
    started_s = time.process_time()
    try:
        result = pdsim.check({"kind": "allreduce", **keys}, out=folder)
    except pdsim.InputError as error:
        return print(f"| `{name}` | refused: {error} | | | |", flush=True)
    cpu_s, card = time.process_time() - started_s, ""
    # An illegal address would end this process's use of the card.
    if on_card and result.counterexample and result.verdict != "crash":
        card = pdsim.run(result.counterexample, backend="gpu").result.verdict
    is_stale = result.finding and "stale value" in result.finding.summary
    verdict = result.verdict + " (stale load)" * bool(is_stale)
    return print(f"| `{name}` | {verdict} | {result.states:,} | {cpu_s:.1f} | {card} |", flush=True)


def fuzz(name: str, keys: dict[str, object], folder: str, examples: int) -> None:
    started_s = time.process_time()
    result = pdsim.fuzz({"kind": "allreduce", **keys}, examples=examples, out=folder)
    cpu_s = time.process_time() - started_s
    print(f"| `{name}` | {result.verdict} | {result.executions} runs | {cpu_s:.1f} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["unedited", "four-ranks", *EDITS])
    parser.add_argument("-k", default="", help="only rows with this in their name")
    parser.add_argument("--card", action="store_true", help="run each counterexample on the GPU")
    parser.add_argument("--examples", type=int, default=30, help="for the fuzzer at four ranks")
    options, tree = parser.parse_args(), installed_tree()
    print("| Source | Verdict | Steps | CPU s, less nvcc | Card |\n" + "|---" * 5 + "|")
    with TemporaryDirectory() as folder, ExitStack() as held:
        if options.card:  # so that the runs share one context
            from pdsim_backends.lamport.driver import Gpu

            held.enter_context(Gpu())
        for family, algorithm, dtype in ((*k, d) for k in KERNELS for d in ("bf16", "fp32")):
            name = f"{family} {algorithm} {dtype}"
            keys = {"kernels": str(tree), "kernel_family": family, "algorithm": algorithm}
            if "unedited" in options.parts and options.k in name:
                check(name, keys | {"dtype": dtype, "calls": [3, 1, 2, 3]}, folder)
            if "four-ranks" in options.parts and options.k in name:
                four = {"dtype": dtype, "ranks": 4, "calls": [5, 1, 2, 5], "probes": False}
                fuzz(f"{name}, 4 ranks", keys | four | {"pdl": True}, folder, options.examples)
        for name, edit in (each for part in options.parts for each in EDITS.get(part, {}).items()):
            if options.k in name:
                copy = str(edit.applied(tree, Path(folder, name)))
                keys = {"kernels": copy, "kernel_family": edit.family, "algorithm": edit.algorithm}
                check(name, keys, folder, options.card)


if __name__ == "__main__":
    main()
