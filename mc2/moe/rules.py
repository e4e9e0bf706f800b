"""Which MoE layers mc2 takes, of Megatron's and MindSpeed's, and why the others keep their own code."""

from typing import Any

from mc2.core.call import ParallelContext
from mc2.core.config import Settings, current_settings
from mc2.core.origin import replaced_by
from mc2.layers.experts import moe_options
from mc2.layers.run import names_of
from mc2.moe import experts
from mc2.moe.routed import ExpertGroups

NAME = "experts"  # in the report
ONE_RANK = "the expert-parallel size is 1, and no expert is split, so there is no transfer"

_EXTENDED = "MindSpeedMOEAlltoAllSEQTptoEpTokenDispatcher"  # --moe-tp-extend-ep: each rank holds whole experts
_DISPATCHERS = ("MoEAlltoAllTokenDispatcher", "MoEAlltoAllSEQTokenDispatcher", _EXTENDED)
_SKIPPED_METHODS = (
    *("token_permutation", "token_unpermutation", "dispatch_preprocess", "token_dispatch", "dispatch_postprocess"),
    *("combine_preprocess", "token_combine", "combine_postprocess"),
)
# Code that is known to leave the routed tokens to the dispatcher and the experts, and to compute what Megatron's does.
_KNOWN_MODULES = (
    "mindspeed.core.fusions.fused_moe_permute",
    *("mindspeed.core.transformer.moe.moe_feature.tp_extend_ep.", "mindspeed_llm.core.transformer.moe.moe_layer"),
)


def refusal(layer: Any, settings: Settings) -> str | None:
    if not settings.moe:
        return "--no-mc2-moe is set"
    dispatcher = layer.token_dispatcher
    if option := moe_options.layer_refusal(layer.config):
        return option
    if type(dispatcher).__name__ not in _DISPATCHERS or hasattr(layer, "_inference_token_dispatcher"):
        return f"its dispatcher is {type(dispatcher).__name__}; mc2 takes --moe-token-dispatcher-type alltoall"
    skipped = (vars(dispatcher).get(name) or getattr(type(dispatcher), name, None) for name in _SKIPPED_METHODS)
    if "forward" in vars(layer):
        return "the MoE layer has been given a forward of its own"
    if other := replaced_by(type(layer).forward, *skipped, known=_KNOWN_MODULES):
        return f"{other} has changed the MoE layer"
    if groups_of(layer, settings).everyone.size() == 1:
        return ONE_RANK
    return experts.refusal(layer.experts)


def groups_of(layer: Any, settings: Settings) -> ExpertGroups:
    dispatcher = layer.token_dispatcher
    is_extended = type(dispatcher).__name__ == _EXTENDED
    group = dispatcher.tp_ep_group if is_extended else dispatcher.ep_group
    parallel = ParallelContext(group, settings, layer=NAME, full_name=names_of(layer)[1])
    if is_extended or dispatcher.tp_group.size() == 1:
        return ExpertGroups(parallel)
    return ExpertGroups(parallel, dispatcher.tp_group, dispatcher.tp_ep_group)


def known_groups_of(layer: Any) -> ExpertGroups | None:
    """Those that a fused layer would use. It asks nothing of a dispatcher that mc2 does not know."""
    return groups_of(layer, current_settings()) if type(layer.token_dispatcher).__name__ in _DISPATCHERS else None
