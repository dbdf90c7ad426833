"""Building blocks of the scenario schema."""

from typing import Annotated, Literal, dataclass_transform

from msgspec import Meta, Struct

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, Role] = ("prefill", "decode")

Size = Annotated[int, Meta(ge=1, le=2**40)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Rate = Annotated[float, Meta(ge=1e-6, le=1e12)]  # safe to divide by
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]


@dataclass_transform(frozen_default=True)  # subclasses are frozen too, which mypy must be told
class Keys(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One block of a scenario file."""


def ns_from_s(seconds: float) -> int:
    return round(seconds * 1e9)


def ns_from_ms(milliseconds: float) -> int:
    return round(milliseconds * 1e6)
