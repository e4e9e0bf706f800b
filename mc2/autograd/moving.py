"""Moving rows under autograd. The backward of each move is the opposite move."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.backends.exchange import Wait

Send = Callable[[Tensor, bool], Wait]
"""Starts a transfer of the rows or, if the second argument is true, of their gradient the other way."""


class Copies(NamedTuple):
    """Some copies of a matrix, one under the other, of which one may lack a few rows."""

    number: int
    short: int  # which one
    left_out: slice


class Span(NamedTuple):
    """Some rows of a matrix. The spans that are no repeats lie end to end, and cover it."""

    rows: slice
    is_repeat: bool
    is_kept: bool  # whether they are saved for backward. As a view, they would keep the whole matrix alive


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


def repeat(x: Tensor, copies: Copies) -> Tensor:
    return Move.apply(partial(_repeat, copies), partial(_sum_repeats, copies), x)


def sum_repeats(x: Tensor, copies: Copies) -> Tensor:
    return Move.apply(partial(_sum_repeats, copies), partial(_repeat, copies), x)


def cut(x: Tensor, spans: Sequence[Span]) -> Sequence[Tensor]:
    return Move.apply(partial(_cut, spans), partial(_join, spans), x) if len(spans) > 1 else [x]


def join(parts: Sequence[Tensor], spans: Sequence[Span]) -> Tensor:
    """One matrix with each part in its span. Where two overlap, they are added."""
    return Move.apply(partial(_join, spans), partial(_cut, spans), *parts) if len(spans) > 1 else parts[0]


def _repeat(copies: Copies, x: Tensor) -> Tensor:
    number, short, left_out = copies
    return torch.cat([*[x] * short, x[: left_out.start], x[left_out.stop :], *[x] * (number - short - 1)])


def _sum_repeats(copies: Copies, x: Tensor) -> Tensor:
    number, short, left_out = copies
    missing = left_out.stop - left_out.start
    length = (len(x) + missing) // number
    if missing:
        gap = short * length + left_out.start
        x = torch.cat([x[:gap], x.new_zeros(missing, x.shape[1]), x[gap:]])
    return x.reshape(number, length, x.shape[1]).sum(0, dtype=x.dtype)  # autocast would otherwise give fp32


def _cut(spans: Sequence[Span], x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x[span.rows].clone() if span.is_kept else x[span.rows] for span in spans)


def _join(spans: Sequence[Span], *parts: Tensor) -> Tensor:
    out = torch.cat([part for part, span in zip(parts, spans, strict=True) if not span.is_repeat])
    for part, span in zip(parts, spans, strict=True):
        if span.is_repeat:
            out[span.rows].add_(part)
    return out


def _select(indices: Sequence[Tensor], x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.index_select(0, index) for index in indices)


def _add_up(indices: Sequence[Tensor], length: int, *parts: Tensor) -> Tensor:
    out = parts[0].new_zeros(length, *parts[0].shape[1:])
    for part, index in zip(parts, indices, strict=True):
        out.index_add_(0, index, part)
    return out
