"""Matmuls on rows that are grouped by expert: one kernel on an NPU, and one for each expert elsewhere."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mc2.backends.ascend_limits import vendor
from mc2.backends.matmul import multiply
from mc2.core.eight_bit import Operand

_MOST_GROUPS, _MOST_FEATURES = 128, 65535
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Its kernel adds a 16-bit product to an fp32 buffer without rounding it first.
_MINDSPEEDS_ACCUMULATION = "mindspeed.ops.npu_groupmatmul_add"


class Groups(NamedTuple):
    counts: list[int]  # each expert's rows
    ends: Tensor | None = None  # their running total, on the device, if the vendor's kernel is wanted


def product(x: Tensor, matrices: Sequence[Operand], groups: Groups) -> Tensor:
    """Each expert's rows times its ``[in, out]`` matrix."""
    width = matrices[0].shape[1]
    if _takes_kernel(x, width, groups):
        weights = [matrix.to(x.dtype) for matrix in matrices]
        return vendor().npu_grouped_matmul([x], weights, group_list=groups.ends, split_item=3, group_type=0)[0]
    out = x.new_empty(len(x), width)
    for rows, matrix, place in zip(x.split(groups.counts), matrices, out.split(groups.counts), strict=True):
        multiply(rows, matrix, place)
    return out


def weight_gradients(x: Tensor, grad: Tensor, groups: Groups) -> Tensor:
    """``[experts, in, out]``, with zeros for an idle expert."""
    if _takes_kernel(x, grad.shape[1], groups):
        return vendor().npu_grouped_matmul([x.t()], [grad], group_list=groups.ends, split_item=3, group_type=2)[0]
    out = x.new_empty(len(groups.counts), x.shape[1], grad.shape[1])
    for rows, grad_rows, place in zip(x.split(groups.counts), grad.split(groups.counts), out, strict=True):
        multiply(rows.t(), grad_rows, place)
    return out


def accumulate(x: Tensor, grad: Tensor, groups: Groups, main_grad: Tensor) -> None:
    """Add ``weight_gradients`` to ``main_grad``."""
    extension = sys.modules.get(_MINDSPEEDS_ACCUMULATION)
    if extension and x.itemsize == 2 and main_grad.itemsize == 4 and _takes_kernel(x, grad.shape[1], groups):
        extension.npu_groupmatmul_add_fp32(x, grad, groups.ends, main_grad.flatten(0, 1))
    elif len(x):
        main_grad.add_(weight_gradients(x, grad, groups))


def _takes_kernel(x: Tensor, width: int, groups: Groups) -> bool:
    """Each rank may choose for itself, since nothing is transferred."""
    fits = len(groups.counts) <= _MOST_GROUPS and max(x.shape[1], width) <= _MOST_FEATURES
    return groups.ends is not None and len(x) > 0 and x.dtype in _DTYPES and fits
