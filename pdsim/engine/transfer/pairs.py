"""The engine's own ways to move KV."""

from pdsim.engine.parts import Parts, TransferPair
from pdsim.engine.transfer.pull_holder import KVHolder
from pdsim.engine.transfer.pull_reader import KVReader
from pdsim.engine.transfer.push_receiver import KVReceiver
from pdsim.engine.transfer.push_sender import KVSender
from pdsim.scenario.schema import Scenario

# Decode allocates first and says where, and prefill writes there.
PUSH_PAIR = TransferPair(KVSender, KVReceiver, (("prefill", "decode"),))
# Prefill computes first and keeps its pages under a lease, and decode reads them.
PULL_PAIR = TransferPair(KVHolder, KVReader, (("prefill",), ("decode",)))


def pair_of(parts: Parts, scenario: Scenario) -> TransferPair:
    return parts.transfer or (PULL_PAIR if scenario.transfer.pulls else PUSH_PAIR)
