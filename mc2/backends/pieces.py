"""Cutting the group's rows into pieces, and the callbacks that are called for each."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mc2.core.collectives import movable


class Piece(NamedTuple):
    """Some rows of any tensor that has a row for each of the group's tokens. Above two ranks they lie apart."""

    spans: tuple[slice, ...]
    rows: int

    def view(self, whole: Tensor) -> Tensor | None:
        """The rows in place, if they lie together."""
        return whole[self.spans[0]] if len(self.spans) == 1 else None

    def read(self, whole: Tensor) -> Tensor:
        if len(self.spans) == 1:
            return whole[self.spans[0]]
        return torch.cat([movable(whole)[span] for span in self.spans]).view(whole.dtype)

    def write(self, whole: Tensor, fill: Callable[[Tensor], object]) -> None:
        """Have ``fill`` compute the rows into one block of memory, which is their own place where possible."""
        if len(self.spans) == 1:
            fill(whole[self.spans[0]])
            return
        fill(rows := whole.new_empty(self.rows, *whole.shape[1:]))
        self.copy(whole, rows)

    def copy(self, whole: Tensor, rows: Tensor) -> None:
        places = [movable(whole)[span] for span in self.spans]
        torch._foreach_copy_(places, movable(rows).split_with_sizes([len(place) for place in places]))


Consume = Callable[[Piece, Tensor, Sequence[Tensor]], object]
"""Takes a piece, its gathered rows, and its rows of each matrix of scales."""
Produce = Callable[[Piece, Tensor], object]
"""Takes a piece, and fills the second argument with this rank's term of its sum."""


class Columns(list[Tensor]):
    """A matrix as the blocks of its columns, which were gathered one by one. Joining them would copy it all."""


class Moved(NamedTuple):
    rows: Tensor | None
    side_tensors: Sequence[Tensor]


class Round(NamedTuple):
    """One message between every two ranks, which carries a part of each rank's shard."""

    lengths: tuple[int, ...]  # of each rank's part
    own: slice  # this rank's part, within its shard
    with_own: bool  # whether the piece holds that part too
    piece: Piece


def piece_of(*spans: tuple[int, int]) -> Piece:
    """Each span is a first row and a length."""
    merged: list[slice] = []
    for start, length in spans:
        if length:
            follows = merged and merged[-1].stop == start
            merged.append(slice(merged.pop().start if follows else start, start + length))
    return Piece(tuple(merged) or (slice(0, 0),), sum(length for _, length in spans))


@functools.lru_cache(maxsize=64)
def rounds_of(
    shards: tuple[int, ...], rank: int, weights: tuple[float, ...], with_own: bool, last_for_own: bool = False
) -> list[Round]:
    """Cut the longest shard in proportion to ``weights``, and the others at the same rows. No round is empty.

    A piece has the ranks' rows in rank order. With ``last_for_own``, the last rank's fill the gap that this one leaves.
    """
    starts, owners, rounds = list(accumulate(shards, initial=0)), list(range(len(shards))), []
    if not with_own:
        owners[rank] = owners[-1]
        del owners[-1 if last_for_own else rank]
    for first, end in bounds(max(shards), weights):
        lengths = tuple(max(0, min(end, shard) - first) for shard in shards)
        spans = [(starts[owner] + first, lengths[owner]) for owner in owners]
        rounds.append(Round(lengths, slice(first, end), with_own, piece_of(*spans)))
    return rounds


def bounds(total: int, weights: Iterable[float]) -> list[tuple[int, int]]:
    """The first row and the end of each part, without those that a small ``total`` leaves empty."""
    sums = list(accumulate(weights, initial=0.0))
    return [(first, end) for first, end in pairwise(round(total * part / sums[-1]) for part in sums) if end > first]


def joined(matrices: Sequence[Tensor]) -> Tensor:
    """``torch.cat(matrices)``, which copies nothing if they already lie side by side in one storage."""
    first = matrices[0]
    if all(matrix.is_contiguous() for matrix in matrices) and all(
        a.untyped_storage() is b.untyped_storage() and a.data_ptr() + a.nbytes == b.data_ptr()
        for a, b in pairwise(matrices)
    ):
        return first.as_strided((sum(map(len, matrices)), first.shape[1]), (first.shape[1], 1))
    return torch.cat([*matrices])
