"""The autograd Functions for tensor parallelism without sequence parallelism, where the transfer is an all-reduce.

A trainable column layer is not here: Megatron already hides its all-reduce behind the weight gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from mc2.autograd.functions import Gradients, begin_forward, run_backward
from mc2.autograd.gradients import InputAndWeight
from mc2.autograd.weight_grad import weight_gradient
from mc2.ops import operations as ops
from mc2.ops.operations import ParallelContext


class RowAllReduceLinear(torch.autograd.Function):
    """``sum over ranks of F.linear(input_, weight)``, plus ``bias``."""

    @staticmethod
    def forward(
        ctx: Any,
        input_: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: ProcessGroup,
        fusion: bool,
        inference: bool,
    ) -> Tensor:
        x, w = begin_forward(ctx, input_, weight, bias, ops.route_for(group), fusion)
        ctx.save_for_backward(weight, x if ctx.trains_weight else None)
        out = ops.matmul_sum(x, w, ctx.route, inference)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return run_backward(ctx, grad_output, _local_gradients)


class ColumnAllReduceLinearWithFrozenWeight(torch.autograd.Function):
    """``F.linear(input_, weight, bias)`` of an input that every rank holds whole."""

    @staticmethod
    def forward(ctx: Any, input_: Tensor, weight: Tensor, bias: Tensor | None, group: ProcessGroup) -> Tensor:
        x, w = begin_forward(ctx, input_, weight, bias, ops.route_for(group), fusion=False)
        ctx.save_for_backward(weight, None)
        out = F.linear(x, w.t()).data
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return run_backward(ctx, grad_output, _summed_input_gradient)


def _local_gradients(
    grad_output: Tensor, x: Tensor | None, weight: Tensor | None, route: ParallelContext, fused_into: Tensor | None
) -> InputAndWeight:
    return (
        None if weight is None else grad_output @ weight,
        None if x is None else weight_gradient(ops.as_matrix(x), ops.as_matrix(grad_output), fused_into),
    )


def _summed_input_gradient(
    grad_output: Tensor, x: None, weight: Tensor | None, route: ParallelContext, _: None
) -> InputAndWeight:
    return None if weight is None else ops.matmul_sum(grad_output, weight, route), None
