"""The ranks of a deployment, their groups, and the share of the model that each holds."""

from msgspec import Struct

from pdsim.core.keys import ROLES, Role
from pdsim.scenario.model import Model
from pdsim.scenario.schema import Scenario, Side

ROUTER = 0  # the node of the router and its clients; ranks are nodes 1 and up


class Layout(Struct, frozen=True):
    """One side's parallelism. Data parallelism without DP attention counts as more replicas."""

    replicas: int
    tp_size: int
    pp_size: int
    dp_size: int
    ep_size: int = 1
    redundant_experts: int = 0  # spare copies in each layer, over all of its ranks

    @classmethod
    def of(cls, side: Side) -> "Layout":
        experts = side.ep_size, side.ep_num_redundant_experts
        if side.enable_dp_attention:
            return cls(side.replicas, side.tp_size, side.pp_size, side.dp_size, *experts)
        return cls(side.replicas * side.dp_size, side.tp_size, side.pp_size, 1, *experts)

    @property
    def attn_tp_size(self) -> int:
        return self.tp_size // self.dp_size

    @property
    def moe_tp_size(self) -> int:
        """How many ranks split each routed expert."""
        return max(1, self.tp_size // self.ep_size)

    @property
    def dense_tp_size(self) -> int:
        """How many split a dense MLP, the shared experts and the output head.

        Under expert parallelism, a token leaves its DP-attention group for routed experts only.
        """
        return self.attn_tp_size if self.ep_size > 1 else self.tp_size

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    def rank_at(self, pp_rank: int, dp_rank: int, attn_tp_rank: int) -> int:
        return pp_rank * self.tp_size + dp_rank * self.attn_tp_size + attn_tp_rank


class Shard(Struct, frozen=True):
    layers: range
    attention_heads: range
    kv_heads: range


class Place(Struct, frozen=True):
    """Where a rank stands. `rank` counts within its replica."""

    node: int
    name: str
    role: Role
    replica: int
    rank: int
    pp_rank: int
    tp_rank: int
    dp_rank: int
    attn_tp_rank: int
    layout: Layout
    shard: Shard

    @property
    def is_leader(self) -> bool:
        """Whether it takes in requests and answers for them."""
        return self.pp_rank == 0 and self.attn_tp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.layout.pp_size - 1

    def group_ranks(self, group: str) -> range:
        """The members of its `attn_tp`, `tp` or `pp` group."""
        if group == "pp":
            return range(self.tp_rank, self.layout.world_size, self.layout.tp_size)
        if group == "tp":
            return range(self.rank - self.tp_rank, self.rank - self.tp_rank + self.layout.tp_size)
        first = self.rank - self.attn_tp_rank
        return range(first, first + self.layout.attn_tp_size)


def kv_heads_of(model: Model, attn_tp_size: int, attn_tp_rank: int) -> range:
    """With fewer heads than ranks, neighbouring ranks hold the same one."""
    first = attn_tp_rank * model.kv_heads // attn_tp_size
    return range(first, first + max(1, model.kv_heads // attn_tp_size))


def shard_of(model: Model, layout: Layout, pp_rank: int, attn_tp_rank: int) -> Shard:
    stages, heads = layout.pp_size, model.attention_heads // layout.attn_tp_size
    return Shard(
        layers=range(pp_rank * model.layers // stages, (pp_rank + 1) * model.layers // stages),
        attention_heads=range(attn_tp_rank * heads, (attn_tp_rank + 1) * heads),
        kv_heads=kv_heads_of(model, layout.attn_tp_size, attn_tp_rank),
    )


def place_ranks(scenario: Scenario, model: Model) -> tuple[Place, ...]:
    places: list[Place] = []
    for role in ROLES:
        layout = Layout.of(scenario.side(role))
        for replica in range(layout.replicas):
            for rank in range(layout.world_size):
                pp_rank, tp_rank = divmod(rank, layout.tp_size)
                dp_rank, attn_tp_rank = divmod(tp_rank, layout.attn_tp_size)
                places.append(
                    Place(
                        node=len(places) + 1,
                        name=f"{role}{replica}/rank{rank}",
                        role=role,
                        replica=replica,
                        rank=rank,
                        pp_rank=pp_rank,
                        tp_rank=tp_rank,
                        dp_rank=dp_rank,
                        attn_tp_rank=attn_tp_rank,
                        layout=layout,
                        shard=shard_of(model, layout, pp_rank, attn_tp_rank),
                    )
                )
    return tuple(places)
