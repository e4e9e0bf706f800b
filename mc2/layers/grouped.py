"""Grouped-GEMM experts, of which mc2 can run any few: Megatron's ``GroupedMLP``, and MindSpeed's TE classes."""

import functools
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.autograd.grouped import FusedProduct, grouped_linear, unbind
from mc2.backends.grouped import Groups
from mc2.core.modules import call_as, copy_with

# Other subclasses of GroupedMLP make transfers of their own, or hold further weights.
_ONE_MODULE = ("GroupedMLP", "MindSpeedGmmExperts", "MindSpeedTpExtendEpGmmExperts")
_MINDSPEEDS_TE = "mindspeed.te.pytorch.module."


class Bank(NamedTuple):
    """One of the two linears, for all of a rank's experts."""

    holder: Any
    names: tuple[str, ...]  # of one parameter that is [experts, in, out] in memory, or of each expert's [out, in]
    shape: tuple[int, int, int]  # experts, in, out
    is_stacked: bool


def is_grouped(module: Any) -> bool:
    name = type(module).__name__
    if name == "TEGroupedMLP":
        return type(module.linear_fc1).__module__.startswith(_MINDSPEEDS_TE)
    # One of MindSpeed's ignores this option.
    return name in _ONE_MODULE and not (name == _ONE_MODULE[1] and module.config.moe_apply_probs_on_input)


def banks_of(module: Any) -> tuple[Bank, ...]:
    count, hidden = module.num_local_experts, module.config.hidden_size
    if hasattr(module, "linear_fc1"):
        return tuple(
            Bank(
                linear,
                ("weight",) if (is_stacked := "Performance" in type(linear).__name__) else _numbered(count),
                (count, linear.input_size, linear.output_size),
                is_stacked,
            )
            for linear in (module.linear_fc1, module.linear_fc2)
        )
    return (
        Bank(module, ("weight1",), (count, hidden, module.weight1.numel() // (count * hidden)), True),
        Bank(module, ("weight2",), (count, module.weight2.numel() // (count * hidden), hidden), True),
    )


@functools.cache
def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"weight{index}" for index in range(count))


class GroupedExperts:
    """One pass through the experts, which may take a few at a time."""

    def __init__(self, module: Any) -> None:
        self._module, self.banks = module, banks_of(module)
        self._matrices = functools.cache(functools.partial(_matrices, module.config))

    def __call__(
        self,
        x: Tensor,
        probs: Tensor,
        chosen: slice,
        groups: Groups,
        fused: tuple[FusedProduct | None, FusedProduct | None] = (None, None),
    ) -> Tensor:
        """``x`` is grouped by the ``chosen`` experts."""
        module = self._module
        fc1, fc2 = (
            functools.partial(self._linear, *pair, chosen, groups) for pair in zip(self.banks, fused, strict=True)
        )
        if self.banks[0].holder is module:
            forward = functools.partial(_forward, module, fc1, fc2)
        else:
            linears = {
                name: functools.partial(call_as, getattr(module, name), linear)
                for name, linear in (("linear_fc1", fc1), ("linear_fc2", fc2))
            }
            forward = functools.partial(type(module).forward, copy_with(module, **linears))
        return call_as(module, forward, x, torch.tensor(groups.counts, device="cpu"), probs)[0]

    def _linear(
        self, bank: Bank, fused: FusedProduct | None, chosen: slice, groups: Groups, x: Tensor, *_: Any
    ) -> tuple[Tensor, None]:
        matrices, main_grad = self._matrices(bank)
        return grouped_linear(
            x, matrices[chosen], groups, None if main_grad is None else main_grad[chosen], fused
        ), None


def _matrices(config: Any, bank: Bank) -> tuple[Any, Tensor | None]:
    """Each expert's ``[in, out]``, and where to add their gradients."""
    weights = [getattr(bank.holder, name) for name in bank.names]
    if not bank.is_stacked:
        return [weight.t() for weight in weights], None
    fusion = getattr(config, "gemm_gradient_accumulation_fusion", False) and hasattr(weights[0], "main_grad")
    return unbind(weights[0], bank.shape, fusion), weights[0].main_grad.view(bank.shape) if fusion else None


def _forward(module: Any, fc1: Any, fc2: Any, x: Tensor, _: Tensor, probs: Tensor) -> tuple[Tensor, None]:
    """``GroupedMLP``'s, whose own multiplies by all of the experts at once."""
    probs = probs.unsqueeze(-1)
    if module.config.moe_apply_probs_on_input:
        x, probs = (probs * x).to(x.dtype), torch.ones_like(probs)
    if not _recomputes_activation(module):
        return fc2(module.activation_func_with_probs(fc1(x)[0], probs))
    checkpoint = sys.modules["megatron.core.tensor_parallel.random"].CheckpointWithoutOutput()
    out = fc2(checkpoint.checkpoint(module.activation_func_with_probs, fc1(x)[0], probs))
    checkpoint.discard_output_and_register_recompute(out[0])
    return out


def _recomputes_activation(module: Any) -> bool:
    mindspeeds_rule = type(module).forward.__globals__.get("should_recompute_activation")
    return mindspeeds_rule(module.layer_number) if mindspeeds_rule else module.activation_recompute
