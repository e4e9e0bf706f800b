"""For a parameter that is copied on every rank, while each rank computes only a part of its gradient."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.core.call import ALL_REDUCE
from mc2.ops.operands import parallel_context
from mc2.ops.operations import move


def sum_gradient(x: Tensor, group: ProcessGroup, full_name: str = "") -> Tensor:
    """``x`` itself, whose gradient is the sum of every rank's."""
    return _SumGradient.apply(x, group, full_name)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, full_name: str) -> Tensor:
        ctx.group, ctx.full_name = group, full_name
        return x.view_as(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        if torch.compiler.is_compiling():  # a graph cannot write to the report
            dist.all_reduce(total := grad.clone(memory_format=torch.contiguous_format), group=ctx.group)
            return total, None, None
        parallel = parallel_context(ctx.group)._replace(full_name=ctx.full_name)
        return move(ALL_REDUCE, grad.reshape(-1, 1), parallel, backward=True).view_as(grad), None, None
