"""The GPU validation job, which `make gpu-test` runs. It writes a report and JUnit XML.

Every stage goes on past failures. Jobs of one stage run side by side, on the same cards.
"""

import argparse
import os
import re
import subprocess
import sys
import time
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from pdsim_backends.doctor import examine

from pdsim.files import write_atomic

ROOT = Path(__file__).resolve().parent.parent
TRANSPORTS = ("mooncake", "mooncake-intra", "nccl", "symm-mem", "gloo")
JOB_TIMEOUT_S = 1800


@dataclass
class Job:
    """A pytest selection, or a benchmark whose output goes into the report as it is."""

    arguments: list[str]
    column: str = "result"
    is_benchmark: bool = False
    output: str = ""
    cases: list[ET.Element] = field(default_factory=list)


def on_each_transport(path: str, words: str = "", shards: int = 1) -> list[Job]:
    return [
        Job(
            [path, "-k", f"gpu_{name.replace('-', '')}_ {words}" + f" and part{n}" * (shards > 1)],
            name,
        )
        for name in TRANSPORTS
        for n in range(shards)
    ]


def stages() -> dict[str, tuple[str, list[Job]]]:
    matrix = "tests/backends/test_matrix.py"
    jobs = {
        "ports": ("Port conformance", on_each_transport("tests/conformance")),
        "groups": ("Group coordinator", [Job(["tests/backends/test_coordinator.py"])]),
        "tokens": (
            "`toy` tokens against the simulator's, with chunking and retraction",
            on_each_transport(matrix, "and test_tokens"),
        ),
        "all-reduce": (
            "TP 2 to 2 under each all-reduce",
            on_each_transport(matrix, "and test_all_reduce"),
        ),
    }
    covered = {job.arguments[0] for _, stage in jobs.values() for job in stage}
    others = Job(["tests", *(f"--ignore={path}" for path in sorted(covered))])
    return jobs | {
        "kernels": ("Executors and kernels", [others]),
        "transfer": (
            "KV transfer of 4,096 tokens (`python benchmarks/transfer.py`)",
            [Job(["benchmarks/transfer.py"], is_benchmark=True)],
        ),
    }


def run_job(job: Job, name: str, folder: Path) -> None:
    junit = folder / f"{name}.xml"
    junit.unlink(missing_ok=True)
    command = [sys.executable, *job.arguments]
    if not job.is_benchmark:
        command[1:1] = ["-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
        command += [f"--junitxml={junit}", "-o", "junit_family=xunit1"]
    log = folder / f"{name}.log"
    with log.open("w") as output:
        try:
            status = subprocess.run(
                command, cwd=ROOT, stdout=output, stderr=output, timeout=JOB_TIMEOUT_S
            ).returncode
        except subprocess.TimeoutExpired:
            status = -1
    job.output = log.read_text(errors="replace")
    job.cases = list(ET.parse(junit).iter("testcase")) if junit.exists() else []
    junit.unlink(missing_ok=True)
    failed = status not in (0, 5)  # 5: the selection is empty
    if job.is_benchmark or (failed and not any(map(has_failed, job.cases))):
        job.cases.append(ET.Element("testcase", classname="gpu_test", name=name))
        if failed:
            ET.SubElement(job.cases[-1], "failure", message=f"status {status}").text = job.output


def has_failed(case: ET.Element) -> bool:
    return case.find("failure") is not None or case.find("error") is not None


def row_of(case: ET.Element) -> str:
    """A test names its own row through a property; the rest are grouped by function."""
    named = case.find("properties/property[@name='row']")
    if named is not None:
        return named.get("value", "")
    return re.sub(r"^test_|\[.*", "", case.get("name", "")).replace("_", " ")


def cell(cases: list[ET.Element]) -> str:
    failed = sum(map(has_failed, cases))
    skipped = sum(case.find("skipped") is not None for case in cases)
    if failed:
        return f"**{failed} of {len(cases)} failed**"
    if skipped == len(cases):
        return "not run"
    said = [
        p.get("value", "") for c in cases for p in c.findall("properties/property[@name='cell']")
    ]
    return ", ".join(said) or "ok" + f" ({len(cases) - skipped})" * (len(cases) > 1)


def table(jobs: list[Job]) -> list[str]:
    if jobs[0].is_benchmark:
        lines = [line for line in jobs[0].output.splitlines() if line.startswith("|")]
        return lines + ["", "**It failed, or missed a target.**"] * has_failed(jobs[0].cases[0])
    columns = list(dict.fromkeys(job.column for job in jobs if job.cases))
    rows: dict[str, dict[str, list[ET.Element]]] = {}
    for job in jobs:
        for case in job.cases:
            rows.setdefault(row_of(case), {name: [] for name in columns})[job.column].append(case)
    return [
        f"| | {' | '.join(columns)} |",
        "|---" * (1 + len(columns)) + "|",
        *(f"| {row} | {' | '.join(map(cell, cells.values()))} |" for row, cells in rows.items()),
    ]


def machine() -> tuple[str, list[str]]:
    """What this is, and what cannot have run on it."""
    checks = {check.name: check for check in examine()}
    if not checks["--backend gpu"].ok:
        print(f"error: {checks['--backend gpu'].detail}", file=sys.stderr)
        sys.exit(2)
    cards = checks["--backend gpu"].detail.split(";")[0].split(", ")
    not_run = ["Several hosts, and Mooncake over RDMA: this job does not try them."]
    if len(cards) == 1:
        not_run.append(
            "Several GPUs. Every rank shared one card, so NCCL ran over sockets and used none of "
            "its symmetric kernels, and no byte crossed NVLink."
        )
    if not checks["all_reduce: multimem"].ok:
        not_run.append("The multimem all-reduce, which needs multicast. Its fall-back did run.")
    return f"{len(cards)} x {cards[0]}, {checks['--backend cpu'].detail}", not_run


def main() -> int:
    every = stages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=every, default=list(every), metavar="STAGE")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-test", help="logs and JUnit")
    parser.add_argument("--report", type=Path, default=ROOT / "reports/gpu.md")
    arguments = parser.parse_args()
    hardware, not_run = machine()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"

    suites, sections = ET.Element("testsuites"), []
    for stage in arguments.only:
        title, jobs = every[stage]
        started = time.monotonic()
        with ThreadPoolExecutor(len(jobs)) as threads:
            names = [f"{stage}-{n}" for n in range(len(jobs))]
            list(threads.map(run_job, jobs, names, [arguments.out] * len(jobs)))
        cases = [case for job in jobs for case in job.cases]
        counts = {"tests": str(len(cases)), "failures": str(sum(map(has_failed, cases)))}
        ET.SubElement(suites, "testsuite", counts, name=stage).extend(cases)
        write_atomic(arguments.out / "junit.xml", ET.tostring(suites, "unicode"))
        sections += ["", f"## {title}", "", *table(jobs)]
        took_s = time.monotonic() - started
        print(
            f"{stage}: {counts['failures']} of {len(cases)} failed, in {took_s:.0f} s", flush=True
        )

    left_out = [stage for stage in every if stage not in arguments.only]
    not_run += [f"In this run, the stage `{stage}`: {every[stage][0]}." for stage in left_out]
    command = "make gpu-test" + f' STAGES="{" ".join(arguments.only)}"' * bool(left_out)
    head = ["# GPU validation", "", f"Written by `{command}` on {hardware}."]
    lines = [*head, *sections, "", "## Not run", "", *(f"- {line}" for line in not_run)]
    write_atomic(arguments.report, "\n".join(lines) + "\n")
    return int(any(map(has_failed, suites.iter("testcase"))))


if __name__ == "__main__":
    sys.exit(main())
