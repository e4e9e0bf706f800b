"""The linear of grouped experts. Their matrices are ``[in, out]``, and may be the slices of one parameter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.autograd.precision import Precision, restore, values_and_scale
from mc2.autograd.weight_grad import added_to_main_grad, weight_gradient
from mc2.backends import grouped
from mc2.backends.grouped import Groups
from mc2.core.eight_bit import Operand

FusedProduct = Callable[[Tensor, Sequence[Any], bool, bool], tuple[Tensor, Tensor | None]]
"""A product with a transfer. It takes the rows, the matrices, whether this is backward, and whether to return the
rows that it multiplied."""
Totals = Tensor | Sequence[Tensor] | None
"""Where weight gradients are added: one ``main_grad``, ``[experts, in, out]``, or that of each ``[out, in]`` weight."""


def grouped_linear(
    x: Tensor,
    matrices: Sequence[Operand],
    groups: Groups,
    totals: Totals = None,
    fused: FusedProduct | None = None,
    precision: Precision | None = None,
) -> Tensor:
    """With ``totals``, the matrices' gradients go there."""
    return _GroupedLinear.apply(x.contiguous(), groups, totals, fused, precision, *matrices)


def unbind(weight: Tensor, shape: tuple[int, int, int], accumulate_main_grad: bool) -> tuple[Tensor, ...]:
    """Each expert's matrix. However often they are used, the parameter gets one gradient."""
    return _Unbind.apply(weight, shape, accumulate_main_grad)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        groups: Groups,
        totals: Totals,
        fused: FusedProduct | None,
        precision: Precision | None,
        *matrices: Operand,
    ) -> Tensor:
        ctx.trains = any(ctx.needs_input_grad[5:])
        keeps = ctx.trains and bool(ctx.next_functions)
        rows, cast = _cast(precision, x, matrices, backward=False)
        values, ctx.scale = values_and_scale(rows)
        out, kept = fused(x, cast, False, keeps) if fused else (grouped.product(rows, cast, groups, x.dtype), values)
        ctx.groups, ctx.totals, ctx.fused, ctx.precision = groups, totals, fused, precision
        ctx.frozen = [None if isinstance(matrix, Tensor) else matrix for matrix in matrices]  # these cannot be saved
        ctx.save_for_backward(kept if keeps else None, *(m if isinstance(m, Tensor) else None for m in matrices))
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, *matrices), grad_input, needs_input = ctx.saved_tensors, None, ctx.needs_input_grad[0]
        matrices = [frozen or matrix for frozen, matrix in zip(ctx.frozen, matrices, strict=True)]
        rows, cast = _cast(ctx.precision, grad.contiguous(), matrices if needs_input else (), backward=True)
        if ctx.fused:
            grad_input, rows = ctx.fused(rows, matrices, True, ctx.trains)
        elif needs_input:
            grad_input = grouped.product(rows, [matrix.t() for matrix in cast], ctx.groups, grad.dtype)
        grads: Sequence[Tensor | None] = [None] * len(matrices)
        if ctx.trains and isinstance(ctx.totals, Tensor):
            grouped.accumulate(restore(x, ctx.scale), rows, ctx.groups, grad.dtype, ctx.totals)
        elif ctx.trains and ctx.totals:
            inputs, outputs = grouped.split(restore(x, ctx.scale), ctx.groups), grouped.split(rows, ctx.groups)
            for operands in zip(inputs, outputs, ctx.totals, strict=True):
                weight_gradient(*operands, grad.dtype)
        elif ctx.trains:
            grads = grouped.weight_gradients(restore(x, ctx.scale), rows, ctx.groups, grad.dtype).unbind()
        return grad_input, *[None] * 4, *(None if frozen else g for frozen, g in zip(ctx.frozen, grads, strict=True))


def _cast(
    precision: Precision | None, x: Tensor, matrices: Sequence[Any], backward: bool
) -> tuple[Operand, Sequence[Operand]]:
    if precision is None:
        return x, matrices
    return precision.rows(x, None, None, backward), [precision.weight(m, x.dtype, None, backward) for m in matrices]


class _Unbind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, shape: tuple[int, int, int], accumulates: bool) -> tuple[Tensor, ...]:
        ctx.accumulate_into, ctx.shape = weight if accumulates else None, weight.shape
        ctx.set_materialize_grads(not accumulates)
        return weight.detach().view(shape).unbind()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        weight = ctx.accumulate_into
        return torch.stack(grads).view(ctx.shape) if weight is None else added_to_main_grad(weight), None, None
