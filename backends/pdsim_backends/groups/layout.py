"""Which ranks of a replica form each group. A rank's number is `pp_rank * tp_size + tp_rank`."""

from typing import Literal

from pdsim.core.errors import InputError

GroupName = Literal["tp", "pp", "attn_tp", "attn_cp", "moe_tp", "moe_ep", "moe_dp"]


def group_layout(
    tp_size: int,
    pp_size: int = 1,
    dp_size: int = 1,
    cp_size: int = 1,
    ep_size: int = 1,
    moe_dp_size: int = 1,
) -> dict[GroupName, list[range]]:
    """Each kind of group divides the replica. `dp_size` counts DP attention groups."""
    if tp_size % (dp_size * cp_size):
        raise InputError(
            f"tp_size {tp_size} must be a multiple of dp_size {dp_size} times cp_size {cp_size}"
        )
    if tp_size % (ep_size * moe_dp_size):
        raise InputError(
            f"tp_size {tp_size} must be a multiple of ep_size {ep_size} "
            f"times moe_dp_size {moe_dp_size}"
        )
    world_size = tp_size * pp_size

    def groups(size: int, stride: int = 1) -> list[range]:
        span = size * stride
        return [
            range(block + offset, block + span, stride)
            for block in range(0, world_size, span)
            for offset in range(stride)
        ]

    attn_tp_size = tp_size // (dp_size * cp_size)
    moe_tp_size = tp_size // (ep_size * moe_dp_size)
    attn_cp = groups(cp_size, stride=attn_tp_size)
    moe_dp = groups(moe_dp_size, stride=moe_tp_size * ep_size)
    return {
        "tp": groups(tp_size),
        "pp": groups(pp_size, stride=tp_size),
        "attn_tp": groups(attn_tp_size),
        "attn_cp": attn_cp,
        "moe_tp": groups(moe_tp_size),
        "moe_ep": groups(ep_size, stride=moe_tp_size),
        # As in SGLang, ranks that split a context more finely pool their tokens before the experts.
        "moe_dp": attn_cp if cp_size > moe_dp_size else moe_dp,
    }
