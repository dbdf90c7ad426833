"""The groups that one rank belongs to."""

import torch
import torch.distributed as dist

from pdsim_backends.groups.coordinator import GroupCoordinator
from pdsim_backends.groups.layout import GroupName


class ParallelGroups:
    """Collective over a replica, whose ranks start at `first_rank` of the default process group.

    Groups with the same members share one coordinator. `duplicate_tp` gives `prefill_tp` one of its
    own, so that a prefill and a decode on two streams need not keep one order of collectives.
    """

    def __init__(
        self,
        layout: dict[GroupName, list[range]],
        device: torch.device,
        first_rank: int = 0,
        host: str = "127.0.0.1",
        duplicate_tp: bool = False,
    ) -> None:
        rank = dist.get_rank() - first_rank
        made: dict[range, GroupCoordinator] = {}

        def join(name: GroupName) -> GroupCoordinator:
            members = next(group for group in layout[name] if rank in group)
            if members not in made:
                made[members] = GroupCoordinator([first_rank + m for m in members], device, host)
            return made[members]

        self.tp = join("tp")
        self.pp = join("pp")
        self.attn_tp = join("attn_tp")
        self.attn_cp = join("attn_cp")
        self.moe_tp = join("moe_tp")
        self.moe_ep = join("moe_ep")
        self.moe_dp = join("moe_dp")
        self.prefill_tp = (
            GroupCoordinator(self.tp.members, device, host) if duplicate_tp else self.tp
        )
