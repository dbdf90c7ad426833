"""The GPU validation job, which `make gpu-test` runs. It writes a report and JUnit XML.

Every stage goes on past failures. The jobs of one stage run side by side on the same cards, and
each keeps to one transport and topology, so that its ranks stay alive from test to test.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pdsim_backends.doctor import examine

from pdsim.core.files import write_atomic

ROOT = Path(__file__).resolve().parent.parent
TRANSPORTS = {
    name.replace("-", ""): name
    for name in ("mooncake", "mooncake-intra", "nccl", "symm-mem", "gloo", "nixl")
}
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
FLASHINFER = "tests/backends/lamport/test_flashinfer_gpu.py"
FEATURES = "tests/backends/test_features.py"
ELSEWHERE = [*ON_RANKS, FEATURES, ALL_REDUCE, COORDINATOR, COUNTEREXAMPLES, FLASHINFER]
TOPOLOGIES = ["tp2to2", "tp2to1", "tp1to2", "tp1to1"]  # the slowest first
OTHER_TOPOLOGIES = f"not ({' or '.join(TOPOLOGIES)} or tp4to2 or llama)"
NO_TESTS_STATUS = 5


def rank_jobs(*transports: str) -> list[list[str]]:
    return [
        [*ON_RANKS, "-k", f"gpu_{transport}_ and {topology}"]
        for topology in [*TOPOLOGIES, OTHER_TOPOLOGIES]
        for transport in transports
    ]


# Each job is a pytest selection, or a benchmark whose table goes into the report as it is.
STAGES = {
    "collectives": [
        *([ALL_REDUCE, "-k", f"ranks{ranks} and not mooncake"] for ranks in (2, 4)),
        *([ALL_REDUCE, "-k", f"deadlock and {name}"] for name in ("custom", "lamport")),
        [MATRIX, "-k", "llama_with and not by_mooncake_"],
        *([MATRIX, "-k", f"llama_in and gpu_{name}_"] for name in ("mooncake", "nccl")),
        [MATRIX, "-k", "tp4to2 and (by_nccl or by_two-shot_)"],
        [MATRIX, "-k", "tp4to2 and not (by_nccl or by_two-shot_ or by_mooncake_)"],
        [COORDINATOR],
        # Apart, because Mooncake compiles its process group at the first import.
        [ALL_REDUCE, "-k", "mooncake"],
        [MATRIX, "-k", "(tp4to2 or llama) and by_mooncake_"],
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
    "kernels": [["tests", *(f"--ignore={path}" for path in ELSEWHERE)]],
    "flashinfer": [[FLASHINFER, "-k", selection] for selection in ("same_bits", "not same_bits")],
    "flashinfer-latency": [["benchmarks/flashinfer_latency.py"]],
    "transfer": [["benchmarks/transfer.py"]],
    "executor": [["benchmarks/executor.py"]],
    "latency": [["benchmarks/latency.py", "--out", "build/latency"]],
    "sglang": [["benchmarks/sglang_latency.py", "--out", "build/sglang-latency"]],
}
# By the first of these that occurs in a test's file and name.
SECTIONS = {
    "test_matrix.test_tokens": "`toy` tokens equal the simulator's, with chunking and retraction",
    "test_features": "`toy` tokens equal the simulator's under each feature of the scheduler",
    "test_pull": "Pull transfers",
    "test_matrix.test_all_reduce": "The same under each all-reduce",
    "test_matrix.test_llama": "A small Llama at TP 2 to 2, with each all-reduce in its CUDA graphs",
    "test_all_reduce.test_sums": "Each exact all-reduce against a plain sum: in three types, "
    "from the symmetric pool, and in CUDA graphs",
    "test_all_reduce": "What else the all-reduces promise",
    "test_fault_plans": "`reference` has no finding under fault plans drawn by the fuzzer",
    "test_counterexamples": "Counterexamples from the simulator, replayed",
    "test_faults": "A replica killed and restarted (the other transports refuse this fault)",
    "conformance": "Port conformance",
    "test_coordinator": "Group coordinator",
    "test_flashinfer_gpu": "FlashInfer's own kernels, against the interpreter and the checker",
    "test_checkpoint_gpu": "Checkpoint and restore of the Lamport workspace",
    "benchmarks/flashinfer_latency": "Microseconds for one token's all-reduce, by "
    "`python benchmarks/flashinfer_latency.py`",
    "benchmarks/executor": "The Llama executor, by `python benchmarks/executor.py`",
    "benchmarks/latency": "Predicted against measured latency, by `python benchmarks/latency.py`",
    "benchmarks/sglang_latency": "Unmodified SGLang against its prediction, by "
    "`python benchmarks/sglang_latency.py`",
    "benchmarks": "A 4,096-token KV transfer, by `python benchmarks/transfer.py`",
    "": "Other tests",
}


def narrowed(arguments: list[str], selection: str | None) -> list[str]:
    """pytest heeds only its last `-k`."""
    if not selection or arguments[0].startswith("benchmarks"):
        return arguments
    if "-k" in arguments:
        selection = f"({arguments[arguments.index('-k') + 1]}) and ({selection})"
    return [*arguments, "-k", selection]


def run_job(
    folder: Path, deadline: float, selection: str | None, name: str, arguments: list[str]
) -> list[ET.Element]:
    junit, log = folder / f"{name}.xml", folder / f"{name}.log"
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
        label = arguments[0] if is_benchmark else f"the job for {arguments[-1]}"
        cases.append(case := ET.Element("testcase", classname="", name=label))
        ET.SubElement(case, "system-out").text = log.read_text(errors="replace")[-20_000:]
        if status:
            late = ", at the stage's timeout" * (time.monotonic() > deadline)
            ET.SubElement(case, "failure", message=f"it ended with status {status}{late}")
    return cases


def has_failed(case: ET.Element) -> bool:
    return case.find("failure") is not None or case.find("error") is not None


def properties(case: ET.Element, name: str) -> list[str]:
    return [each.get("value", "") for each in case.findall(f".//property[@name='{name}']")]


def cell(cases: list[ET.Element]) -> str:
    ran = [case for case in cases if case.find("skipped") is None]
    if failed := sum(map(has_failed, ran)):
        return f"**{failed} of {len(ran)} failed**"
    said = [text for case in ran for text in properties(case, "cell")]
    return ", ".join(said) or {0: "not run", 1: "ok"}.get(len(ran), f"ok ({len(ran)} tests)")


def table(cases: list[ET.Element]) -> list[str]:
    """A test names its row through a property, or else shares one with its function's others."""
    if cases[0].get("name", "").startswith("benchmarks"):
        lines = re.findall(r"^\|.*", cases[0].findtext("system-out", ""), re.MULTILINE)
        return lines + ["", "**It failed, or missed its target.**"] * has_failed(cases[0])
    cells: dict[tuple[str, str], list[ET.Element]] = {}
    for case in cases:
        name = case.get("name", "")
        row = [*properties(case, "row"), re.sub(r"^test_|\[.*", "", name).replace("_", " ")][0]
        transport = re.search(r"[\[-]gpu_([a-z]+)_", name)
        ranks = re.search(r"\[ranks(\d+)", name)
        column = (
            TRANSPORTS[transport[1]] if transport else f"{ranks[1]} ranks" if ranks else "result"
        )
        cells.setdefault((row, column), []).append(case)
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    return [
        f"| | {' | '.join(columns)} |",
        "|---" * (1 + len(columns)) + "|",
        *(f"| {r} | {' | '.join(cell(cells.get((r, c), [])) for c in columns)} |" for r in rows),
    ]


def sections(cases: list[ET.Element]) -> list[str]:
    grouped: dict[str, list[ET.Element]] = {title: [] for title in SECTIONS.values()}
    for case in cases:
        name = f"{case.get('classname')}.{case.get('name')}"
        grouped[next(title for key, title in SECTIONS.items() if key in name)].append(case)
    parts = (["", f"## {title}", "", *table(each)] for title, each in grouped.items() if each)
    return [line for part in parts for line in part]


def machine() -> tuple[str, list[str]]:
    """What this is, and what cannot have run on it."""
    checks = {check.name: check for check in examine(engines=())}
    if not checks["--backend gpu"].ok:
        print(f"error: {checks['--backend gpu'].detail}", file=sys.stderr)
        sys.exit(2)
    cards = checks["--backend gpu"].detail.split(";")[0].split(", ")
    not_run = ["Several hosts, and Mooncake over RDMA: this job does not try them."]
    if len(cards) == 1:
        not_run.append(
            "Several GPUs. Every rank shared one card, so NCCL ran over sockets and used none of "
            "its symmetric kernels, no byte crossed NVLink, and no barrier spanned two GPUs."
        )
    if not checks["all_reduce: multimem"].ok:
        not_run.append("The multimem all-reduce, which needs multicast.")
    return f"{len(cards)} x {cards[0]}, {checks['--backend cpu'].detail}", not_run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("-k", dest="selection", metavar="EXPRESSION", help="as for pytest")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-test", help="logs and JUnit")
    parser.add_argument("--report", type=Path, default=ROOT / "reports/gpu.md")
    parser.add_argument("--stage-timeout", type=float, default=3600, metavar="SECONDS")
    parser.add_argument("--jobs", type=int, default=14, help="at once; each needs some 5 GB of GPU")
    options = parser.parse_args()
    hardware, not_run = machine()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"

    suites, done = ET.Element("testsuites"), []
    for stage in options.only:
        jobs, started = STAGES[stage], time.monotonic()
        run = partial(run_job, options.out, started + options.stage_timeout, options.selection)
        with ThreadPoolExecutor(options.jobs) as threads:
            results = threads.map(run, [f"{stage}-{n}" for n in range(len(jobs))], jobs)
            cases = [case for result in results for case in result]
        failures, took_s = sum(map(has_failed, cases)), round(time.monotonic() - started)
        counts = {"tests": str(len(cases)), "failures": str(failures), "time": str(took_s)}
        ET.SubElement(suites, "testsuite", counts, name=stage).extend(cases)
        print(f"{stage}: {failures} of {len(cases)} failed, in {took_s} s", flush=True)

        write_atomic(options.out / "junit.xml", ET.tostring(suites, "unicode"))
        done.append(stage)
        left_out = [f"`{each}`" for each in STAGES if each not in done]
        skipped = [f"In this run, the stages {', '.join(left_out)}."] * bool(left_out)
        command = "scripts/gpu_test.py" + f" --only {' '.join(done)}" * bool(left_out)
        if options.selection:
            command += f" -k '{options.selection}'"
            skipped.append("Whatever tests that `-k` leaves out.")
        lines = [
            "# GPU validation",
            "",
            f"Written by `{command}` (`make gpu-test`) on {hardware}.",
            "`tp2to1` is TP 2 on prefill and TP 1 on decode; `pp2x2` has two pipeline stages of "
            "TP 2, and `dp2` two DP attention groups.",
            *sections(list(suites.iter("testcase"))),
            *("", "## Not run", ""),
            *(f"- {line}" for line in not_run + skipped),
        ]
        write_atomic(options.report, "\n".join(lines) + "\n")
    return int(any(map(has_failed, suites.iter("testcase"))))


if __name__ == "__main__":
    sys.exit(main())
