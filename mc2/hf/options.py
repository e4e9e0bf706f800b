"""The options of Megatron and MindSpeed that a user may set on a Hugging Face model.

Each release adds options, so a list of forbidden ones would be outdated. This lists the allowed ones, by the names of
TransformerConfig's fields and of the parser's arguments. The model's own sizes are compared with its config instead.
"""

from fnmatch import fnmatchcase
from typing import Any

_LAYOUT = """
*parallel* *pipeline* *_comm *_comm_* *overlap* *p2p* *_sync_func async_* microbatch_* num_microbatches_* *_per_dp_cp_*
variable_seq_lengths defer_embedding_* *wgrad* symmetric_ar_type clone_scatter_* make_vocab_size_divisible_by
moe_*dispatcher_* moe_*deepep* moe_hybridep_* moe_extended_tp moe_pad_* moe_router_padding_* megatron_fsdp_*
"""
_MEMORY = """
*recompute* *offload* distribute_saved_activations memory_efficient_* moe_paged_stash* mlp_chunks_* *_cache
output_layer_slice_num swap_* *gtp_*
"""
_KERNELS = """
*fusion* *fuse* *cuda_graph* *grouped_gemm* moe_single_grouped_* *_backend transformer_impl spec persist_layer_norm
deterministic_mode batch_invariant_mode use_te_* *kitchen* *inference* flash_decode *_for_prefill enable_experimental
flash_attention_version moe_ncclep_* moe_use_grouped_tensor shape_order sparse_mode skip_bias_add onnx_safe
"""
_PRECISION = """
*dtype *fp32* *fp16* *bf16* *fp8* *fp4* *autocast* quant_recipe tp_only_amax_red use_precision_aware_optimizer
apply_query_key_layer_scaling moe_revert_type_after_topk
"""
_TRAINING = """
*dropout *init_method* *_initialization init_model_with_meta_device *grad_scale_func finalize_model_grads_func
calculate_per_token_loss qk_clip* *aux_loss* seq_aux moe_z_loss_coeff moe_router_load_balancing_type *input_jitter*
moe_expert_*capacity_factor moe_token_drop* moe_enable_routing_replay
timers barrier_with_L1_time *logging *logger_dir log_* test_mode *_dist_checkpoint yaml_cfg
"""
# A dense model ignores these, or the built model's config and tensors show what they did.
_CHECKED_LATER = """
moe_router_topk moe_router_pre_softmax moe_ffn_hidden_size moe_layer_freq first_k_dense_replace encoder_num_layers
use_rotary_position_embeddings add_position_embedding
"""
_PATTERNS = " ".join((_LAYOUT, _MEMORY, _KERNELS, _PRECISION, _TRAINING, _CHECKED_LATER)).split()


def keeps_the_model(name: str, value: Any) -> bool:
    """Whether the option only says how the same model is run or trained."""
    if name == "moe_router_load_balancing_type" and "sinkhorn" in value:  # it also weighs the experts differently
        return False
    return any(fnmatchcase(name, pattern) for pattern in _PATTERNS)
