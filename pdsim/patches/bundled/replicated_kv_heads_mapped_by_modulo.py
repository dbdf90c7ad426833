"""With more decode ranks than KV heads, the transfer picks a rank's head by remainder.

The model shards by quotient: four ranks hold heads 0, 0, 1, 1, and are sent 0, 1, 0, 1.
"""

from pdsim.patches import HeadSlice, KVReceiver, Patch, kv_heads_of, replace


class ReplicatedKvHeadsMappedByModulo(Patch):
    class Receiver(KVReceiver):
        def head_slice(self, prefill_attn_tp_rank: int) -> HeadSlice:
            heads, model = super().head_slice(prefill_attn_tp_rank), self.scheduler.deployment.model
            theirs = kv_heads_of(model, self.prefill.attn_tp_size, prefill_attn_tp_rank)
            first = self.scheduler.place.attn_tp_rank * heads.count
            return replace(heads, source=first % len(theirs))


PATCH = ReplicatedKvHeadsMappedByModulo
