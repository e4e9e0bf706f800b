"""Moving an MoE's rows under autograd. In each pair, one Function is the other's backward.

Autograd runs them in reverse, so whatever lies between a start and its wait also hides the gradient's transfer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.backends.exchange import Wait

Send = Callable[[Tensor, bool], Wait]
"""Starts a transfer of the rows or, if the second argument is true, of their gradient the other way."""


def start(x: Tensor, send: Send, needs_backward: bool = False) -> Wait:
    """``needs_backward`` has this rank join the backward transfer even if ``x`` needs no gradient."""
    in_flight: list[Wait] = []
    ticket = _Start.apply(x, x.new_empty(0).requires_grad_(needs_backward), send, in_flight)
    return lambda: _Wait.apply(ticket, send, in_flight)


def spread(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The rows of ``x`` at each index."""
    return _Spread.apply(x, indices)


def collect(parts: Sequence[Tensor], indices: Sequence[Tensor], length: int) -> Tensor:
    """The sum, for each of ``length`` rows, of the parts' rows whose index names it."""
    return _Collect.apply(indices, length, *parts)


def reorder(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """A permutation, whose backward needs no sums. An empty order leaves the rows as they are."""
    return _Reorder.apply(x, order, inverse) if len(order) else x


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, send: Send, in_flight: list[Wait]) -> Tensor:
        ctx.in_flight = in_flight
        in_flight.append(send(x.detach().contiguous(), False))
        return x.new_empty(0)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, _: Tensor) -> Gradients:
        return ctx.in_flight.pop()(), None, None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, send: Send, in_flight: list[Wait]) -> Tensor:
        ctx.send, ctx.in_flight = send, in_flight
        return in_flight.pop()()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        ctx.in_flight.append(ctx.send(grad.contiguous(), True))
        return grad.new_empty(0), None, None


def _summed(parts: Sequence[Tensor], indices: Sequence[Tensor], length: int) -> Tensor:
    out = parts[0].new_zeros(length, *parts[0].shape[1:])
    for part, index in zip(parts, indices, strict=True):
        out.index_add_(0, index, part)
    return out


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.indices, ctx.length = indices, len(x)
        return tuple(x.index_select(0, index) for index in indices)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        return _summed(grads, ctx.indices, ctx.length), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Sequence[Tensor], length: int, *parts: Tensor) -> Tensor:
        ctx.indices = indices
        return _summed(parts, indices, length)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return None, None, *(grad.index_select(0, index) for index in ctx.indices)


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, order)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad.index_select(0, ctx.inverse), None, None
