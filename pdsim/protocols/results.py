"""What `run` and `check` give for a flag protocol."""

from typing import Any, Self

from msgspec import Struct

from pdsim.core.findings import Finding, Verdict
from pdsim.core.result import Result


class ProtocolResult(Result):
    """The keys of any run's result. A protocol serves no requests, so theirs are 0 or null."""

    @classmethod
    def of(cls, backend: str, finding: Finding | None, digest: str, **known: Any) -> Self:
        fields: dict[str, Any] = {
            name: None if name.endswith("_ms") else 0
            for name in cls.__struct_fields__
            if name not in ("schema", "transport", "skipped_checks", "notes")
        }
        fields |= {"stages": {}, "ttft_breakdown_ms": {}, "tokens_digest": None}
        fields |= {"backend": backend, "finding": finding, "digest": digest}
        fields["verdict"] = finding.verdict if finding else "ok"
        return cls(**fields | known)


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
    not_exercised: list[str] = []  # changed keys, pieces of patches and lines of real kernels
    interrupted: bool = False
    notes: list[str] = []
