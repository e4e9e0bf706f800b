"""Moving rows under autograd. The backward of each move is the opposite move."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.backends.exchange import Wait

Send = Callable[[Tensor, bool], Wait]
"""Starts a transfer of the rows or, if the second argument is true, of their gradient the other way."""


class Move(torch.autograd.Function):
    """``forward(*inputs)``, whose gradients are ``backward(*grads)``. Each gives a tensor, or a tuple of them."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Tensor) -> Any:
        ctx.move_back = backward
        return forward(*inputs)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        moved = ctx.move_back(*grads)
        return None, None, *(moved if isinstance(moved, tuple) else (moved,))


def start(x: Tensor, send: Send, needs_backward: bool = False) -> Wait:
    """Start a transfer. ``needs_backward`` has this rank join the backward transfer even if ``x`` needs no gradient.

    Backward starts at the wait and waits at the start, so the work between them also hides the gradient's transfer.
    """
    in_flight: list[Wait] = []

    def begin(rows: Tensor, *_: Tensor, backward: bool = False) -> Tensor:
        in_flight.append(send(rows.detach().contiguous(), backward))
        return rows.new_empty(0)  # it only links the start to the wait in the graph

    def end(_: Tensor) -> Tensor:
        return in_flight.pop()()

    ticket = Move.apply(begin, lambda grad: (end(grad), None), x, x.new_empty(0).requires_grad_(needs_backward))
    return lambda: Move.apply(end, partial(begin, backward=True), ticket)


def spread(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The rows of ``x`` at each index."""
    return Move.apply(partial(_select, indices), partial(_add_up, indices, len(x)), x)


def collect(parts: Sequence[Tensor], indices: Sequence[Tensor], length: int) -> Tensor:
    """The sum, for each of ``length`` rows, of the parts' rows whose index names it."""
    return Move.apply(partial(_add_up, indices, length), partial(_select, indices), *parts)


def reorder(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """A permutation, whose backward needs no sums. An empty order leaves the rows as they are."""
    return Move.apply(partial(_select, [order]), partial(_select, [inverse]), x)[0] if len(order) else x


def _select(indices: Sequence[Tensor], x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.index_select(0, index) for index in indices)


def _add_up(indices: Sequence[Tensor], length: int, *parts: Tensor) -> Tensor:
    out = parts[0].new_zeros(length, *parts[0].shape[1:])
    for part, index in zip(parts, indices, strict=True):
        out.index_add_(0, index, part)
    return out
