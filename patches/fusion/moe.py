"""Leads an MoE layer's routed tokens to mc2.

The layer's own ``forward`` still runs, with its router, losses and recomputation. Only its dispatcher and its experts
are replaced: the first passes everything through, and the second does the work of both.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mc2.core import state
from mc2.core.call import COMBINE, DISPATCH
from mc2.core.config import Settings, current_settings
from mc2.core.log import warn_once
from mc2.core.modules import AsModule, copy_with, with_forward
from mc2.core.patching import Feature
from mc2.layers import fp8_rules
from mc2.layers.experts import expert_linears, grouped
from mc2.layers.hosts.megatron_rules import group_in
from mc2.layers.run import names_of
from mc2.moe import routed, rules, sorting
from mc2.moe.experts import Experts
from mc2.ops.fallback import Refusal, fall_back, overlaps

FEATURE = Feature("the MoE overlap")


@FEATURE.wraps("megatron.core.transformer.moe.moe_layer:BaseMoELayer.__call__", "hides the all-to-alls")
@torch.compiler.disable
def _call(stock: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """At the call, because MindSpeed replaces MoELayer and its forward, and may do so again after enable()."""
    call, settings = functools.partial(stock, layer, *args, **kwargs), current_settings()
    if not (state.overlaps or fp8_rules.is_on()):
        return call()
    if settings.precision == "fp8" and not fp8_rules.casts(layer):
        settings = dataclasses.replace(settings, precision="full")
    reason = rules.refusal(layer, settings)
    if overlaps(reason):
        return _fused(call, layer, settings)
    if settings.precision == "fp8":
        _enter_experts(layer.experts)
    return _left(call, reason or "", layer, args[0] if args else kwargs["hidden_states"])


def _fused(call: Callable[[], Any], layer: Any, settings: Settings) -> Any:
    # With a latent projection, the shared expert reads another input than the routed ones.
    shares = layer.use_shared_expert and not getattr(layer.config, "moe_latent_size", None)
    copy = copy_with(
        layer,
        token_dispatcher=_PassingThrough(layer.token_dispatcher),
        experts=AsModule(functools.partial(_routed, layer, rules.groups_of(layer, settings), shares)),
        use_shared_expert=layer.use_shared_expert and not shares,
    )
    with with_forward(layer, functools.partial(type(layer).forward, copy)):
        return call()


def _enter_experts(experts: Any) -> None:
    """For FP8. Sequential experts need nothing, since their linears are a host's."""
    if grouped.is_grouped(experts):
        expert_linears.enter(experts)
    elif not hasattr(experts, "local_experts"):
        warn_once(f"the experts are not cast to FP8: {grouped.refusal(experts)}.", each_stage=True)


def _routed(
    layer: Any, groups: routed.ExpertGroups, shares: bool, x: Tensor, routing_map: Tensor, probs: Tensor
) -> tuple[Tensor, None]:
    rows = x.flatten(0, -2)
    if groups.tensor and layer.config.moe_token_dispatcher_type == "alltoall_seq":
        # Its router gives every rank the routes of the whole sequence.
        own = slice(groups.tensor.rank() * len(rows), (groups.tensor.rank() + 1) * len(rows))
        routing_map, probs = routing_map[own], probs[own]
    shared_expert = None
    if shares:
        group = group_in(vars(layer.shared_experts))
        shared_expert = routed.SharedExpert(functools.partial(_shared_expert, layer, x), group)
    routes = sorting.Routes(probs, routing_map, layer.config.moe_router_topk, layer.config.moe_permute_fusion)
    return routed.run(rows, routes, Experts(layer.experts), groups, shared_expert).view_as(x), None


def _shared_expert(layer: Any, x: Tensor) -> Tensor:
    expert = layer.shared_experts
    if not layer.shared_expert_overlap:
        return getattr(layer, "shared_experts_compute", expert)(x)
    # Its linears then leave their transfers to these methods.
    expert.pre_forward_comm(x)
    expert.linear_fc1_forward_and_act()
    expert.linear_fc2_forward()
    expert.post_forward_comm()
    return expert.get_output()


def _left(call: Callable[[], Any], reason: str, layer: Any, x: Tensor) -> Any:
    """Run the layer's own code, and report the transfers that it exposes."""
    groups, width, both = rules.known_groups_of(layer), x.shape[-1], (DISPATCH, COMBINE)
    peers, full_name = groups and groups.everyone, names_of(layer)[1]

    def refusal(name: str, group: Any) -> Refusal:
        rows = x.shape[:-1].numel() * layer.config.moe_router_topk * (group.size() if group else 1)
        return Refusal(reason, name, group, (rows, width, width), x, both, both, peers=peers, full_name=full_name)

    if groups and groups.tensor:
        call = functools.partial(fall_back, call, refusal(routed.SPLIT_NAME, groups.tensor))
    return fall_back(call, refusal(rules.NAME, getattr(layer.token_dispatcher, "ep_group", None)))


class _PassingThrough:
    """A dispatcher that hands the experts the tokens, the routing map and the probabilities, as they are."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dispatcher, name)

    # Megatron 0.12
    def token_permutation(self, x: Tensor, probs: Tensor, routing_map: Tensor) -> Any:
        return x, routing_map, probs

    def token_unpermutation(self, out: Tensor, bias: None) -> Any:
        return out, bias

    # Later releases
    def dispatch_preprocess(self, x: Tensor, routing_map: Tensor, probs: Tensor) -> Any:
        return x, (routing_map, probs)

    def token_dispatch(self, x: Tensor, routes: Any) -> Any:
        return x, routes

    def dispatch_postprocess(self, x: Tensor, routes: Any) -> Any:
        return x, *routes

    def token_combine(self, out: Tensor) -> Tensor:
        return out

    combine_preprocess = combine_postprocess = token_combine
