"""Which shortcuts still hold, given what patches have replaced."""

from collections.abc import Collection

from pdsim.engine.decode import DecodeScheduler
from pdsim.engine.decode_memory import DecodeMemory
from pdsim.engine.kv_memory import KVMemory
from pdsim.engine.parts import Part
from pdsim.engine.prefill import PrefillScheduler
from pdsim.engine.transfer.push_sender import KVSender
from pdsim.engine.transfer.routed_end import RoutedEnd
from pdsim.shortcuts import early_parking, lookahead, roomy_pools
from pdsim.shortcuts.multi_step import MultiStepColocated, MultiStepDecode
from pdsim.shortcuts.parking import Parking, PipelineParking

Replaced = Collection[tuple[type[Part], str]]  # each piece's part and name


def keeping_pages(
    features: list[type[Part]], replaced: Replaced, names_used: Collection[str], overdraws: bool
) -> list[type[Part]]:
    """The features, with the shortcuts that decide which pages a request gets, if they hold."""
    # A pool's own count of free pages leaves out those that were taken ahead of need.
    if "free" in names_used or _replaces(
        replaced, lookahead.PIECES, DecodeScheduler, DecodeMemory, KVMemory
    ):
        return features
    # A patch that tests for a full request by itself would step past an eviction.
    if overdraws and "capacity_tokens" not in names_used:
        return [roomy_pools.StepsAsWithoutSpare, *features, *roomy_pools.OVERDRAFT]
    return [*features, lookahead.SparePages, lookahead.Lookahead]


def skipping_iterations(replaced: Replaced, acts_unseen: bool) -> list[type[Part]]:
    """`acts_unseen`: some patch may act other than in a piece whose calls are seen."""
    shortcuts: list[type[Part]] = []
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
