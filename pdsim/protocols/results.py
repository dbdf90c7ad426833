"""What `run`, `check` and `fuzz` give for a flag protocol."""

from msgspec import Struct

from pdsim.findings import Finding, Verdict


class ProtocolResult(Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict
    finding: Finding | None = None
    backend: str
    digest: str | None = None  # of a simulation's steps and landings
    steps: int | None = None
    duration: float | None = None  # simulated seconds
    notes: list[str] = []


class CheckResult(Struct, kw_only=True):
    schema: int = 1
    verdict: Verdict
    finding: Finding | None = None
    states: int
    counterexample: str | None = None
    steps: int | None = None  # in the counterexample; landings are not counted
    shortest: bool | None = None  # false if a limit cut the search for a shorter one
    seconds: float
    memory_model: str
    bounds: str
    notes: list[str] = []
