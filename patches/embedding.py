"""Leads Megatron's ``VocabParallelEmbedding`` to mc2 where it reduce-scatters, as with rotary positions."""

import functools
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from mc2.autograd.embedding import embedding
from mc2.core import patch_state
from mc2.core.call import ParallelContext
from mc2.core.config import current_settings
from mc2.layers import megatron, megatron_rules

# The forwards that compute what mc2's does. MindSpeed's differs from Megatron's only in how it masks.
# MindSpeed-LLM's may also normalise and scale the result, and then keeps the call.
_LLM = "mindspeed_llm.core.tensor_parallel.layers"
_KNOWN_HOMES = (megatron_rules.LAYERS, "mindspeed.core.tensor_parallel.vocab_parallel.adaptor", _LLM)


def apply(stack: ExitStack, layers: ModuleType) -> None:
    stock = layers.VocabParallelEmbedding.forward
    home = getattr(megatron_rules.beneath_ours(stock), "__globals__", {})
    if home.get("__name__") not in _KNOWN_HOMES:
        return

    @functools.wraps(stock)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        applies = patch_state.undo is not None and layer.reduce_scatter_embeddings and len(args) == 1 and not kwargs
        if applies and home["__name__"] == _LLM:
            applies = not hasattr(layer, "norm") and home["get_args"]().embedding_multiplier_scale in (None, 1)
        out = _fused(layers, layer, *args) if applies and not torch.compiler.is_compiling() else None
        return stock(layer, *args, **kwargs) if out is None else out

    def note_config(parent: Any, name: str, layer: Any) -> None:
        if isinstance(layer, layers.VocabParallelEmbedding):  # older releases do not keep it on the layer
            vars(layer)["mc2_config"] = getattr(parent, "config", None)

    patch_state.replace(stack, layers.VocabParallelEmbedding, "forward", forward)
    stack.callback(register_module_module_registration_hook(note_config).remove)


def _fused(layers: ModuleType, layer: Any, ids: Tensor) -> Tensor | None:
    own, weight = vars(layer), layer.weight
    group = own.get("tp_group") or megatron.global_group(is_expert=False)
    if (
        group.size() == 1
        or ids.dim() != 2
        or layer.deterministic_mode
        or own.get("gtp_remat_size", 1) != 1
        or own.get("use_inference_optimized_reduce_scatter")
        or ("use_ordered_tp_reduce" in vars(layers) and layers.use_ordered_tp_reduce(group, weight.dtype))
        or megatron_rules.operand_refusal(weight, None)
    ):
        return None
    config = own.get("config") or own.get("mc2_config")
    # A hook on the weight, such as one that trains only new tokens, must see its gradient.
    fusion = getattr(config, "gradient_accumulation_fusion", False) and not weight._backward_hooks
    parallel = ParallelContext(group, current_settings(), layer="word_embeddings")
    return embedding(ids.t(), weight, layer.vocab_start_index, parallel, fusion)
