"""MindSpeed's ``--moe-fb-overlap`` runs one micro-batch's attention during the transfers of another's shared expert.

Both use the tensor-parallel communicator, and a fused operator must have its communicator to itself.
"""

from collections.abc import Callable
from typing import Any

from mc2.core.patching import Feature
from mc2.layers.hosts.megatron_rules import group_in
from mc2.ops import dispatch

_EXPERT = "mindspeed.core.transformer.moe.moe_feature.fb_overlap.modules.shared_experts:SharedExpertMLPFbOverlap"
_WHY = "keeps the fused operators off its communicator"
FEATURE = Feature("the fusion beside MindSpeed's --moe-fb-overlap")


@FEATURE.wraps(f"{_EXPERT}.pre_forward_comm", _WHY)
@FEATURE.wraps(f"{_EXPERT}.pre_backward_comm", _WHY)
def _start_transfer(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    reason = "MindSpeed's --moe-fb-overlap keeps the shared expert's transfers in flight on this communicator"
    dispatch.give_up_operators(group_in({}), reason)
    return stock(*args, **kwargs)
