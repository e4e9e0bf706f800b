"""Column linears that read one input, run as one linear whose weight is theirs, one under the other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mc2.autograd import passes
from mc2.autograd.first_order import Gradients, first_order_only
from mc2.autograd.passes import COLUMN, LinearOptions
from mc2.backends.pieces import joined
from mc2.core.call import ParallelContext
from mc2.ops.operands import checked_operands


def column_linears(x: Tensor, weights: Sequence[Tensor], parallel: ParallelContext, dim: int) -> tuple[Tensor, ...]:
    """An output for each weight, contiguous, with the sequence moved from dimension 0 to ``dim``."""
    return _JointLinear.apply(x, LinearOptions(COLUMN, parallel), dim, *weights)


class _JointLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, options: LinearOptions, dim: int, *weights: Tensor) -> tuple[Tensor, ...]:
        x, w = checked_operands(x, joined(weights).t())
        needs_input, _, _, *trains = ctx.needs_input_grad
        keeps = any(trains) and not options.parallel.settings.all_gather_recomputation
        out, gathered, _ = passes.forward(x, w, None, options, (), keeps and bool(ctx.next_functions))
        # The weights are saved apart: a joined copy would outlive FSDP2's resharding.
        ctx.save_for_backward(x if any(trains) and not keeps else gathered, *weights)
        ctx.options, ctx.dim = options, dim
        parts = out.movedim(0, dim).split([*map(len, weights)], -1)
        outputs = tuple(part.clone(memory_format=torch.contiguous_format) for part in parts)
        ctx.mark_non_differentiable(*(y for y, own in zip(outputs, trains, strict=True) if not (own or needs_input)))
        ctx.set_materialize_grads(False)  # the weight of an unused output gets no gradient, not zeros
        return outputs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        x, *weights = ctx.saved_tensors
        needs_input, _, _, *trains = ctx.needs_input_grad
        used = {index: grad for index, grad in enumerate(grads) if grad is not None}
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        grad_input, grad_weight, _ = passes.backward(
            torch.cat([grad.movedim(ctx.dim, 0) for grad in used.values()], -1),
            x if any(trains[index] for index in used) else None,
            joined([weights[index] for index in used]) if needs_input else None,
            ctx.options,
        )
        parts = () if grad_weight is None else grad_weight.split([len(weights[index]) for index in used])
        found = dict(zip(used, parts, strict=False))
        return grad_input, None, None, *(found.get(index) if own else None for index, own in enumerate(trains))
