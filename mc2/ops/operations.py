"""The operations. ``x`` has the sequence on dimension 0 and features last."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mc2.backends.matmul import Product, multiply
from mc2.core.call import ALL_REDUCE, GATHER, MATMUL, NO_COMPUTE, SCATTER, OverlappedWork, ParallelContext, SharedCall
from mc2.core.eight_bit import Operand, format_of
from mc2.core.errors import Mc2ValueError
from mc2.ops import dispatch
from mc2.ops.operands import Group, checked_operands, parallel_context

Sizes = tuple[int, ...]


def all_gather_matmul(x: Tensor, w: Tensor, group: Group, *, sizes: Sequence[int] | None = None) -> Tensor:
    """``cat(every rank's x) @ w``, with the gather hidden behind the matmul. No autograd.

    ``x`` is ``[s, ..., k]``, ``w`` is ``[k, n]``, and the result is ``[W * s, ..., n]``. If the ranks' lengths differ,
    ``sizes`` lists them all, the same on every rank.
    """
    return product(GATHER, *_detached(x, w), parallel_context(group, sizes)).out


def matmul_reduce_scatter(x: Tensor, w: Tensor, group: Group, *, sizes: Sequence[int] | None = None) -> Tensor:
    """This rank's rows of ``sum over ranks of x @ w``, with the scatter hidden behind the matmul. No autograd.

    ``x`` is ``[s, ..., k]``, ``w`` is ``[k, n]``, and the result is ``[s / W, ..., n]``, or ``sizes[rank]`` long.
    """
    return product(SCATTER, *_detached(x, w), parallel_context(group, sizes)).out


def matmul_all_reduce(x: Tensor, w: Tensor, group: Group) -> Tensor:
    """``sum over ranks of x @ w``, with the all-reduce hidden behind the matmul. No autograd.

    Every rank gets the same bits.
    Under ``no_grad`` or ``inference_mode`` it counts as inference, which the vendor's operator requires.
    """
    parallel = parallel_context(group)._replace(inference=not torch.is_grad_enabled())
    return product(ALL_REDUCE, *_detached(x, w), parallel).out


def product(
    op: str | None,
    x: Tensor,
    w: Tensor,
    parallel: ParallelContext,
    cast: tuple[Operand, Operand] | None = None,
    side_tensors: Sequence[Tensor] = (),
    keep_gathered: bool = False,
    work: OverlappedWork = None,
    backward: bool = False,
) -> Product:
    """``x @ w`` with the transfer ``op``, or with none. The side tensors are shaped like ``x``, and are sent with it.

    ``cast`` holds the two as matrices in another precision, to be multiplied in their place.
    """
    shape, (k, n) = x.shape, w.shape
    a, b = cast or (as_matrix(x), w)
    if op is None:
        out = multiply(a, b, x.new_empty(a.shape[0], n))
        return Product(shaped(out, shape[:-1]), None, [side_tensor.data for side_tensor in side_tensors])
    shards, outer = shards_of(op, shape, parallel)
    widths: tuple[int, ...] = ()
    if side_tensors:
        widths, side_tensors = tuple(each.shape[-1] for each in side_tensors), [*map(as_matrix, side_tensors)]
    # In the order of the fields, because keywords would take twice as long.
    flags = (keep_gathered, work is not None, backward, parallel.inference and shape[0] > 1)
    call = SharedCall(op, shards, k, n, x.dtype, x.device, parallel.group, MATMUL, *format_of(a, b), widths, *flags)
    out, gathered, moved = dispatch.multiply(call, parallel, a, b, side_tensors, work)
    # As shaped() does, which would ask for n again.
    return Product(out.view(*outer, n).data, gathered, moved and [shaped(each, outer) for each in moved])


@contextmanager
def moving(
    op: str, x: Tensor, parallel: ParallelContext, *, backward: bool, overlapped: bool = False
) -> Iterator[Callable[[], Tensor]]:
    """Start a bare transfer of ``x``, and yield the function that waits for it. ``overlapped`` is for the report."""
    call, outer = transfer_call(
        op, NO_COMPUTE, x.shape, x, parallel, has_overlapped_work=overlapped, is_backward=backward
    )
    with dispatch.moving(call, parallel, as_matrix(x)) as wait:
        yield lambda: shaped(wait(), outer)


def move(op: str | None, x: Tensor, parallel: ParallelContext, *, backward: bool) -> Tensor:
    """A bare transfer that nothing overlaps."""
    if op is None:
        return x.data
    with moving(op, x, parallel, backward=backward) as wait:
        return wait()


def transfer_call(
    op: str, compute: str, shape: torch.Size, like: Tensor, parallel: ParallelContext, **facts: Any
) -> tuple[SharedCall, Sizes]:
    """A call that moves rows of this shape, with a callback or with none; and the result's outer dimensions."""
    (shards, outer), width = shards_of(op, shape, parallel), shape[-1]
    facts = {"k": width, "n": width, "dtype": like.dtype, "device": like.device, **facts}
    return SharedCall(op=op, compute=compute, shards=shards, group=parallel.group, **facts), outer


def shards_of(op: str, shape: torch.Size, parallel: ParallelContext) -> tuple[Sizes, Sizes]:
    """For an input of this shape: the rows that each rank owns, and all dimensions of the result but the last."""
    if (sizes := parallel.sizes) is None:
        return _even_shards(op, shape, parallel.group.size(), parallel.takes_sizes)
    (length, *middle, _), rank = shape, parallel.group.rank()
    own, whole = sizes[rank], sum(sizes)
    if length != (own if op == GATHER else whole):
        claim = f"gives rank {rank} a length of {own}" if op == GATHER else f"adds up to {whole}"
        raise Mc2ValueError(f"sizes={list(sizes)} {claim}, but dimension 0 of the input is {length}.")
    return tuple(size * math.prod(middle) for size in sizes), (whole if op == GATHER else own, *middle)


@functools.lru_cache(maxsize=64)
def _even_shards(op: str, shape: torch.Size, world: int, takes_sizes: bool) -> tuple[Sizes, Sizes]:
    length, *middle, _ = shape
    if op == SCATTER and length % world:
        raise Mc2ValueError(
            f"the sequence length {length} (dimension 0) is not divisible by the group size {world}. "
            f"Pad the sequence to a multiple of {world}{', or pass sizes=' * takes_sizes}."
        )
    own = length // world if op == SCATTER else length
    return (own * math.prod(middle),) * world, (own * world if op == GATHER else own, *middle)


def as_matrix(x: Tensor) -> Tensor:
    return x.contiguous().flatten(0, -2)


def shaped(matrix: Tensor, outer: Sizes) -> Tensor:
    # .data, because a view could not be changed in place once a Function has returned it.
    return matrix.view(*outer, matrix.shape[1]).data


def _detached(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return checked_operands(x.detach() if x.requires_grad else x, w.detach() if w.requires_grad else w)
