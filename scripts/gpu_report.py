"""The Markdown report of the GPU validation job, from its JUnit XML."""

import re
import xml.etree.ElementTree as ET

TRANSPORTS = {
    name.replace("-", ""): name
    for name in ("mooncake", "mooncake-intra", "nccl", "symm-mem", "gloo", "nixl")
}
# By the first of these that occurs in a test's file and name.
SECTIONS = {
    "The job ": "Jobs that ended before their tests did",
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
    "benchmarks/transfer": "A 4,096-token KV transfer, by `python benchmarks/transfer.py`",
    "benchmarks": "Benchmarks that have reports of their own",
    "": "Other tests",
}
OTHER_REPORTS = {
    "benchmarks/flashinfer_latency.py": "kernels.md",
    "benchmarks/lamport_latency.py": "protocols.md",
    "benchmarks/executor.py": "executor.md",
    "benchmarks/latency.py": "latency.md",
    "benchmarks/sglang_latency.py": "fidelity.md",
}


def has_failed(case: ET.Element) -> bool:
    return case.find("failure") is not None or case.find("error") is not None


def properties(case: ET.Element, name: str) -> list[str]:
    return [each.get("value", "") for each in case.findall(f".//property[@name='{name}']")]


def cell(cases: list[ET.Element]) -> str:
    ran = [case for case in cases if case.find("skipped") is None]
    if failed := sum(map(has_failed, ran)):
        return f"**{failed} of {len(ran)} failed**"
    said = [text for case in ran for text in properties(case, "cell")]
    text = ", ".join(said) or {0: "not run", 1: "ok"}.get(len(ran), f"ok ({len(ran)} tests)")
    return text + f"; {len(cases) - len(ran)} skipped" * (0 < len(ran) < len(cases))


def pointer(benchmark: ET.Element) -> str:
    name = benchmark.get("name", "")
    result = "ran"
    if has_failed(benchmark):
        has_figures = re.search(r"^\|", benchmark.findtext("system-out", ""), re.MULTILINE)
        result = "**missed a target, or failed after its table**" if has_figures else "**failed**"
    return f"| `{name}` | {result} | [{OTHER_REPORTS[name]}]({OTHER_REPORTS[name]}) |"


def table(cases: list[ET.Element]) -> list[str]:
    """A test names its row through a property, or else shares one with its function's others."""
    if cases[0].get("name") in OTHER_REPORTS:
        return [
            "This run's tables are in the job's logs. Each report says which run it has.",
            "",
            "| Benchmark | Result | Report |",
            "|---|---|---|",
            *map(pointer, cases),
        ]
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


def markdown(suites: ET.Element, command: str, hardware: str, not_run: list[str]) -> str:
    cases = list(suites.iter("testcase"))
    ran = [case for case in cases if case.find("skipped") is None]
    lines = [
        "# GPU validation",
        "",
        f"Written by `{command}` (`make gpu-test`) on {hardware}.",
        f"It ran {len(ran)} tests and benchmarks, of which {sum(map(has_failed, ran))} failed.",
        "`tp2to1` is TP 2 on prefill and TP 1 on decode; `pp2x2` has two pipeline stages of "
        "TP 2, and `dp2` two DP attention groups.",
        *sections(cases),
        *("", "## Not run", ""),
        *(f"- {line}" for line in not_run),
    ]
    return "\n".join(lines) + "\n"
