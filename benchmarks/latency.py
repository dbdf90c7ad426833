"""Calibrates one GPU, then validates the workloads in benchmarks/latency/ against that profile.

    python benchmarks/latency.py --out latency --azure AzureLLMInferenceTrace_conv.csv

With --measured, it predicts again beside the real runs of an earlier --out, and needs no GPU.
It exits with 1 if any workload misses its tolerance or cannot run.
"""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pdsim
from pdsim.cli.output import say
from pdsim.core.errors import InputError
from pdsim.core.files import write_atomic
from pdsim.report.store import to_json
from pdsim.report.validation import cells, outcome
from pdsim.scenario.load import load_scenario
from pdsim.study.validate.compare import Tolerances
from pdsim.study.validate.result import Validation
from pdsim.study.validate.run import RealRuns, validate

FOLDER = Path(__file__).with_suffix("")
# Neighbours with the same layout and transport share their processes.
WORKLOADS = {
    "light": "symm-mem",
    "near-saturation": "symm-mem",
    "retraction": "symm-mem",
    "long-chunked": "mooncake-intra",
    "azure": "mooncake-intra",
    "shared-prefixes": "mooncake-intra",
}
TIMEOUT_S = 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("latency"))
    parser.add_argument("--azure", type=Path, help="the trace; its workload is left out without it")
    parser.add_argument("--profile", help="use this profile, and do not calibrate")
    parser.add_argument("--measured", type=Path, help="the folder of earlier real runs")
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    parser.add_argument("--backend", default="gpu")
    parser.add_argument("--transport", help="in place of each workload's own")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    if arguments.measured and not arguments.profile:
        parser.error("--measured needs --profile")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = [name for name in arguments.only or WORKLOADS if name != "azure" or arguments.azure]
    transports = {name: arguments.transport or WORKLOADS[name] for name in names}
    profile = arguments.profile or arguments.out / "profile.yaml"
    if not arguments.profile:
        pdsim.calibrate(
            FOLDER / "light.yaml",
            arguments.overrides,
            backend=arguments.backend,
            transports=transports.values(),
            out=arguments.out,
            on_step=say,
        )
    validations: dict[str, Validation] = {}
    with ExitStack() as stack:
        pool = None
        if not arguments.measured:
            from pdsim_backends.warm_ranks import WarmRanks

            pool = stack.enter_context(WarmRanks(arguments.backend))
        for name in names:
            began_s = time.monotonic()
            overrides = [*arguments.overrides, f"hardware={profile}"]
            trace = arguments.azure if name == "azure" else None
            real = RealRuns(arguments.backend, transports[name], timeout_s=TIMEOUT_S, pool=pool)
            measured = arguments.measured and arguments.measured / f"{name}.json"
            try:
                scenario = load_scenario(FOLDER / f"{name}.yaml", overrides, trace=trace)
                validations[name] = validate(scenario, real, measured, Tolerances(), say)
            except InputError as error:
                say(f"{name} could not run: {error}")
                continue
            write_atomic(arguments.out / f"{name}.json", to_json(validations[name]))
            say(f"{name}: {validations[name].verdict} in {time.monotonic() - began_s:.0f} s")
    metrics = metrics_table(validations)
    write_atomic(arguments.out / "tables.md", f"{metrics}\n{stages_table(validations)}")
    print(metrics, end="")
    return int(sum(each.verdict == "ok" for each in validations.values()) < len(names))


def metrics_table(validations: dict[str, Validation]) -> str:
    rows = [
        (name, *cells(row), outcome(row))
        for name, validation in validations.items()
        for row in validation.metrics
        if row.tolerance is not None
    ]
    return markdown(("Workload", "Figure", "Predicted", "Measured", "Error", "Spread", ""), rows)


def stages_table(validations: dict[str, Validation]) -> str:
    stages: dict[str, dict[str, str]] = {}
    for name, validation in validations.items():
        for row in validation.stages:
            stages.setdefault(row.name, {})[name] = " / ".join(cells(row)[1:3])
    rows = [
        (stage, *(each.get(name, "-") for name in validations)) for stage, each in stages.items()
    ]
    return markdown(("Mean ms, predicted / measured", *validations), rows)


def markdown(heading: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = (heading, ("---",) * len(heading), *rows)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    sys.exit(main())
