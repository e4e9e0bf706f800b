"""Matmuls on rows that are grouped by expert: one kernel on an NPU, and one for each expert elsewhere."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.backends import scaled
from mc2.backends.ascend.limits import HALF_DTYPES, vendor
from mc2.backends.matmul import multiply
from mc2.core.collectives import movable
from mc2.core.eight_bit import Operand, Quantized, scaled_like, values_of

_MOST_GROUPS, _MOST_FEATURES = 128, 65535
# This module's kernel adds a 16-bit product to an fp32 buffer without rounding it first.
_MINDSPEEDS_ACCUMULATION = "mindspeed.ops.npu_groupmatmul_add"


class Groups(NamedTuple):
    counts: Sequence[int]  # each expert's rows
    ends: Tensor | None = None  # their running total, on the device, if the vendor's kernel is wanted


def product(x: Operand, matrices: Sequence[Any], groups: Groups, dtype: torch.dtype) -> Tensor:
    """Each expert's rows times its ``[in, out]`` matrix."""
    width = matrices[0].shape[1]
    if not _takes_kernel(x, width, groups, dtype):
        out = values_of(x).new_empty(x.shape[0], width, dtype=dtype)
        for rows, matrix, place in zip(split(x, groups), matrices, out.split([*groups.counts]), strict=True):
            multiply(rows, matrix, place)
        return out
    if isinstance(x, Quantized) and scaled.takes(x, matrices[0], dtype):
        values, scales = zip(*matrices, strict=True)
        w = Quantized(torch.stack([*map(movable, values)]).view(values[0].dtype), torch.stack(scales))
        return _scaled_kernel(x, w, groups, dtype, group_type=0)
    rows, weights = _row_major(x.to(dtype)), [matrix.to(dtype) for matrix in matrices]
    if len({weight.stride() for weight in weights}) > 1:  # those of a list are all transposed, or none is
        weights = [torch.stack(weights)]
    elif len(weights) == 1:
        # A list of one must have three dimensions. CANN copies a transposed one unless its first stride is its size.
        weights = [weights[0].as_strided((1, *weights[0].shape), (weights[0].numel(), *weights[0].stride()))]
    return vendor().npu_grouped_matmul([rows], weights, group_list=groups.ends, split_item=3, group_type=0)[0]


def weight_gradients(
    x: Operand, grad: Operand, groups: Groups, dtype: torch.dtype, scaled_dtype: torch.dtype | None = None
) -> Tensor:
    """``[experts, in, out]``, with zeros for an idle expert. The FP8 kernel can give it in ``scaled_dtype``."""
    if not _takes_kernel(x, grad.shape[1], groups, dtype):
        out = values_of(x).new_empty(len(groups.counts), x.shape[1], grad.shape[1], dtype=dtype)
        for rows, grad_rows, place in zip(split(x, groups), split(grad, groups), out, strict=True):
            multiply(rows.t(), grad_rows, place)
        return out
    if isinstance(x, Quantized) and isinstance(grad, Quantized) and scaled.takes(x.t(), grad, dtype):
        return _scaled_kernel(x.t(), grad, groups, scaled_dtype or dtype, group_type=2)
    operands = [_row_major(x.to(dtype)).t()], [_row_major(grad.to(dtype))]
    return vendor().npu_grouped_matmul(*operands, group_list=groups.ends, split_item=3, group_type=2)[0]


def accumulate(x: Operand, grad: Operand, groups: Groups, dtype: torch.dtype, main_grad: Tensor) -> None:
    """Add ``weight_gradients`` to ``main_grad``."""
    extension = sys.modules.get(_MINDSPEEDS_ACCUMULATION)
    adds_half_to_fp32 = values_of(x).itemsize == 2 and main_grad.itemsize == 4
    if extension and adds_half_to_fp32 and _takes_kernel(x, grad.shape[1], groups, dtype):
        extension.npu_groupmatmul_add_fp32(x, grad, groups.ends, main_grad.flatten(0, 1))
    elif x.shape[0]:
        main_grad.add_(weight_gradients(x, grad, groups, dtype, main_grad.dtype))


def _row_major(rows: Tensor) -> Tensor:
    """CANN reads a transpose from the strides, even those of a dimension of one, which torch ignores."""
    return rows.reshape(-1).view(rows.shape)


def split(x: Operand, groups: Groups) -> list[Operand]:
    return [scaled_like(x, rows) for rows in values_of(x).split([*groups.counts])]


def _scaled_kernel(x: Quantized, w: Quantized, groups: Groups, dtype: torch.dtype, group_type: int) -> Tensor:
    """In FP8 it takes one scale of each operand for each expert."""
    x_scale, w_scale = (operand.scale.expand(len(groups.counts)).contiguous() for operand in (x, w))
    return vendor().npu_grouped_matmul(
        [x.values],
        [w.values],
        scale=[w_scale],
        per_token_scale=[x_scale],
        group_list=groups.ends,
        split_item=3,
        group_type=group_type,
        output_dtype=dtype,
    )[0]


def _takes_kernel(x: Operand, width: int, groups: Groups, dtype: torch.dtype) -> bool:
    """Each rank may choose for itself, since nothing is transferred. A list of fp32 weights is not documented."""
    fits = len(groups.counts) <= _MOST_GROUPS and max(x.shape[1], width) <= _MOST_FEATURES
    return groups.ends is not None and x.shape[0] > 0 and dtype in HALF_DTYPES and fits
