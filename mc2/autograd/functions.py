"""The autograd Functions of the sequence-parallel linears. ``weight`` has Megatron's layout, ``[out, in]``."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from mc2.autograd import compiled
from mc2.autograd.gradients import InputAndWeight, bias_gradient, column_gradients, row_gradients
from mc2.ops import operations as ops
from mc2.ops.operations import Group, ParallelContext

Gradients = tuple[Tensor | None, ...]


class Recipe(NamedTuple):
    """How to make a tensor again. A column Function saves an input's ``mc2_recipe`` in place of the input."""

    make: Callable[..., Tensor]
    ingredients: tuple[Tensor | None, ...]


class ColumnSeqParallelLinear(torch.autograd.Function):
    """``F.linear(cat(every rank's input_), weight, bias)``, where ``weight`` is this rank's output features.

    With ``gradient_accumulation_fusion`` the weight's gradient is added to its ``main_grad``, if it has one.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input_: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group,
        gradient_accumulation_fusion: bool = False,
        sizes: Sequence[int] | None = None,
    ) -> Tensor:
        route = ops.route_for(group, sizes)
        x, w = begin_forward(ctx, input_, weight, bias, route, gradient_accumulation_fusion)
        # next_functions is empty under no_grad, where needs_input_grad is still set.
        keep = ctx.trains_weight and not route.settings.all_gather_recomputation and bool(ctx.next_functions)
        out, gathered = ops.gather_matmul(x, w, route, keep)
        if keep or not ctx.trains_weight:
            ctx.save_for_backward(weight, gathered)
        elif recipe := getattr(input_, "mc2_recipe", None):
            ctx.make = recipe.make
            ctx.save_for_backward(weight, *recipe.ingredients)
        else:
            ctx.save_for_backward(weight, x)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return run_backward(ctx, grad_output, column_gradients)


class RowSeqParallelLinear(torch.autograd.Function):
    """This rank's rows of ``sum over ranks of F.linear(input_, weight)``, plus ``bias``.

    The bias gradient covers this rank's tokens. The caller sums it over the group, as Megatron does.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input_: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group,
        gradient_accumulation_fusion: bool = False,
        sizes: Sequence[int] | None = None,
    ) -> Tensor:
        route = ops.route_for(group, sizes)
        x, w = begin_forward(ctx, input_, weight, bias, route, gradient_accumulation_fusion)
        out = ops.matmul_scatter(x, w, route)
        ctx.save_for_backward(weight, x if ctx.trains_weight else None)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return run_backward(ctx, grad_output, row_gradients)


class ColumnSeqParallelLinearWithFrozenWeight(ColumnSeqParallelLinear):
    """The column Function with no weight gradient. It saves no input and gathers nothing in backward."""


class RowSeqParallelLinearWithFrozenWeight(RowSeqParallelLinear):
    """The row Function with no weight gradient. It saves no input and keeps no gathered gradient."""


_FROZEN = (ColumnSeqParallelLinearWithFrozenWeight, RowSeqParallelLinearWithFrozenWeight)


def column_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group,
    sizes: Sequence[int] | None = None,
    gradient_accumulation_fusion: bool = False,
) -> Tensor:
    """``[s / W, ..., in]`` to ``[s, ..., out / W]``, by the Function that suits ``weight.requires_grad``."""
    if is_compiling():
        return _compiled(True, x, weight, bias, group, gradient_accumulation_fusion, sizes)
    function = ColumnSeqParallelLinear if weight.requires_grad else ColumnSeqParallelLinearWithFrozenWeight
    return function.apply(x, weight, bias, group, gradient_accumulation_fusion, sizes)


def row_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group,
    sizes: Sequence[int] | None = None,
    gradient_accumulation_fusion: bool = False,
) -> Tensor:
    """``[s, ..., in / W]`` to ``[s / W, ..., out]``, by the Function that suits ``weight.requires_grad``."""
    if is_compiling():
        return _compiled(False, x, weight, bias, group, gradient_accumulation_fusion, sizes)
    function = RowSeqParallelLinear if weight.requires_grad else RowSeqParallelLinearWithFrozenWeight
    return function.apply(x, weight, bias, group, gradient_accumulation_fusion, sizes)


def _compiled(
    is_column: bool, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, fusion: bool, sizes: Any
) -> Tensor:
    if fusion and weight.requires_grad:  # a graph cannot add to main_grad, so it breaks here
        function = ColumnSeqParallelLinear if is_column else RowSeqParallelLinear
        return torch.compiler.disable(function.apply)(x, weight, bias, group, fusion, sizes)
    return compiled.linear(is_column, x, weight, bias, ops.process_group(group), sizes)


def begin_forward(
    ctx: Any, input_: Tensor, weight: Tensor, bias: Tensor | None, route: ParallelContext, fusion: bool
) -> tuple[Tensor, Tensor]:
    """Check the arguments, note what backward must know, and return the matmul's operands."""
    x, w = ops.operands(input_, weight.t() if weight.dim() == 2 else weight)
    if bias is not None:
        ops.check_bias(bias, w)
    ctx.route = route
    ctx.trains_weight = ctx.needs_input_grad[1] and ctx._forward_cls not in _FROZEN
    # Saved-tensor hooks may hand backward a copy of the weight, and main_grad is on the Parameter itself.
    ctx.fused_into = weight if fusion and ctx.trains_weight and weight.is_leaf else None
    return x, w


def run_backward(ctx: Any, grad_output: Tensor, gradients: Callable[..., InputAndWeight]) -> Gradients:
    """The backward of a Function that takes the input, the weight and the bias, and then what has no gradient."""
    weight, x, *more = ctx.saved_tensors
    if more:
        x = ctx.make(x, *more).to(grad_output.dtype)
    needs_input, _, needs_bias, *others = ctx.needs_input_grad
    weight = weight.to(grad_output.dtype) if needs_input else None
    grad_input, grad_weight = gradients(grad_output, x, weight, ctx.route, ctx.fused_into)
    return grad_input, grad_weight, bias_gradient(grad_output) if needs_bias else None, *[None] * len(others)
