"""What `pdsim fuzz` gives."""

from typing import Literal

from msgspec import Struct

from pdsim.core.findings import Finding, Verdict

Status = Literal["new", "fixed", "already there"]


class FoundBug(Struct, kw_only=True):
    """All the findings that share a mechanism."""

    finding: Finding
    counterexample: str | None = None
    digest: str | None = None  # that `pdsim run` gives for the counterexample
    requests: int
    faults: int
    hits: int
    first_execution: int
    first_cpu_seconds: float
    status: Status | None = None  # under --against


class EngineSearch(Struct, kw_only=True):
    """What ran, in a search of an outside engine."""

    name: str
    version: str
    transport: str
    runs: int  # the executions, and as many of them as the base ran too
    runs_per_cpu_second: float  # without starting, shrinking and replaying
    mean_requests: float
    mean_tokens: float
    mean_faults: float
    changed_statements: int | None = None  # under --against-path
    changed_statements_run: int | None = None
    features: list[str] = []  # turned on to reach them, or late in a long search
    notes: list[str] = []


class FuzzResult(Struct, kw_only=True):
    """`ok` means that nothing was found in this many executions, which is no proof."""

    schema: int = 1
    kind: Literal["fuzz"] = "fuzz"
    verdict: Verdict
    finding: Finding | None = None
    executions: int
    seconds: float
    counterexample: str | None = None
    findings: list[FoundBug] = []
    shrink_executions: int = 0
    events_per_execution: float | None = None
    cut_off: int = 0
    reached: dict[str, int] = {}  # executions that reached each rare state
    not_reached: list[str] = []
    not_exercised: list[str] = []  # what the user changed, and the search never put to the test
    lines_not_run: list[str] | None = None  # of the patches, under --against
    interrupted: bool = False
    engine: EngineSearch | None = None
    bounds: str = ""  # of a flag protocol: a line for each size that was run
