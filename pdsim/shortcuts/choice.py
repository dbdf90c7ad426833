"""Which shortcuts still hold, given what patches have replaced."""

from collections.abc import Collection

from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.parts import Part
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.transfer.push_sender import KVSender
from pdsim.engine.transfer.routed_end import RoutedEnd
from pdsim.shortcuts import early_parking, lookahead
from pdsim.shortcuts.multi_step import MultiStepColocated, MultiStepDecode
from pdsim.shortcuts.parking import Parking, PipelineParking
from pdsim.shortcuts.short_ballots import ShortBallots

Replaced = Collection[tuple[type[Part], str]]  # each piece's part and name


def keeping_pages(replaced: Replaced) -> list[type[Part]]:
    """The shortcut that decides which pages a request gets, if it still holds."""
    if _replaces(replaced, lookahead.PIECES, DecodeScheduler, DecodeMemory, KVMemory):
        return []
    return [lookahead.SparePages, lookahead.Lookahead]


def skipping_iterations(replaced: Replaced, acts_unseen: bool) -> list[type[Part]]:
    """`acts_unseen`: some patch may act other than in a piece whose calls are seen."""
    shortcuts: list[type[Part]] = [] if replaced else [ShortBallots]
    if not acts_unseen:
        shortcuts += [MultiStepColocated, MultiStepDecode]
        if not _replaces(replaced, early_parking.PREFILL_PIECES, PrefillScheduler, KVSender):
            shortcuts.append(early_parking.PrefillEarlyParking)
        decode_parts = DecodeScheduler, DecodeMemory, RoutedEnd
        if not _replaces(replaced, early_parking.DECODE_PIECES, *decode_parts):
            shortcuts.append(early_parking.DecodeEarlyParking)
    return [*shortcuts, PipelineParking, Parking]


def _replaces(replaced: Replaced, names: frozenset[str], *parts: type[Part]) -> bool:
    return any(
        name in names and any(issubclass(part, owner) for part in parts) for owner, name in replaced
    )
