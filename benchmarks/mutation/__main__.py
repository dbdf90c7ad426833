"""The share of the engine's mutants that fuzzing alone catches: `python -m benchmarks.mutation`.

One search of `reference` is recorded, with the lines that each execution ran. A mutant then gets
the executions that ran its line, in order, until one gives a finding or its time is up.
"""

import argparse
import os
import pickle
import signal
import sys
import time
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

import yaml

import pdsim
from benchmarks.mutation.operators import ENGINE, Mutant, mutants
from pdsim.search.execution import execute
from pdsim.search.explore import Budget, Explorer

EXPLAINED = yaml.safe_load((Path(__file__).parent / "survivors.yaml").read_text()) or {}
TARGET = 0.9
_STUCK_S = 3  # of CPU in one execution, which otherwise takes milliseconds


def record(executions: int, seed: int) -> tuple[list, dict]:
    """The search's scenarios, and for each line of the engine the indices of those that ran it."""
    scenarios, runs, lines = [], defaultdict(list), set()

    def on_line(frame, event, argument):
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename.startswith(folder) else None

    def traced(scenario, with_tokens):
        lines.clear()
        sys.settrace(on_call)
        try:
            return execute(scenario, with_tokens)
        finally:
            sys.settrace(None)
            for line in lines:
                runs[line].append(len(scenarios))
            scenarios.append((scenario, with_tokens))

    folder = str(ENGINE)
    search = Explorer(pdsim.load("all-topologies", [f"seed={seed}"]), Budget(), traced)
    for execution in islice(search.executions(), executions):
        assert execution.finding is None, execution.finding
    return scenarios, dict(runs)


def hunt(mutant: Mutant, scenarios: list, seconds: float) -> str:
    """The verdict that caught it, or nothing. It runs in a child, which the mutant may wreck."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, _first_verdict(mutant, scenarios, seconds).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        verdict = pipe.read()
    was_stuck = os.WIFSIGNALED(os.waitpid(child, 0)[1])
    return "never yields" if was_stuck else verdict


def _first_verdict(mutant: Mutant, scenarios: list, seconds: float) -> str:
    mutant.apply()
    for scenario, with_tokens in scenarios:
        signal.setitimer(signal.ITIMER_PROF, _STUCK_S)
        try:
            finding = execute(scenario, with_tokens).finding
        except Exception:
            return "breaks a port's rules"
        if finding:
            return finding.verdict
        if time.process_time() > seconds:
            break
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--executions", type=int, default=3000)
    parser.add_argument("--seconds", type=float, default=10, help="of CPU for each mutant")
    parser.add_argument("--explained-seconds", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state", type=Path, help="keeps the search and the kills, to resume from")
    arguments = parser.parse_args()
    state = arguments.state
    if state and state.exists():
        scenarios, runs, verdicts = pickle.loads(state.read_bytes())
    else:
        (scenarios, runs), verdicts = record(arguments.executions, arguments.seed), {}
    executed = [each for each in mutants() if (str(each.path), each.line) in runs]
    for mutant in executed:
        if not verdicts.get(mutant.name):
            own = [scenarios[index] for index in runs[str(mutant.path), mutant.line]]
            seconds = arguments.explained_seconds if mutant.name in EXPLAINED else arguments.seconds
            verdicts[mutant.name] = hunt(mutant, own, seconds)
            print(verdicts[mutant.name] or "SURVIVES", mutant.name, sep="\t", file=sys.stderr)
    if state:
        state.write_bytes(pickle.dumps((scenarios, runs, verdicts)))
    return report(executed, verdicts, len(list(mutants())))


def report(executed: list[Mutant], verdicts: dict[str, str], total: int) -> int:
    survivors = [each.name for each in executed if not verdicts[each.name]]
    open_ones = [name for name in survivors if name not in EXPLAINED]
    caught = len(executed) - len(survivors)
    share = caught / (caught + len(open_ones))
    print(f"{total} mutants, {len(executed)} of executed lines, {caught} caught")
    print(f"By verdict: {dict(Counter(filter(None, verdicts.values())).most_common())}")
    print(f"{len(survivors) - len(open_ones)} survivors are equivalent or only slower")
    print(f"Caught: {caught / len(executed):.1%} of all, {share:.1%} without those. The rest:")
    print(*open_ones, sep="\n")
    return share < TARGET


if __name__ == "__main__":
    sys.exit(main())
