"""A layer's local experts, sequential or grouped, of which a stage runs a few."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mc2.backends.grouped import Groups
from mc2.core.errors import Mc2ValueError
from mc2.core.modules import call_as, copy_with, is_watched
from mc2.layers.experts import grouped
from mc2.layers.hosts import host_of


def refusal(module: Any) -> str | None:
    is_grouped = type(module).__name__ != "SequentialMLP"
    if is_grouped and (reason := grouped.refusal(module)):
        return reason
    replaced = [module, *(bank.holder for bank in grouped.banks_of(module))] if is_grouped else [module]
    # TransformerEngine's linears overwrite main_grad in a step's first micro-batch, so they cannot run twice in it.
    linear = None if is_grouped else module.local_experts[0].linear_fc1
    if hasattr(linear, "is_first_microbatch") and not host_of(linear):
        return "the experts are TransformerEngine's"
    if any(map(is_watched, replaced)):
        return "the experts have a hook or a __call__ of their own, which expects all of their rows at once"
    if hasattr(next(module.parameters(), None), "__fsdp_param__"):
        return "the experts' weights are managed by Megatron-FSDP"
    return None


class Experts:
    """One pass through them."""

    def __init__(self, module: Any) -> None:
        self._module, config = module, module.config
        self._grouped = grouped.GroupedExperts(module) if grouped.is_grouped(module) else None
        self.is_grouped = self._grouped is not None
        self.widths = (config.moe_ffn_hidden_size * (2 if config.gated_linear_unit else 1), config.moe_ffn_hidden_size)

    def trains(self) -> tuple[bool, bool]:
        """Whether any of the first linears trains, and whether anything else does."""
        names = [name for name, parameter in self._module.named_parameters() if parameter.requires_grad]
        is_first = {"linear_fc1" in name or name == "weight1" for name in names}
        return True in is_first, False in is_first

    def has_addons(self) -> bool:
        return self.is_grouped and grouped.needs_mc2(self._module)

    def halves(self, groups: Groups) -> tuple[int, int]:
        """How many rows are multiplied before the call of ``halfway``, and how many after it."""
        if self.is_grouped:
            return sum(groups.counts), sum(groups.counts)
        return sum(groups.counts[: _middle(groups) + 1]), sum(groups.counts[_middle(groups) :])

    def __call__(
        self, x: Tensor, probs: Tensor, chosen: slice, groups: Groups, fused: grouped.Fused, halfway: grouped.Halfway
    ) -> Tensor:
        if self._grouped:
            return self._grouped(x, probs, chosen, groups, fused, halfway)
        module = self._module
        some = copy_with(module, local_experts=[*module.local_experts][chosen], num_local_experts=len(groups.counts))
        counts = torch.tensor(groups.counts, device="cpu")
        with ExitStack() as stack:
            if halfway:
                middle = some.local_experts[_middle(groups)].linear_fc2
                stack.enter_context(middle.register_forward_pre_hook(lambda _, inputs: halfway(inputs[0])))
            out, bias = call_as(module, partial(type(module).forward, some), x, counts, probs)
        if bias is not None:
            raise Mc2ValueError("this Megatron's experts cannot add a bias. Add --disable-bias-linear.")
        return out


def _middle(groups: Groups) -> int:
    """Not by rows, which may differ between ranks whose adapters make collectives together."""
    return (len(groups.counts) - 1) // 2
