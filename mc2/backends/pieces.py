"""Cutting rows into pieces, and multiplying one."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from mc2.core import eight_bit
from mc2.core.ranges import phase


def lengths_in_proportion(total: int, weights: Iterable[float]) -> list[int]:
    """Whole lengths that add up to ``total``. Some are 0 if it is small."""
    sums = list(accumulate(weights, initial=0.0))
    return [end - start for start, end in pairwise(round(total * part / sums[-1]) for part in sums)]


def cut(total: int, weights: Iterable[float]) -> list[slice]:
    """The same as slices, less the empty ones."""
    ends = accumulate(lengths_in_proportion(total, weights), initial=0)
    return [slice(start, end) for start, end in pairwise(ends) if end > start]


def rising_and_falling(count: int) -> list[int]:
    """Weights for an all-reduce, whose first matmul and last transfer overlap nothing."""
    return [min(i + 1, count - i) for i in range(count)]


def multiply(x: Tensor, w: Tensor, out: Tensor | None = None) -> Tensor:
    """``x @ w``. An ``x`` of another dtype holds packed eight-bit rows."""
    with phase("matmul"):
        if x.dtype != w.dtype:
            x = eight_bit.unpack(x).to(w.dtype)
        # With out=, an autocast region around the call cannot change the dtype that the peers expect.
        return torch.mm(x, w, out=w.new_empty(x.shape[0], w.shape[1]) if out is None else out)
