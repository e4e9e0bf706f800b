"""Sums over a group, for tensors that every rank holds whole."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def sum_value(x: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of every rank's ``x``. Each rank's gradient passes through unchanged."""
    return _Sum.apply(x, group, True)


def sum_gradient(x: Tensor, group: ProcessGroup) -> Tensor:
    """``x`` itself, whose gradient is the sum of every rank's."""
    return _Sum.apply(x, group, False)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, in_forward: bool) -> Tensor:
        ctx.group, ctx.in_forward = group, in_forward
        return _summed(x, group) if in_forward else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.in_forward else _summed(grad, ctx.group), None, None


def _summed(x: Tensor, group: ProcessGroup) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
