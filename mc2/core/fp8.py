"""Casting to FP8 for training (docs/eight-bits.md).

Every scale is a power of two. So scaling rounds nothing, the dequantized values are exactly the eight-bit ones,
and casting those again with a smaller scale loses nothing more.
"""

import math

import torch
from torch import Tensor

from mc2.core.eight_bit import Quantized

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def cast(x: Tensor, dtype: torch.dtype, largest: Tensor | None = None) -> Quantized:
    """With one scale, under which ``largest`` fits. By default that is the tensor's own."""
    return scaled(x, dtype, _scale(largest_of(x) if largest is None else largest, dtype))


def largest_of(x: Tensor) -> Tensor:
    return _largest(x, None) if x.numel() else x.new_zeros((), dtype=torch.float32)


def cast_rows(matrix: Tensor, dtype: torch.dtype) -> Quantized:
    return scaled(matrix, dtype, _scale(_largest(matrix, 1)[:, None], dtype))


def scaled(x: Tensor, dtype: torch.dtype, scale: Tensor) -> Quantized:
    if x.dtype == torch.float16:  # it could not hold the scale, nor a value that rounds up to 65,536
        most = 2.0**16 * (1 - torch.finfo(dtype).eps / 2)
        x = x.float().clamp_(-most, most)
    # No other clamp is needed, since a value up to 3% too large still rounds to the largest.
    return Quantized((x / scale).to(dtype), scale)


def _largest(x: Tensor, dim: int | None) -> Tensor:
    """A NaN counts as infinite, since a collective's maximum may drop it. Such a scale makes every result a NaN."""
    return x.abs().amax(dim or ()).float().nan_to_num_(math.inf, math.inf)


def _scale(largest: Tensor, dtype: torch.dtype) -> Tensor:
    return (largest / torch.finfo(dtype).max).clamp_min_(torch.finfo(torch.float32).tiny).log2_().ceil_().exp2_()
