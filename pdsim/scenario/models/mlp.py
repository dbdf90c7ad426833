"""One layer's dense MLP, and its experts."""

from pdsim.scenario.models.keys import Config, Factor
from pdsim.scenario.models.layers import Matrix, Mlp, Moe

ROUTER = "mlp.gate"
_UNGATED_ACTIVATIONS = ("relu2", "xielu")


def is_gated(config: Config) -> bool:
    return config.flag("gated_mlp", config.get("hidden_act", str) not in _UNGATED_ACTIVATIONS)


def dense_mlp_of(config: Config, widening: int = 1) -> Mlp:
    size = config.size("dense_intermediate_size")
    if not config.size("n_routed_experts"):  # Granite's dense models have only a shared MLP
        size = size or config.size("shared_expert_intermediate_size")
    size = size or _intermediate_size(config)
    return _mlp(config, "mlp", config.need("hidden_size"), size * widening)


def moe_of(config: Config) -> Moe:
    hidden, routed = config.need("hidden_size"), config.need("n_routed_experts")
    per_token = config.size("num_experts_per_tok")
    if not 0 < per_token <= routed:
        problem = f"a model with {routed} experts needs 1 to {routed}"
        raise config.refusal("num_experts_per_tok", problem)
    if idle := config.size("zero_expert_num"):  # LongCat's experts that compute nothing
        per_token = max(1, round(per_token * routed / (routed + idle)))
    size = config.size("moe_intermediate_size") or _intermediate_size(config)
    shared_size = config.size("shared_expert_intermediate_size")
    if (count := config.size("n_shared_experts")) and shared_size in (0, size):
        shared_size = count * size
    latent = config.size("moe_latent_size")
    router = [Matrix(ROUTER, hidden * (routed + idle), most_shards=1)]
    if latent:
        router += [Matrix(f"mlp.fc{n}_latent_proj", hidden * latent, most_shards=1) for n in (1, 2)]
    groups = config.size("n_group") or 1
    block = "moe" if config.flag("enable_moe_block") else "mlp"  # which is then the dense one
    return Moe(
        routed=routed,
        per_token=per_token,
        expert=_mlp(config, f"{block}.experts.0", latent or hidden, size),
        token_size=latent or hidden,
        router=tuple(router),
        shared=_mlp(config, "mlp.shared_experts", hidden, shared_size) if shared_size else None,
        groups=groups,
        groups_per_token=min(groups, config.size("topk_group") or groups),
    )


def _mlp(config: Config, name: str, width: int, size: int) -> Mlp:
    parts = ("gate_proj", "up_proj", "down_proj")[0 if is_gated(config) else 1 :]
    matrices = tuple(Matrix(f"{name}.{part}", width * size) for part in parts)
    return Mlp(matrices=matrices, intermediate_size=size)


def _intermediate_size(config: Config) -> int:
    size, ratio = config.size("intermediate_size"), config.get("expansion_ratio", Factor)
    multiple, factor = (
        config.size("block_multiple_of"),
        config.get("block_ffn_dim_multiplier", Factor),
    )
    if size and config.flag("block_auto_adjust_ff_dim"):
        return gated_width(size * (factor or 1), multiple or 256)
    if not size and not ratio and is_gated(config):
        config.note("intermediate_size is not given, so it is taken to be 4 times hidden_size")
    return size or int((ratio or 4) * config.need("hidden_size"))


def gated_width(ungated_width: float, multiple: int) -> int:
    """Llama's rule, by which three matrices hold about as much as two would."""
    return -(-int(2 * ungated_width / 3) // multiple) * multiple
