"""Eight-bit matrices with one scale for each row, or with one for the whole."""

from typing import NamedTuple

import torch
from torch import Tensor

KINDS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}

_LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


class Quantized(NamedTuple):
    values: Tensor
    scale: Tensor  # fp32, and broadcast against the values

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.dim() == 0

    def t(self) -> "Quantized":
        return Quantized(self.values.t(), self.scale.t())

    def to(self, dtype: torch.dtype) -> Tensor:
        return self.values.float().mul_(self.scale).to(dtype)


Operand = Tensor | Quantized


def values_of(operand: Operand) -> Tensor:
    return operand.values if isinstance(operand, Quantized) else operand


def scaled_like(operand: Operand, values: Tensor) -> Operand:
    """``values`` with the scale of ``operand``, which has a single scale or is in full precision."""
    return Quantized(values, operand.scale) if isinstance(operand, Quantized) else values


def format_of(x: Operand, w: Operand) -> tuple[torch.dtype | None, bool]:
    """``SharedCall.quantized`` and ``SharedCall.per_tensor`` for the product of these two."""
    if not isinstance(w, Quantized):
        return None, False
    return (x if isinstance(x, Quantized) else w).values.dtype, w.is_per_tensor


def largest_in_rows(matrix: Tensor) -> Tensor:
    return matrix.abs().amax(dim=1, keepdim=True).float()


def quantize_rows(matrix: Tensor, dtype: torch.dtype, largest: Tensor | None = None) -> Quantized:
    """A NaN or an infinity goes into its row's scale, and so reaches every result that the row touches."""
    largest = largest_in_rows(matrix) if largest is None else largest
    scale = (largest / _LARGEST[dtype]).clamp_min_(torch.finfo(torch.float32).tiny)
    values = (matrix / scale).nan_to_num_(0.0).clamp_(-_LARGEST[dtype], _LARGEST[dtype])
    return Quantized((values.round_() if dtype == torch.int8 else values).to(dtype), scale)
