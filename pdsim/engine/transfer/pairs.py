"""The engine's own ways to move KV."""

from pdsim.engine.parts import Parts, TransferPair
from pdsim.engine.transfer.push_receiver import KVReceiver
from pdsim.engine.transfer.push_sender import KVSender

# Decode allocates first and says where, and prefill writes there.
PUSH_PAIR = TransferPair(KVSender, KVReceiver, (("prefill", "decode"),))


def pair_of(parts: Parts) -> TransferPair:
    return parts.transfer or PUSH_PAIR
