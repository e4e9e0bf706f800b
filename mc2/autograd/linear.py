"""What the linear saves between its two passes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.autograd import passes
from mc2.autograd.first_order import Gradients, first_order_only
from mc2.autograd.passes import Layout, LinearOptions
from mc2.backends.matmul import Product
from mc2.core import fp8, patch_state
from mc2.core.call import GATHER, ParallelContext
from mc2.core.eight_bit import Quantized
from mc2.ops.operands import checked_operands
from mc2.ops.operations import as_matrix, move


class Recomputation(NamedTuple):
    """How to make a linear's input again. ``inputs`` are saved in its place."""

    make: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]


def carry(side_tensor: Tensor, layout: Layout, parallel: ParallelContext) -> Tensor:
    """A rider that travels alone."""
    return _Carry.apply(side_tensor, layout, parallel) if any(layout) else side_tensor


def save_and_forward(
    ctx: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: LinearOptions,
    frozen: bool = False,
    recomputation: Recomputation | None = None,
    side_tensors: Sequence[Tensor] = (),
) -> Product:
    """The forward of a Function whose first arguments are the input, the weight and the bias."""
    x, w = checked_operands(x, weight.t() if weight.dim() == 2 else weight, bias, options.precision is not None)
    trains = not frozen and ctx.needs_input_grad[1]
    if patch_state.reached is not None:
        patch_state.reached.add(id(weight))
    ctx.options = options
    # Saved-tensor hooks may hand backward a copy of the weight, and main_grad is on the Parameter itself.
    ctx.fused_into = weight if options.accumulate_main_grad and trains and weight.is_leaf else None
    keeps = trains and options.layout.forward == GATHER and not options.parallel.settings.all_gather_recomputation
    rows, ctx.scale = None, None
    if options.precision is not None:
        rows = options.precision.rows(as_matrix(x), options.layout.forward, options.parallel, False)
    # next_functions is empty under no_grad, where needs_input_grad is still set.
    result = passes.forward(x, w, bias, options, side_tensors, keeps and bool(ctx.next_functions), rows)
    if trains and isinstance(rows, Quantized):
        x, ctx.scale = rows.values.view(x.shape), rows.scale
    if recomputation is not None and trains and not keeps:
        ctx.make_input = recomputation.make
        ctx.save_for_backward(weight, *recomputation.inputs)
    else:
        ctx.make_input = None
        ctx.save_for_backward(weight, x if trains and not keeps else result.gathered)
    return result


class SavedLinear(torch.autograd.Function):
    """The backward that follows ``save_and_forward``. Any riders are the last arguments, and the last results."""

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, *side_tensors: Tensor) -> Gradients:
        weight, *saved = ctx.saved_tensors
        x = saved[0] if ctx.make_input is None else ctx.make_input(*saved).to(grad.dtype)
        if ctx.scale is not None:
            x = Quantized(x, ctx.scale) if ctx.make_input is None else fp8.scaled(x, fp8.VALUES, ctx.scale)
        needs_input, _, needs_bias, *others = ctx.needs_input_grad
        grad_input, grad_weight, moved = passes.backward(
            grad, x, weight if needs_input else None, ctx.options, side_tensors, ctx.fused_into
        )
        grad_bias = grad.sum(tuple(range(grad.dim() - 1))) if needs_bias else None
        return grad_input, grad_weight, grad_bias, *[None] * (len(others) - len(side_tensors)), *moved


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, side_tensor: Tensor, layout: Layout, parallel: ParallelContext) -> Tensor:
        ctx.layout, ctx.parallel = layout, parallel
        return move(layout.forward, side_tensor, parallel, backward=False)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return move(ctx.layout.backward, grad, ctx.parallel, backward=True), None, None
