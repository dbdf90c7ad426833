"""The forward pass itself. On a GPU nothing here waits for the device, so a graph can record it."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from pdsim.scenario.model import Model
from pdsim.scenario.topology import Place
from pdsim_backends.executors.llama.attention_metadata import AttentionMetadata
from pdsim_backends.executors.llama.config import LlamaConfig
from pdsim_backends.executors.llama.ops import Ops
from pdsim_backends.executors.llama.weights import Head, Layer, Share, load_weights
from pdsim_backends.executors.pool import KVPool
from pdsim_backends.executors.stream import AllReduce, SymmetricPool

TOP_LOGPROBS = 5
_WARM_ROWS = 32


class Network:
    def __init__(
        self,
        model: Model,
        place: Place,
        pool: KVPool,
        ops: Ops,
        all_reduce: AllReduce,
        rows: int,
        symmetric_pool: SymmetricPool | None = None,
    ) -> None:
        config = LlamaConfig.of(model)
        self._share = Share.of(model, place)
        self._weights = load_weights(model, self._share, pool.shape.dtype, pool.device)
        self._epsilon = config.norm_epsilon
        self._frequencies = config.rope_frequencies(model.head_dim).to(pool.device)
        self._caches = pool.kv.unbind()
        self._place = place
        self._ops = ops
        self._all_reduce: AllReduce = all_reduce if place.layout.tp_size > 1 else lambda x: x
        # Under DP attention the ranks' tensors differ in size, so they have no common offset.
        is_symmetric = place.layout.tp_size > 1 and place.layout.dp_size == 1
        self._symmetric_pool = symmetric_pool if is_symmetric else None
        self._last_sampled = torch.zeros(rows, dtype=torch.int32, device=pool.device)

    def run(
        self, plan: AttentionMetadata, hidden: Tensor | None = None, dp_tokens: tuple[int, ...] = ()
    ) -> Tensor:
        """Hidden states for the next stage, or on the last, what `_sample` gives."""
        residual = self._embed(plan) if hidden is None else hidden
        if self._symmetric_pool:
            with self._symmetric_pool() as empty:
                self._layers(plan, residual, dp_tokens, empty(residual.shape, residual.dtype))
        else:
            self._layers(plan, residual, dp_tokens, None)
        head = self._weights.head
        return residual if head is None else self._sample(head, residual, plan)

    def _layers(
        self,
        plan: AttentionMetadata,
        residual: Tensor,
        dp_tokens: tuple[int, ...],
        out: Tensor | None,
    ) -> None:
        """Every partial sum is written to `out`: by then the last one has joined the residual."""
        ops, epsilon = self._ops, self._epsilon
        angles = plan.positions[:, None] * self._frequencies
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        update = None
        for layer, cache in zip(self._weights.layers, self._caches, strict=True):
            qkv = linear(
                ops.add_and_norm(residual, update, layer.attention_norm, epsilon), layer.qkv
            )
            q = ops.rotate_and_store(qkv, rotation, layer.qk_norm, epsilon, cache, plan.write_slots)
            partial = torch.mm(ops.attend(q, cache, plan), layer.out.T, out=out)
            if self._place.layout.dp_size == 1:
                update = self._mlp(layer, residual, self._all_reduce(partial), out)
            else:
                self._mlp_over_groups(layer, residual, partial, dp_tokens)
        if update is not None:
            residual += update

    def load_matrix_kernels(self, token_counts: range) -> None:
        """cuBLAS picks a kernel by shape and loads it on first use, which takes milliseconds."""
        layer, head = self._weights.layers[0], self._weights.head
        for weight in (layer.qkv, layer.out, layer.gate_up, layer.down):
            inputs = weight.new_ones(token_counts[-1], weight.shape[1])
            for tokens in reversed(token_counts):  # rising, each would cache a block of its own
                linear(inputs[:tokens], weight)
        if head is not None:
            for rows in range(1, _WARM_ROWS + 1):
                linear(head.vocab[:rows], head.vocab)

    def _embed(self, plan: AttentionMetadata) -> Tensor:
        assert self._weights.embedding is not None
        ids = plan.token_ids
        if plan.sizes.is_decode:
            ids = torch.where(ids < 0, self._last_sampled.index_select(0, (~ids).clamp(min=0)), ids)
        return embedding(ids, self._weights.embedding)

    def _mlp(
        self, layer: Layer, residual: Tensor, update: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        normed = self._ops.add_and_norm(residual, update, layer.mlp_norm, self._epsilon)
        gated = self._ops.gated_silu(linear(normed, layer.gate_up))
        return self._all_reduce(torch.mm(gated, layer.down.T, out=out))

    def _mlp_over_groups(
        self, layer: Layer, residual: Tensor, partial: Tensor, dp_tokens: tuple[int, ...]
    ) -> None:
        """Under DP attention, one all-reduce both sums a group's heads and gathers the groups."""
        first, count = sum(dp_tokens[: self._place.dp_rank]), dp_tokens[self._place.dp_rank]
        own = slice(first, first + count)
        everyone = residual.new_zeros(max(1, sum(dp_tokens)), residual.shape[1])
        everyone[own] = partial[:count]
        if self._place.attn_tp_rank == 0:
            everyone[own] += residual[:count]
        everyone = self._all_reduce(everyone)
        residual[:count] = everyone[own]
        residual[:count] += self._mlp(layer, everyone, None)[own]

    def _sample(self, head: Head, hidden: Tensor, plan: AttentionMetadata) -> Tensor:
        """Greedy. `[rows, 2, k]` in float32: the likeliest tokens, and their logprobs.

        Only the first token carries logprobs to the client, so decode leaves logits in their place.
        """
        is_decode = plan.sizes.is_decode
        if not is_decode:
            hidden = hidden.index_select(0, (plan.token_starts[1:] - 1).clamp(min=0))
        logits = linear(self._ops.add_and_norm(hidden, None, head.norm, self._epsilon), head.vocab)
        if is_decode:
            scores, tokens = logits.max(dim=1, keepdim=True)
            log_total = torch.zeros_like(scores)
        else:
            scores, tokens = logits.topk(min(TOP_LOGPROBS, logits.shape[1]))
            log_total = logits.float().logsumexp(dim=1, keepdim=True)
        scores, tokens = scores.float(), (tokens + self._share.vocab.start).float()
        if self._place.layout.tp_size > 1 and self._place.layout.dp_size == 1:
            scores, tokens, log_total = self._best_of_ranks(scores, tokens, log_total)
        if is_decode:
            self._last_sampled[: len(tokens)] = tokens[:, 0]
        return torch.stack([tokens, scores - log_total], dim=1)

    def _best_of_ranks(
        self, scores: Tensor, tokens: Tensor, log_total: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each rank has a part of the vocabulary. Adding to zeros gathers their best exactly."""
        rows, k = scores.shape
        # Four fields and not three, to fill whole 16-byte packets.
        offers = scores.new_zeros(4, rows, self._place.layout.tp_size, k)
        for field, values in enumerate((scores, tokens, log_total)):
            offers[field, :, self._place.tp_rank] = values
        offers = self._all_reduce(offers)
        scores, order = offers[0].flatten(1).sort(dim=1, descending=True, stable=True)
        tokens = offers[1].flatten(1).gather(1, order[:, :k])
        return scores[:, :k], tokens, offers[2, :, :, 0].logsumexp(dim=1, keepdim=True)
