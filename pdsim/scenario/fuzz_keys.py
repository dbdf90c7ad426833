"""The `fuzz` block of a scenario."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from pdsim.core.keys import Keys


class FuzzKeys(Keys):
    # For dotted keys, the values to draw from. One value pins a key that the search would draw.
    ranges: dict[str, Annotated[tuple[Any, ...], Meta(min_length=1)]] | None = None
    fault_kinds: tuple[str, ...] | None = None  # None: all of them
    max_requests: Annotated[int, Meta(ge=1, le=64)] = 6
    max_faults: Annotated[int, Meta(ge=0, le=32)] = 4
    max_samples: Annotated[int, Meta(ge=1, le=8)] = 2
    reject_first_token: bool = True
    profile: Literal["sglang"] | None = None  # draw only what that backend can express
