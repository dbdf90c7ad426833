"""A hardware profile."""

from msgspec import Struct


class Hardware(Struct, frozen=True, kw_only=True):
    name: str
