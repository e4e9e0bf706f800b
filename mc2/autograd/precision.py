"""What a linear's matmuls multiply, if not the tensors that it is given."""

from typing import Protocol

import torch
from torch import Tensor

from mc2.backends import scaled
from mc2.core import fp8
from mc2.core.call import GATHER, ParallelContext
from mc2.core.eight_bit import Operand, Quantized
from mc2.ops.operations import move


class Precision(Protocol):
    """Converts each matrix once, before the transfer ``op``. The weight's gradient multiplies the converted rows of
    both passes, so a precision whose weights train must give them a single scale."""

    def rows(self, x: Tensor, op: str | None, parallel: ParallelContext | None, backward: bool, /) -> Operand:
        """The input, or in backward the output's gradient."""

    def weight(self, weight: Tensor, dtype: torch.dtype, op: str | None, backward: bool, /) -> Operand:
        """``dtype`` is that of the rows."""


class Fp8:
    """The scales come from the tensors at hand, so nothing is kept between calls."""

    def rows(self, x: Tensor, op: str | None, parallel: ParallelContext | None, backward: bool) -> Operand:
        scaled.require_fp8(x.device)
        largest = fp8.largest_of(x)
        if op == GATHER and parallel is not None:  # the gathered rows share one scale
            largest = move(GATHER, largest.view(1, 1), parallel._replace(sizes=None), backward=backward).amax()
        return fp8.cast(x, fp8.GRADIENTS if backward else fp8.VALUES, largest)

    def weight(self, weight: Tensor, dtype: torch.dtype, op: str | None, backward: bool) -> Operand:
        return fp8.cast(weight, fp8.VALUES)


FP8 = Fp8()


def values_and_scale(rows: Operand) -> tuple[Tensor, Tensor | None]:
    """What a forward saves of its converted rows."""
    return rows if isinstance(rows, Quantized) else (rows, None)


def restore(saved: Tensor, scale: Tensor | None) -> Operand:
    """The converted rows again, from their saved values or from a recomputed input."""
    if scale is None:
        return saved
    return Quantized(saved, scale) if saved.itemsize == 1 else fp8.scaled(saved, fp8.VALUES, scale)
