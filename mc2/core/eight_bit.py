"""Eight-bit matrices with one scale for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

KINDS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
SCALE_BYTES = 4

_LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
# No collective library moves fp8, so it travels as uint8, which also tells the receiver the kind.
_ON_THE_WIRE = {torch.int8: torch.int8, torch.float8_e4m3fn: torch.uint8}
_FROM_THE_WIRE = {wire: dtype for dtype, wire in _ON_THE_WIRE.items()}


class Quantized(NamedTuple):
    values: Tensor
    scale: Tensor  # fp32, and broadcast against the values

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def t(self) -> "Quantized":
        return Quantized(self.values.t(), self.scale.t())

    def to(self, dtype: torch.dtype) -> Tensor:
        return self.values.float().mul_(self.scale).to(dtype)


def largest_in_rows(matrix: Tensor) -> Tensor:
    return matrix.abs().amax(dim=1, keepdim=True).float()


def quantize_rows(matrix: Tensor, dtype: torch.dtype, largest: Tensor | None = None) -> Quantized:
    """A NaN or an infinity goes into its row's scale, and so reaches every result that the row touches."""
    largest = largest_in_rows(matrix) if largest is None else largest
    scale = (largest / _LARGEST[dtype]).clamp_min_(torch.finfo(torch.float32).tiny)
    values = (matrix / scale).nan_to_num_(0.0).clamp_(-_LARGEST[dtype], _LARGEST[dtype])
    return Quantized((values.round_() if dtype == torch.int8 else values).to(dtype), scale)


def pack(rows: Quantized) -> Tensor:
    """Each row followed by its scale, so that one transfer carries both."""
    wire = _ON_THE_WIRE[rows.values.dtype]
    return torch.cat([rows.values.view(wire), rows.scale.flatten().view(wire).view(-1, SCALE_BYTES)], dim=1)


def unpack(packed: Tensor) -> Quantized:
    scale = packed.new_empty(len(packed), SCALE_BYTES).copy_(packed[:, -SCALE_BYTES:])  # a copy is aligned
    return Quantized(packed[:, :-SCALE_BYTES].view(_FROM_THE_WIRE[packed.dtype]), scale.view(torch.float32))
