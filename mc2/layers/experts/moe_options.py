"""The options of an MoE that mc2 knows. It skips the dispatcher's code, so any other one that is set is a refusal.

They are those of Megatron 0.12 to 0.21, and of MindSpeed and MindSpeed-LLM, which copy every flag into the config.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

_OF_AN_MOE = re.compile(r"(^|_)(moe|experts?|gmm)(_|$)")

# mc2 acts on these itself, or they act in code that still runs: the router, the layer's forward and the experts.
_UNDERSTOOD = """
    (num|n_shared|num_moe)_experts  expert_(model|tensor)_parallel_size  expert_tensor_parallel_num_weight_shards
    moe_(token_dispatcher_type|tp_extend_ep|grouped_gemm|use_legacy_grouped_gemm|apply_probs_on_input)  te_gmm_mode
    moe_(ffn_hidden_size|intermediate_size|latent_size|use_norm_before_up_proj|mlp_glu_interleave_size)
    moe_(layer_freq|layer_recompute|per_layer_logging|grad_scale_func|use_upcycling|upcycling_granularity)
    moe_router_(topk|topk_limited_devices|topk_scaling_factor|num_groups|group_topk|pre_softmax|score_function|dtype)
    moe_router_(enable_expert_bias|enable_vl_bias|bias_update_rate|force_biased|force_load_balancing|skip_muon)
    moe_router_(load_balancing_type|fusion|aux_loss_fusion|qb_num_bins|quantile_balancing_.*)
    moe_(aux|z|comm_aux|device_level_aux)_loss_coeff
    moe_(input_jitter_eps|enable_routing_replay|revert_type_after_topk)
    moe_(n|num)_hash_layers  hash_moe_vocab_size  _hybrid_has_moe_layers  dspark_num_experts
    (moe_)?shared_expert_(intermediate_size|overlap|gate|gate_output_dimension|glu_interleave_size)
    (with|use_grouped_gemm_for)_shared_expert  deprecated_moe_intermediate_size
    moe_permute_fusion  use_fused_moe_token_permute_and_unpermute
"""
# It makes the dispatcher's transfers asynchronous, as mc2's always are.
_SAME_RESULT = "moe_permutation_async_comm"
# These act only outside the layer, or beside a dispatcher, a layer class or an option that is refused.
_NO_EFFECT = """
    (no_)?mc2_.*  (rl_)?inference_.*  (source|target)_expert_parallel_size
    expert_(num_distributed_optimizer_instances|data_parallel_sharding_strategy|outer_dp_sharding_strategy)
    moe_(enable_deepep|permute_fusion_into_hybridep)  moe_(deepep|hybridep|ncclep|flex_dispatcher|paged_stash)_.*
    moe_(extended_tp|token_dropping|token_drop_policy|pad_experts_for_cuda_graph_inference)  use_gmm_fp8
    moe_(adaptive_recompute_activation|zero_memory).*  moe_unperm2_mem_optim_swap
    moe_(model_type|train_capacity_factor|no_drop|dynamic_padding|use_sinkhorn)  expert_interval  (use_)?pipe_experts.*
    balanced_moe_hot_expert_num  trans_hot_expert_group_num  expert_placement_freq  fine_grained_expert_placement_thre
    print_expert_load
"""
_KNOWN = re.compile("|".join(f"{_UNDERSTOOD} {_SAME_RESULT} {_NO_EFFECT}".split()))

# These act inside the experts' own matmuls, which mc2's would replace.
_IN_THE_EXPERTS = dict.fromkeys(
    ("fp8", "fp4", "quant_recipe", "qat_scheme", "delay_wgrad_compute"), "changes how the experts are computed"
)
_IN_THE_LAYER = {
    name: effect
    for effect, names in {
        "caps or pads the experts' rows": """
            moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_pad_expert_input_to_capacity
            moe_router_padding_for_quantization moe_router_padding_for_fp8 moe_bmm_mc2""",
        "captures CUDA graphs, which need fixed shapes": "cuda_graph_impl enable_cuda_graph external_cuda_graph",
        "overlaps the all-to-all in its own way": """
            overlap_moe_expert_parallel_comm overlap_dispatch_backward_with_experts_wgrad moe_alltoall_mc2
            moe_alltoall_overlap_comm moe_allgather_overlap_comm moe_fb_overlap moe_shortcut_connection""",
        "changes how the experts are computed": """
            batch_invariant_mode moe_ep_invariant_combine moe_training_matches_inference moe_megakernel_backend
            moe_virtual_expert_load_balance fine_grained_activation_offloading moe_paged_stash
            gtp_remat_opt_in_modules num_zero_experts""",
    }.items()
    for name in names.split()
}


def layer_refusal(config: Any) -> str | None:
    """Why mc2 cannot make the layer's transfers."""
    return _first_set(config, _IN_THE_LAYER) or experts_refusal(config)


def experts_refusal(config: Any) -> str | None:
    """Why mc2 cannot multiply by grouped experts, whoever brings them their rows."""
    if refusal := _first_set(config, _IN_THE_EXPERTS):
        return refusal
    for name in _unknown(tuple(vars(config))):
        # A dataclass keeps its defaults on the class. A flag that was copied in has none, and is set if it is true.
        value, default = getattr(config, name), getattr(type(config), name, None)
        if (value or default) and value != default:
            return f"{name} is set, and mc2 does not know that option"
    return None


def _first_set(config: Any, effects: Mapping[str, str]) -> str | None:
    for name, effect in effects.items():
        if (value := getattr(config, name, None)) and value != "none":
            return f"{name} {effect}"
    return None


@functools.lru_cache(maxsize=8)
def _unknown(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _OF_AN_MOE.search(name) and not (name in _IN_THE_LAYER or _KNOWN.fullmatch(name))]
