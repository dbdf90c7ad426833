"""What a patch is."""

from collections.abc import Iterator
from types import FunctionType
from typing import ClassVar

from pdsim.core.errors import InputError
from pdsim.core.life_cycle import Queue
from pdsim.engine.parts import Part, TransferPair, engine_base


class Patch:
    """A change to the engine: nested subclasses of its parts, whose methods replace the parts'.

    class FreeAtOnce(Patch):
        class Decode(DecodeScheduler):
            def is_settled(self, req):
                return True

    A patch that derives from others includes them, and may replace what they replace.
    """

    # What it adds to the life cycle. Once it lists its moves, any other move is a finding.
    queues: ClassVar[tuple[Queue, ...]] = ()
    moves: ClassVar[tuple[tuple[str, str], ...] | None] = None
    rare_states: ClassVar[tuple[str, ...]] = ()
    transfer: ClassVar[TransferPair | None] = None
    # A promise that the ranks of a TP group do the same, so that `run` may simulate a slice.
    treats_ranks_alike: ClassVar[bool] = False


def mixins_of(patch: type[Patch]) -> Iterator[type[Part]]:
    """Its own nested classes, without those of the patches that it derives from."""
    for name, value in vars(patch).items():
        if isinstance(value, type) and issubclass(value, Part) and engine_base(value) is not Part:
            yield value
        elif isinstance(value, type | FunctionType) and not name.startswith("_"):
            raise InputError(
                f"{patch.__name__}.{name} changes nothing: a patch holds classes that derive from "
                "the engine's parts, such as PrefillScheduler, DecodeScheduler or Router"
            )
