"""Leads Megatron's ``VocabParallelEmbedding`` to mc2, wherever only this rank's tokens are wanted of it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mc2.autograd.embedding import embedding
from mc2.core import state
from mc2.core.call import ALL_REDUCE, GATHER, SCATTER, ParallelContext
from mc2.core.config import current_settings
from mc2.core.modules import call_as, copy_with, is_watched
from mc2.core.origin import defining_module, replaced_by
from mc2.core.patching import REGISTER_MODULE, Feature
from mc2.layers.hosts import megatron_rules as rules
from mc2.ops.fallback import Refusal, fall_back, fuses

_NAME = "word_embeddings"  # in the report
_HOLDER = "megatron.core.models.common.embeddings.language_model_embedding"
# The forwards that compute what Megatron's does. MindSpeed's differs only in how it masks.
# MindSpeed-LLM's may also normalise and scale the result, and then keeps the call.
_LLM = "mindspeed_llm.core.tensor_parallel.layers"
_KNOWN_MODULES = ("mindspeed.core.tensor_parallel.vocab_parallel.adaptor", _LLM)
FEATURE = Feature("fusing the embedding")


@FEATURE.wraps(f"{rules.LAYERS}:VocabParallelEmbedding.forward", "overlaps the lookup and its scatter")
def _forward(stock: Callable[..., Tensor], layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not _has_a_transfer_to_hide(layer):
        return stock(layer, *args, **kwargs)
    (ids, *others), width = (*args, *kwargs.values()), layer.weight.shape[1]
    reason = "the embedding is called with further arguments" if others else _why_refused(stock, layer, ids)
    if fuses(reason) and layer.reduce_scatter_embeddings:
        return _fused(layer, ids)
    forward, backward = (SCATTER, GATHER) if layer.reduce_scatter_embeddings else (ALL_REDUCE, None)
    reason, shape = reason or "every rank needs every token's row", (ids.numel(), width, width)
    refusal = Refusal(reason, _NAME, rules.group_in(vars(layer)), shape, layer.weight, (forward,), (backward,))
    return fall_back(lambda: stock(layer, *args, **kwargs), refusal)


@FEATURE.wraps(f"{_HOLDER}:LanguageModelEmbedding.forward", "adds learned positions after the scatter")
def _with_positions(
    stock: Callable[..., Tensor], module: Any, input_ids: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """To add learned positions, Megatron would all-reduce every token's row, and then keep only its own."""
    words = module.word_embeddings
    if _adds_positions_to_a_shard(module) and not (
        replaced_by(stock) or _why_refused(type(words).forward, words, input_ids)
    ):

        def lookup(ids: Tensor) -> Tensor:
            return _fused(words, ids, positions(position_ids).expand(*ids.shape, -1).transpose(0, 1))

        # Inside the call, so that DDP's hooks meet the two tables in the usual order.
        positions, called = module.position_embeddings, functools.partial(call_as, words, lookup)
        module = copy_with(module, word_embeddings=called, add_position_embedding=False, reduce_scatter_embeddings=True)
    return stock(module, input_ids, position_ids, *args, **kwargs)


@FEATURE.hooks(REGISTER_MODULE, "gives the embedding its model's config")
def _note_config(parent: Any, name: str, layer: Any) -> None:
    if hasattr(layer, "vocab_start_index"):  # older releases do not keep the config on the embedding
        vars(layer)["mc2_config"] = getattr(parent, "config", None)


def _adds_positions_to_a_shard(module: Any) -> bool:
    keeps_shard = module.config.sequence_parallel and module.scatter_to_sequence_parallel
    adds_only_positions = module.add_position_embedding and module.tokentype_embeddings is None
    if not (keeps_shard and adds_only_positions) or is_watched(words := module.word_embeddings):
        return False
    tables = module.position_embeddings.parameters()
    return _has_a_transfer_to_hide(words) and all(table.dtype == words.weight.dtype for table in tables)


def _has_a_transfer_to_hide(layer: Any) -> bool:
    return state.overlaps and not torch.compiler.is_compiling() and rules.group_in(vars(layer)).size() > 1


def _why_refused(forward: Any, layer: Any, ids: Tensor) -> str | None:
    if replaced_by(forward, known=_KNOWN_MODULES):
        return rules.REPLACED
    if defining_module(forward) == _LLM and (
        hasattr(layer, "norm") or sys.modules[_LLM].get_args().embedding_multiplier_scale not in (None, 1)
    ):
        return "MindSpeed-LLM normalises or scales the embedding"
    for option in ("deterministic_mode", "use_inference_optimized_reduce_scatter"):
        if vars(layer).get(option):
            return rules.in_use(option)
    if ids.dim() != 2:
        return "the token ids are not [batch, sequence]"
    return rules.sum_refusal(layer, rules.group_in(vars(layer)), layer.weight.dtype) or rules.operand_refusal(
        layer.weight, None
    )


def _fused(layer: Any, ids: Tensor, added: Tensor | None = None) -> Tensor:
    config = vars(layer).get("config") or vars(layer).get("mc2_config")
    # A hook on the weight, such as one that trains only new tokens, must see its gradient.
    accumulate_main_grad = getattr(config, "gradient_accumulation_fusion", False) and not layer.weight._backward_hooks
    parallel = ParallelContext(rules.group_in(vars(layer)), current_settings(), layer=_NAME)
    return embedding(ids.t(), layer.weight, layer.vocab_start_index, parallel, accumulate_main_grad, added)
