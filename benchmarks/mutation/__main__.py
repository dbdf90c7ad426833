"""The share of the engine's mutants that fuzzing alone catches: `python -m benchmarks.mutation`.

Searches of `reference` are recorded, with the code that each execution ran. A mutant then gets
the executions that ran its code, in order, until one gives a finding or its time is up.
"""

import argparse
import pickle
import sys
from collections import Counter
from pathlib import Path
from statistics import median

import yaml

from benchmarks.mutation.hunt import Outcome, hunt, record
from benchmarks.mutation.operators import Mutant, mutants

_REASONS = yaml.safe_load((Path(__file__).parent / "survivors.yaml").read_text())
EXPLAINED = {name: kind for kind, reasons in _REASONS.items() for name in reasons}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--executions", type=int, default=9000)
    parser.add_argument("--seconds", type=float, default=90, help="of CPU for each mutant, in all")
    parser.add_argument("--explained-seconds", type=float, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of mutants' names")
    parser.add_argument("--state", type=Path, help="a folder to resume from, for the same engine")
    arguments = parser.parse_args()
    state, everyone = arguments.state, list(mutants())
    if not (recording := _load(state, "recording")):
        recording = record(everyone, arguments.executions, arguments.seed)
        _save(state, "recording", recording)
    if recording.runs.keys() != {each.name for each in everyone}:
        parser.error(f"{state} is from another engine; name a new folder")
    outcomes = _load(state, "outcomes") or {}
    chosen = [each for each in everyone if any(part in each.name for part in arguments.only)]
    executed = [each for each in chosen if recording.runs[each.name]]
    if not executed:
        parser.error("--only matches no mutant of executed code")
    for mutant in executed:
        name, before = mutant.name, outcomes.get(mutant.name, Outcome())
        seconds = arguments.explained_seconds if name in EXPLAINED else arguments.seconds
        if (
            not before.verdict
            and before.cpu_s < seconds
            and before.runs < len(recording.runs[name])
        ):
            after = outcomes[name] = hunt(mutant, recording, before, seconds)
            print(f"{after.verdict or 'SURVIVES'}\t{after.runs}\t{name}", file=sys.stderr)
            _save(state, "outcomes", outcomes)
    return report(chosen, executed, outcomes)


def report(chosen: list[Mutant], executed: list[Mutant], outcomes: dict[str, Outcome]) -> bool:
    results = {each.name: outcomes.get(each.name, Outcome()) for each in executed}
    caught = {name: each for name, each in results.items() if each.verdict}
    unexplained = [name for name in results if name not in caught and name not in EXPLAINED]
    print(f"{len(chosen)} mutants, {len(executed)} of executed code, {len(caught)} caught")
    kinds = Counter(each.kind for each in executed)
    for kind, count in kinds.most_common():
        print(f"  {kind}: {sum(e.name in caught for e in executed if e.kind == kind)} of {count}")
    print(f"By verdict: {dict(Counter(each.verdict for each in caught.values()).most_common())}")
    if firsts := sorted(each.execution for each in caught.values()):
        print(f"Caught at the search's execution: median {median(firsts):.0f}, last {firsts[-1]}")
    harmless = Counter(
        EXPLAINED[name] for name in results.keys() - caught.keys() if name in EXPLAINED
    )
    print(f"{harmless.total()} survivors are explained: {dict(harmless.most_common())}")
    for name in caught.keys() & EXPLAINED.keys():
        print(f"Explained as harmless, yet caught: {name}")
    for each in chosen:
        if each.name not in results:
            print(f"Never executed: {each.name}")
    print(f"Caught: {len(caught) / len(results):.1%} of all. {len(unexplained)} are unexplained:")
    for name in unexplained:
        each = results[name]
        print(f"{name}  [changed {each.changed} of {each.runs} runs, {each.cut_off} cut off]")
    return bool(unexplained)


def _load(state: Path | None, name: str):
    return pickle.loads((state / name).read_bytes()) if state and (state / name).exists() else None


def _save(state: Path | None, name: str, value: object) -> None:
    if state:
        state.mkdir(parents=True, exist_ok=True)
        (partial := state / f"{name}.partial").write_bytes(pickle.dumps(value))
        partial.replace(state / name)


if __name__ == "__main__":
    sys.exit(main())
