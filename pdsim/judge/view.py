"""What a world declares that it can show the judge."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorldView:
    backend: str  # for the result alone
    has_tokens: bool = True  # whether tokens are computed, or only placeholders
    # Whether events of all nodes come in the order in which they happened. If not, a request's
    # end may be seen before its last tokens.
    is_in_order: bool = False
    # Whether every arrival, move, pass, allocation, write, abort and flush is told by an event.
    # The judge then checks that it was told.
    tells_all: bool = False
    # If its transport cannot tell a write that failed from one that timed out: for how long memory
    # is rightly held after either.
    failed_write_hold_ns: int = 0
    skipped_checks: tuple[str, ...] = ()
