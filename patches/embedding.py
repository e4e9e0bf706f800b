"""Leads Megatron's ``VocabParallelEmbedding`` to mc2, wherever only this rank's tokens are wanted of it."""

import functools
import importlib
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from mc2.autograd.embedding import embedding
from mc2.core import patch_state
from mc2.core.call import ALL_REDUCE, GATHER, SCATTER, ParallelContext
from mc2.core.config import current_settings
from mc2.core.modules import call_as, copy_with, defining_module, is_watched
from mc2.layers.hosts import megatron, megatron_rules
from mc2.ops.unfused import Unfused

_NAME = "word_embeddings"  # in the report
_HOLDER = "megatron.core.models.common.embeddings.language_model_embedding"
# The forwards that compute what mc2's does. MindSpeed's differs from Megatron's only in how it masks.
# MindSpeed-LLM's may also normalise and scale the result, and then keeps the call.
_LLM = "mindspeed_llm.core.tensor_parallel.layers"
_KNOWN_MODULES = (megatron_rules.LAYERS, "mindspeed.core.tensor_parallel.vocab_parallel.adaptor", _LLM)


def apply(stack: ExitStack, layers: ModuleType) -> None:
    stock = layers.VocabParallelEmbedding.forward
    home = getattr(megatron_rules.beneath_ours(stock), "__globals__", {})

    def refusal(layer: Any, ids: Tensor) -> str | None:
        if home.get("__name__") not in _KNOWN_MODULES:
            return megatron_rules.REPLACED
        if home["__name__"] == _LLM and (
            hasattr(layer, "norm") or home["get_args"]().embedding_multiplier_scale not in (None, 1)
        ):
            return "MindSpeed-LLM normalises or scales the embedding"
        return _refusal(layers, layer, ids)

    def takes(layer: Any, ids: Tensor) -> bool:
        return _has_a_transfer_to_hide(layer) and refusal(layer, ids) is None

    @functools.wraps(stock)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not _has_a_transfer_to_hide(layer):
            return stock(layer, *args, **kwargs)
        (ids, *others), scatters = (*args, *kwargs.values()), layer.reduce_scatter_embeddings
        reason = "the embedding is called with further arguments" if others else refusal(layer, ids)
        if scatters and reason is None:
            return _fused(layer, ids)
        exposed, width = ([SCATTER], [GATHER]) if scatters else ([ALL_REDUCE], []), layer.weight.shape[1]
        unfused = Unfused(_NAME, _group(layer), ids.numel(), width, width, layer.weight, *exposed)
        return unfused.run(lambda: stock(layer, *args, **kwargs), reason or "every rank needs every token's row")

    holder = importlib.import_module(_HOLDER).LanguageModelEmbedding
    holders_stock = holder.forward

    @functools.wraps(holders_stock)
    def with_positions(module: Any, input_ids: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """To add learned positions, Megatron would all-reduce every token's row, and then keep only its own."""
        words = module.word_embeddings
        if _adds_positions_to_a_shard(module) and type(words).forward is forward and takes(words, input_ids):

            def lookup(ids: Tensor) -> Tensor:
                return _fused(words, ids, positions(position_ids).expand(*ids.shape, -1).transpose(0, 1))

            # Inside the call, so that DDP's hooks meet the two tables in the usual order.
            positions, called = module.position_embeddings, functools.partial(call_as, words, lookup)
            module = copy_with(
                module, word_embeddings=called, add_position_embedding=False, reduce_scatter_embeddings=True
            )
        return holders_stock(module, input_ids, position_ids, *args, **kwargs)

    def note_config(parent: Any, name: str, layer: Any) -> None:
        if isinstance(layer, layers.VocabParallelEmbedding):  # older releases do not keep it on the layer
            vars(layer)["mc2_config"] = getattr(parent, "config", None)

    patch_state.replace(stack, layers.VocabParallelEmbedding, "forward", forward)
    if defining_module(holders_stock) == _HOLDER:
        patch_state.replace(stack, holder, "forward", with_positions)
    stack.callback(register_module_module_registration_hook(note_config).remove)


def _adds_positions_to_a_shard(module: Any) -> bool:
    keeps_shard = module.config.sequence_parallel and module.scatter_to_sequence_parallel
    adds_only_positions = module.add_position_embedding and module.tokentype_embeddings is None
    if not (keeps_shard and adds_only_positions) or is_watched(words := module.word_embeddings):
        return False
    return all(table.dtype == words.weight.dtype for table in module.position_embeddings.parameters())


def _has_a_transfer_to_hide(layer: Any) -> bool:
    return patch_state.undo is not None and not torch.compiler.is_compiling() and _group(layer).size() > 1


def _refusal(layers: ModuleType, layer: Any, ids: Tensor) -> str | None:
    own = vars(layer)
    options = {
        "deterministic_mode": layer.deterministic_mode,
        "gtp_remat_size": own.get("gtp_remat_size", 1) != 1,
        "use_inference_optimized_reduce_scatter": own.get("use_inference_optimized_reduce_scatter"),
        "Megatron's ordered reduction": "use_ordered_tp_reduce" in vars(layers)
        and layers.use_ordered_tp_reduce(_group(layer), layer.weight.dtype),
    }
    if option := next((name for name, is_on in options.items() if is_on), None):
        return f"{option} is in use, which mc2 leaves to Megatron"
    if ids.dim() != 2:
        return "the token ids are not [batch, sequence]"
    return megatron_rules.operand_refusal(layer.weight, None)


def _fused(layer: Any, ids: Tensor, added: Tensor | None = None) -> Tensor:
    config = vars(layer).get("config") or vars(layer).get("mc2_config")
    # A hook on the weight, such as one that trains only new tokens, must see its gradient.
    accumulate_main_grad = getattr(config, "gradient_accumulation_fusion", False) and not layer.weight._backward_hooks
    parallel = ParallelContext(_group(layer), current_settings(), layer=_NAME)
    return embedding(ids.t(), layer.weight, layer.vocab_start_index, parallel, accumulate_main_grad, added)


def _group(layer: Any) -> Any:
    return vars(layer).get("tp_group") or megatron.global_group(is_expert=False)
