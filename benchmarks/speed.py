"""Whole-command CPU time and peak memory: `make bench`. Exits with 1 on a missed target.

Times on a shared machine drift, so the two simulators take turns and only ratios are judged.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean, median

import yaml

RELEASED = "554fb80"
PARTS = (
    "baseline",
    "released",
    "sweep",
    "replays",
    "patch",
    "model",
    "start",
    "growth",
    "million",
    "cluster",
    "fuzz",
)
POISSON = {"rate_per_s": 8, "input_tokens": 1024, "output_tokens": 256}
# Ten times what prefill can take, with timeouts too long to thin the queue.
OVERLOAD = {"rate_per_s": 400, "input_tokens": 1024, "output_tokens": 16}
EMPTY_PATCHES = """
from pdsim.patches import DecodeScheduler, Patch

class Empty(Patch):
    class Decode(DecodeScheduler):
        def setup(self):
            super().setup()

class Alike(Empty):
    treats_ranks_alike = True
"""
SWEEP_FLAGS = "--gpus 16 --tp 2,4,8 --seeds 1 --cost-error-percent 0 --jobs 1"
FEATURES = {
    "model": "gpt-oss-120b",
    "transfer": {"mode": "pull"},
    "speculative": {},
    "lora": {},
    "priority": {},
    "prefill": {"tp_size": 2, "enable_hierarchical_cache": True},
    "decode": {"tp_size": 2, "enable_radix_cache": True},
}
SHARING = {"rate_per_s": 8, "input_tokens": 1024, "output_tokens": 32, "prefix_tokens": 512}
# As a search runs them: in one process, many times over. It prints the CPU time of the runs alone.
REPLAYS = """
import sys, time
from pathlib import Path
import pdsim
from pdsim.search.execution import execute

paths = sorted(Path(sys.argv[1]).rglob("counterexamples/*.yaml"))
scenarios = [pdsim.load(path, ["patches=[]"]) for path in paths]
started_s = time.process_time()
for scenario in scenarios * 20:
    execute(scenario)
print(time.process_time() - started_s)
"""
NO_TIMEOUTS = {"bootstrap_s": 1e6, "waiting_s": 1e6}


@dataclass
class Usage:
    cpu_s: float
    peak_mb: float
    output: str


def measure(*command: object, folder: Path | None = None) -> Usage:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as errors:
        words = list(map(str, command))
        process = subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=errors, cwd=folder, env=environment, text=True
        )
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(words)} failed:\n{output[:2000]}{errors.read()[-2000:]}")
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, output)


def pdsim(command: str, scenario: Path | dict, *flags: object, tree: Path | None = None) -> Usage:
    """`tree`: another checkout, which Python finds first because it is the working folder."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(scenario, dict):
            (path := Path(folder, "scenario.yaml")).write_text(yaml.safe_dump(scenario))
            scenario = path
        return measure(
            sys.executable, "-m", "pdsim", command, scenario, "--json", *flags, folder=tree
        )


@contextmanager
def released_tree() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASED], check=True, capture_output=True)
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder)


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.data, self.rounds = arguments.data.resolve(), arguments.rounds
        self.aisimulate = arguments.aisimulate.absolute()
        self.missed = False

    def row(self, what: str, figure: str, target: str, is_met: bool) -> None:
        self.missed |= not is_met
        print(f"| {what} | {figure} | {target} | {'met' if is_met else '**missed**'} |", flush=True)

    def baseline(self) -> None:
        for name, most in (("poisson", 0.75), ("mooncake", 0.5)):
            pairs = [self._pair(name) for _ in range(self.rounds)]
            ratios = sorted(ours.cpu_s / theirs.cpu_s for ours, theirs in pairs)
            ours_s, theirs_s = (median(pair[side].cpu_s for pair in pairs) for side in (0, 1))
            ours_mb, theirs_mb = (max(pair[side].peak_mb for pair in pairs) for side in (0, 1))
            figure = (
                f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
                f"{ours_s:.1f} s against {theirs_s:.1f} s"
            )
            self.row(f"{name}: CPU over AISimulate's", figure, str(most), median(ratios) <= most)
            figure = f"{ours_mb:.0f} MB against {theirs_mb:.0f} MB"
            self.row(f"{name}: memory", figure, "less, and 300 MB", ours_mb < min(theirs_mb, 300))

    def _pair(self, name: str) -> tuple[Usage, Usage]:
        folder = self.data / "bench"
        with tempfile.TemporaryDirectory() as out:
            command = "predict", "-c", f"aisimulate-{name}.yaml", "--output-dir", out, "--overwrite"
            theirs = measure(self.aisimulate, *command, folder=folder)
        return pdsim("run", folder / f"{name}.yaml"), theirs

    def ratio(
        self, what: str, ours: Callable[[], Usage], base: Callable[[], Usage], most: float
    ) -> None:
        pairs = [(ours().cpu_s, base().cpu_s) for _ in range(self.rounds)]
        ratios = sorted(ours_s / base_s for ours_s, base_s in pairs)
        ours_s, base_s = map(median, zip(*pairs, strict=True))
        figure = (
            f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
            f"{ours_s:.1f} s against {base_s:.1f} s"
        )
        self.row(what, figure, str(most), median(ratios) <= most)

    def released(self) -> None:
        run = partial(pdsim, "run", self.data / "bench/poisson.yaml")
        with released_tree() as tree:
            self.ratio(f"poisson: CPU over {RELEASED}'s", run, partial(run, tree=tree), 1)

    def sweep(self) -> None:
        sweep = partial(pdsim, "sweep", self.data / "bench/sweep.yaml", *SWEEP_FLAGS.split())
        with released_tree() as tree:
            self.ratio(f"sweep: CPU over {RELEASED}'s", sweep, partial(sweep, tree=tree), 0.2)
        winner = json.loads(sweep().output)["winner"]
        rates = {
            layout["name"]: layout["goodput_per_gpu"]
            for layout in json.loads(sweep("--full").output)["layouts"]
        }
        share = rates[winner] / max(rates.values())
        self.row(
            "sweep: its winner over the best of `--full`", f"{share:.2f}", "0.97", share >= 0.97
        )

    def replays(self) -> None:
        def replay(stored: Path, tree: Path | None = None) -> Usage:
            usage = measure(sys.executable, "-c", REPLAYS, stored, folder=tree)
            return replace(usage, cpu_s=float(usage.output))

        with released_tree() as tree:
            what = f"Its counterexamples with `patches=[]`: CPU over {RELEASED}'s"
            self.ratio(what, partial(replay, tree), partial(replay, tree, tree), 0.75)

    def model(self) -> None:
        run = partial(pdsim, "run", self.data / "bench/sglang-model.yaml")
        reference = partial(run, "--set=scheduler=reference")
        self.ratio("The model of SGLang over `reference`", run, reference, 5)

    def patch(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "empty.py")).write_text(EMPTY_PATCHES)
            for name, size in (("Empty", 1), ("Alike", 4)):
                sizes = (f"--set={role}.tp_size={size}" for role in ("prefill", "decode"))
                plain = partial(pdsim, "run", self.data / "bench/poisson.yaml", *sizes)
                patched = partial(plain, f"--set=patches=[{file}:{name}]")
                self.ratio(f"poisson at TP {size}: an empty patch over none", patched, plain, 1.3)

    def start(self) -> None:
        cpu_s = median(pdsim("run", {"workload": {"requests": 1}}).cpu_s for _ in range(5))
        self.row("One request", f"{cpu_s:.2f} s", "0.5 s", cpu_s < 0.5)
        gap = {"workload": {"trace": str(self.data / "cases/inputs/idle-gap.csv")}}
        cpu_s = median(pdsim("run", gap).cpu_s for _ in range(5))
        self.row("A trace with a long idle gap", f"{cpu_s:.2f} s", "1 s", cpu_s < 1)

    def growth(self) -> None:
        for name, keys, workload in (
            ("steady", {}, POISSON),
            ("overloaded", {}, OVERLOAD),
            ("steady, with every feature", FEATURES, SHARING),
            ("overloaded, with every feature", FEATURES, SHARING | {"rate_per_s": 400}),
            ("colocated", {"colocated": True}, POISSON),
        ):
            small, large = (
                keys | {"timeouts": NO_TIMEOUTS, "workload": workload | {"requests": count}}
                for count in (4000, 40_000)
            )
            # The short run is repeated beside the long one, so that both meet the same drift.
            with ThreadPoolExecutor(1) as beside:
                long_run, short_runs = beside.submit(pdsim, "run", large), [pdsim("run", small)]
                while not long_run.done():
                    short_runs.append(pdsim("run", small))
            large_s, small_s = long_run.result().cpu_s, mean(each.cpu_s for each in short_runs)
            ratio = large_s / small_s
            figure = f"{ratio:.1f} ({large_s:.1f} s against {small_s:.1f} s)"
            self.row(f"40,000 requests over 4,000, {name}", figure, "11", ratio <= 11)

    def million(self) -> None:
        usage = pdsim("run", {"workload": POISSON | {"requests": 1_000_000}})
        figure = f"{usage.peak_mb:.0f} MB, {usage.cpu_s:.0f} s"
        self.row("A million requests", figure, "1,000 MB", usage.peak_mb <= 1000)

    def cluster(self) -> None:
        side = {"replicas": 16, "tp_size": 8}
        trace = str(self.data / "traces" / "mooncake_conversation.jsonl")
        scenario = {"model": "llama-3.1-70b", "page_size": 64, "prefill": side, "decode": side}
        cpu_s = pdsim("run", scenario | {"workload": {"trace": trace}}).cpu_s
        self.row("Mooncake trace on 256 GPUs", f"{cpu_s:.1f} s", "60 s", cpu_s < 60)

    def fuzz(self) -> None:
        scenario = {"model": "toy", "prefill": {"tp_size": 2}, "decode": {"tp_size": 2}}
        usage = pdsim("fuzz", scenario, "--examples", 5000)
        result = json.loads(usage.output)
        rate = result["executions"] / usage.cpu_s
        figure = f"{rate:.0f}, of {result['events_per_execution']:.0f} events each"
        self.row("Fuzzing at TP 2, 1P1D: executions a second", figure, "200", rate >= 200)
        self.row("Fuzzing: the same", "", "300", rate >= 300)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
    parser.add_argument("--data", type=Path, default=Path("../shared"), help="bench/ and traces/")
    parser.add_argument("--aisimulate", type=Path, default=Path(".venv-aisimulate/bin/aisimulate"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    bench = Bench(arguments)
    print("| What | Measured | Target | |\n|---|---|---|---|")
    for part in arguments.parts or PARTS:
        getattr(bench, part)()
    return bench.missed


if __name__ == "__main__":
    sys.exit(main())
