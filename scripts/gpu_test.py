"""The GPU validation job, which `make gpu-test` runs. It writes a report and JUnit XML.

It goes on past failures. The jobs of tests run side by side on the same cards, and each keeps to
one transport and topology, so that its ranks stay alive from test to test. Benchmarks run alone.
"""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

from gpu_report import has_failed, markdown
from pdsim_backends.doctor import examine

from pdsim.core.files import write_atomic

ROOT = Path(__file__).resolve().parent.parent
MATRIX = "tests/backends/test_matrix.py"
ON_RANKS = [
    "tests/conformance",
    MATRIX,
    "tests/backends/test_faults.py",
    "tests/backends/test_fault_plans.py",
    "tests/backends/test_pull.py",
]
ALL_REDUCE = "tests/backends/test_all_reduce.py"
COORDINATOR = "tests/backends/test_coordinator.py"
COUNTEREXAMPLES = "tests/backends/test_counterexamples.py"
LAMPORT = "tests/backends/lamport"
FLASHINFER = f"{LAMPORT}/test_flashinfer_gpu.py"
FEATURES = "tests/backends/test_features.py"
LATENCY = "benchmarks/latency.py"
ELSEWHERE = [*ON_RANKS, FEATURES, ALL_REDUCE, COORDINATOR, COUNTEREXAMPLES, LAMPORT]
TOPOLOGIES = ["tp2to2", "tp2to1", "tp1to2", "tp1to1"]  # the slowest first
OTHER_TOPOLOGIES = f"not ({' or '.join(TOPOLOGIES)} or tp4to2 or llama)"
NO_TESTS_STATUS = 5
SOURCE_FOLDERS = ("pdsim", "backends", "scenarios", "tests", "benchmarks", "scripts")
SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".yaml")

Machine = tuple[str, list[str]]  # what it is, and what cannot have run on it


def rank_jobs(*transports: str) -> list[list[str]]:
    return [
        [*ON_RANKS, "-k", f"gpu_{transport}_ and {topology}"]
        for topology in [*TOPOLOGIES, OTHER_TOPOLOGIES]
        for transport in transports
    ]


# Each job is a pytest selection or a benchmark.
STAGES = {
    "collectives": [
        # Apart, because Mooncake compiles its process group at the first import.
        [ALL_REDUCE, "-k", "mooncake"],
        [MATRIX, "-k", "(tp4to2 or llama) and by_mooncake_"],
        *([ALL_REDUCE, "-k", f"ranks{ranks} and not mooncake"] for ranks in (2, 4)),
        *([ALL_REDUCE, "-k", f"deadlock and {name}"] for name in ("custom", "lamport")),
        [MATRIX, "-k", "llama_with and not by_mooncake_"],
        *([MATRIX, "-k", f"llama_in and gpu_{name}_"] for name in ("mooncake", "nccl")),
        [MATRIX, "-k", "tp4to2 and (by_nccl or by_two-shot_)"],
        [MATRIX, "-k", "tp4to2 and not (by_nccl or by_two-shot_ or by_mooncake_)"],
        [COORDINATOR],
    ],
    "ranks": [
        [COUNTEREXAMPLES],
        *rank_jobs("mooncake", "mooncakeintra", "nccl", "symmmem"),
    ],
    "features": [
        *([FEATURES, "-k", f"tp1to1 and {which}"] for which in ("all", "not all")),
        *([FEATURES, "-k", f"tp2to1 and gpu_{name}_"] for name in ("mooncake", "nccl")),
        [FEATURES, "-k", "dp2"],
    ],
    "gloo": rank_jobs("gloo"),
    "nixl": [*rank_jobs("nixl"), ["tests/backends/test_pull.py", "-k", "llama"]],
    "kernels": [
        [LAMPORT, f"--ignore={FLASHINFER}"],
        ["tests", *(f"--ignore={path}" for path in ELSEWHERE)],
    ],
    "flashinfer": [[FLASHINFER, "-k", selection] for selection in ("same_bits", "not same_bits")],
    "flashinfer-latency": [["benchmarks/flashinfer_latency.py"]],
    "lamport-latency": [["benchmarks/lamport_latency.py"]],
    "transfer": [["benchmarks/transfer.py"]],
    "executor": [["benchmarks/executor.py"]],
    "latency": [[LATENCY, "--out", "build/latency"]],
    "sglang": [["benchmarks/sglang_latency.py", "--out", "build/sglang-latency"]],
}


def narrowed(arguments: list[str], selection: str | None) -> list[str]:
    """pytest heeds only its last `-k`."""
    if not selection or arguments[0].startswith("benchmarks"):
        return arguments
    if "-k" in arguments:
        selection = f"({arguments[arguments.index('-k') + 1]}) and ({selection})"
    return [*arguments, "-k", selection]


def run_job(options: argparse.Namespace, name: str, arguments: list[str]) -> list[ET.Element]:
    junit, log = options.out / f"{name}.xml", options.out / f"{name}.log"
    deadline, selection = time.monotonic() + options.stage_timeout, options.selection
    if options.azure and arguments[0] == LATENCY:
        arguments = [*arguments, "--azure", str(options.azure.resolve())]
    junit.unlink(missing_ok=True)
    is_benchmark = arguments[0].startswith("benchmarks")
    pytest = ["-m", "pytest", "-v", "-m", "gpu", "-p", "no:cacheprovider", "--tb=short"]
    pytest += [f"--junitxml={junit}", "-o", "junit_family=xunit1", "--durations=5"]
    command = [sys.executable, *([] if is_benchmark else pytest), *narrowed(arguments, selection)]
    with log.open("w") as output:
        job = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output)
        # An interrupt lets pytest write what it has.
        for wait_s, stop in ((deadline - time.monotonic(), signal.SIGINT), (20, signal.SIGKILL)):
            try:
                job.wait(wait_s)
            except subprocess.TimeoutExpired:
                job.send_signal(stop)
        status = job.wait()
    cases = list(ET.parse(junit).iterfind(".//testcase[@name]")) if junit.exists() else []
    junit.unlink(missing_ok=True)
    if selection and status == NO_TESTS_STATUS:
        return []
    if is_benchmark or status not in (0, 1) or (status and not any(map(has_failed, cases))):
        label = arguments[0] if is_benchmark else f"The job {name}"
        cases.append(case := ET.Element("testcase", classname="", name=label))
        ET.SubElement(case, "system-out").text = log.read_text(errors="replace")[-20_000:]
        if status:
            late = ", at its timeout" * (time.monotonic() > deadline)
            ET.SubElement(case, "failure", message=f"it ended with status {status}{late}")
    return cases


def machine() -> Machine:
    checks = {check.name: check for check in examine(engines=())}
    if not checks["--backend gpu"].ok:
        print(f"error: {checks['--backend gpu'].detail}", file=sys.stderr)
        sys.exit(2)
    cards = checks["--backend gpu"].detail.split(";")[0].split(", ")
    not_run = [
        "Several hosts, Mooncake over RDMA, and a rank that drops out of Mooncake's mask of active "
        "ranks: this job does not try them."
    ]
    if len(cards) == 1:
        not_run.append(
            "Several GPUs. Every rank shared one card, which shows that the collectives are right "
            "and not how fast they are. NCCL ran over sockets and used none of its symmetric "
            "kernels, no byte crossed NVLink, and no barrier spanned two GPUs. The same tests give "
            "each rank a GPU of its own where they find enough."
        )
    if not checks["all_reduce: multimem"].ok:
        not_run.append(
            "The multimem all-reduce, which needs multicast. `two-shot` stood in for it."
        )
    return f"{len(cards)} x {cards[0]}, {checks['--backend cpu'].detail}", not_run


def code_digest() -> str:
    files = (ROOT.glob(f"{folder}/**/*") for folder in SOURCE_FOLDERS)
    sources = sorted(path for each in files for path in each if path.suffix in SOURCE_SUFFIXES)
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]


def run_stages(
    stages: list[str], options: argparse.Namespace
) -> Iterator[tuple[str, list[ET.Element]]]:
    alone = [stage for stage in stages if STAGES[stage][0][0].startswith("benchmarks")]
    together = [stage for stage in stages if stage not in alone]
    for group in [together, *([stage] for stage in alone)]:
        with ThreadPoolExecutor(options.jobs) as threads:
            jobs = {
                stage: [
                    threads.submit(run_job, options, f"{stage}-{number}", arguments)
                    for number, arguments in enumerate(STAGES[stage])
                ]
                for stage in group
            }
            for stage in group:
                yield stage, [case for job in jobs[stage] for case in job.result()]


def write_report(suites: ET.Element, options: argparse.Namespace, found: Machine) -> None:
    hardware, not_run = found
    done = [suite.get("name", "") for suite in suites]
    command = "scripts/gpu_test.py"
    if left_out := [f"`{each}`" for each in STAGES if each not in done]:
        command += f" --only {' '.join(done)}"
        not_run = [*not_run, f"In this run, the stages {', '.join(left_out)}."]
    if "latency" in done and not options.azure:
        not_run = [*not_run, "The latency workload from Azure's trace, which needs `--azure`."]
    if options.selection:
        command += f" -k '{options.selection}'"
        not_run = [*not_run, "Whatever tests that `-k` leaves out."]
    write_atomic(options.out / "junit.xml", ET.tostring(suites, "unicode"))
    write_atomic(options.report, markdown(suites, command, hardware, not_run))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("-k", dest="selection", metavar="EXPRESSION", help="as for pytest")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-test", help="logs and JUnit")
    parser.add_argument("--report", type=Path, default=ROOT / "reports/gpu.md")
    parser.add_argument(
        "--stage-timeout", type=float, default=3600, metavar="SECONDS", help="for each of its jobs"
    )
    parser.add_argument("--jobs", type=int, default=14, help="at once; each needs some 5 GB of GPU")
    parser.add_argument("--azure", type=Path, help="Azure's conversation trace, for `latency`")
    parser.add_argument(
        "--resume",
        action="store_true",
        help="keep the other stages in --out, if they ran on the same code, packages and hardware",
    )
    options = parser.parse_args()
    found, started = machine(), time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"

    packages = sorted(f"{each.name} {each.version}" for each in distributions())
    run = {
        "code": code_digest(),
        "packages": hashlib.sha256(str(packages).encode()).hexdigest()[:12],
        "hardware": found[0],
        "options": f"{options.selection} {options.azure}",
    }
    suites, earlier = ET.Element("testsuites"), options.out / "junit.xml"
    if options.resume and earlier.exists():
        suites.extend(
            suite
            for suite in ET.parse(earlier).getroot()
            if run.items() <= suite.attrib.items() and suite.get("name") not in options.only
        )
    for stage, cases in run_stages(options.only, options):
        failures, at_s = sum(map(has_failed, cases)), round(time.monotonic() - started)
        counts = {"tests": str(len(cases)), "failures": str(failures)}
        ET.SubElement(suites, "testsuite", counts | run, name=stage).extend(cases)
        print(f"{stage}: {failures} of {len(cases)} failed, after {at_s} s", flush=True)
        write_report(suites, options, found)
    return int(any(map(has_failed, suites.iter("testcase"))))


if __name__ == "__main__":
    sys.exit(main())
