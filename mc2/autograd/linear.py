"""What the linear saves between its two passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.autograd import passes
from mc2.autograd.first_order import Gradients, first_order_only
from mc2.autograd.moving import Move
from mc2.autograd.passes import Layout, LinearOptions
from mc2.autograd.precision import restore, values_and_scale
from mc2.core import state
from mc2.core.call import GATHER, ParallelContext
from mc2.ops.operands import Group, checked_operands, parallel_context
from mc2.ops.operations import as_matrix, move


class Recomputation(NamedTuple):
    """How to make a linear's input again. ``inputs`` are saved in its place."""

    make: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]


def carry(side_tensor: Tensor, layout: Layout, parallel: ParallelContext) -> Tensor:
    """Send a side tensor alone, for a layer that falls back."""
    forward = partial(move, layout.forward, parallel=parallel, backward=False)
    backward = partial(move, layout.backward, parallel=parallel, backward=True)
    return Move.apply(forward, backward, side_tensor) if any(layout) else side_tensor


def forward_for(default_layout: Layout, frozen: bool) -> Callable[..., Any]:
    """The ``forward`` of a ``SavedLinear``."""

    def forward(
        ctx: Any,
        input_: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group | LinearOptions,  # ``linear`` passes all of its options here, and then the last two arguments
        gradient_accumulation_fusion: bool = False,
        sizes: Sequence[int] | None = None,
        recomputation: Recomputation | None = None,
        side_tensor: Tensor | None = None,
    ) -> Any:
        if not isinstance(options := group, LinearOptions):
            options = LinearOptions(default_layout, parallel_context(options, sizes), gradient_accumulation_fusion)
        (op, _), parallel, accumulate_main_grad, precision = options
        x, w = checked_operands(input_, weight.t() if weight.dim() == 2 else weight, bias, precision is not None)
        trains = not frozen and ctx.needs_input_grad[1]
        if state.reached is not None:
            state.reached.add(id(weight))
        keeps = trains and op == GATHER and not parallel.settings.all_gather_recomputation
        rows = None if precision is None else precision.rows(as_matrix(x), op, parallel, False)
        side = () if side_tensor is None else (side_tensor,)
        # next_functions is empty under no_grad, where needs_input_grad is still set.
        out, gathered, moved = passes.forward(x, w, bias, options, side, keeps and bool(ctx.next_functions), rows)
        scale = make_input = None
        if trains and rows is not None:
            values, scale = values_and_scale(rows)
            x = values.view(x.shape)
        if recomputation is not None and trains and not keeps:
            make_input = recomputation.make
            ctx.save_for_backward(weight, *recomputation.inputs)
        else:
            ctx.save_for_backward(weight, x if trains and not keeps else gathered)
        # Saved-tensor hooks may hand backward a copy of the weight, and main_grad is on the Parameter itself.
        ctx.state = options, scale, make_input, weight if accumulate_main_grad and trains and weight.is_leaf else None
        return (out, *moved) if moved else out

    return staticmethod(forward)


class SavedLinear(torch.autograd.Function):
    """The backward that follows ``forward_for``. A side tensor is the last argument, and the last result."""

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, *side_tensors: Tensor) -> Gradients:
        (weight, *saved), (options, scale, make_input, accumulate_into) = ctx.saved_tensors, ctx.state
        x = restore(saved[0] if make_input is None else make_input(*saved).to(grad.dtype), scale)
        needs_input, _, needs_bias, *others = ctx.needs_input_grad
        side_tensors = side_tensors if others[-1] else ()
        grad_input, grad_weight, moved = passes.backward(
            grad, x, weight if needs_input else None, options, side_tensors, accumulate_into
        )
        grad_bias = grad.sum(tuple(range(grad.dim() - 1))) if needs_bias else None
        return grad_input, grad_weight, grad_bias, *[None] * (len(others) - len(side_tensors)), *moved
