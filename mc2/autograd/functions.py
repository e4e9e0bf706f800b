"""The four Functions, run by Megatron's layers and the public linears. ``weight`` is ``[out, in]``, as in Megatron."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mc2.autograd import compiled
from mc2.autograd.linear import Recomputation, SavedLinear, forward_for
from mc2.autograd.passes import COLUMN, LOCAL, ROW, Layout, LinearOptions
from mc2.ops.operands import Group, parallel_context, process_group


class ColumnSeqParallelLinear(SavedLinear):
    """``F.linear(cat(every rank's input_), weight, bias)``, where ``weight`` is this rank's output features.

    With ``gradient_accumulation_fusion`` the weight's gradient is added to its ``main_grad``, if it has one.
    """

    forward = forward_for(COLUMN, frozen=False)


class RowSeqParallelLinear(SavedLinear):
    """This rank's rows of ``sum over ranks of F.linear(input_, weight)``, plus ``bias``.

    The bias gradient covers this rank's tokens. The caller sums it over the group, as Megatron does.
    """

    forward = forward_for(ROW, frozen=False)


class ColumnSeqParallelLinearWithFrozenWeight(ColumnSeqParallelLinear):
    """The column Function with no weight gradient. It saves no input and gathers nothing in backward."""

    forward = forward_for(COLUMN, frozen=True)


class RowSeqParallelLinearWithFrozenWeight(RowSeqParallelLinear):
    """The row Function with no weight gradient. It saves no input and keeps no gathered gradient."""

    forward = forward_for(ROW, frozen=True)


class ParallelLinear(SavedLinear):
    """For the layouts without sequence parallelism."""

    forward = forward_for(LOCAL, frozen=False)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: LinearOptions,
    recomputation: Recomputation | None = None,
    side_tensor: Tensor | None = None,
) -> Any:
    """The one linear, by the Function for its layout and its weight.

    It gives the output. With a side tensor it gives a pair, whose second is that tensor after the output's transfer.
    """
    function: Any = ParallelLinear
    if options.layout is COLUMN:
        function = ColumnSeqParallelLinear if weight.requires_grad else ColumnSeqParallelLinearWithFrozenWeight
    elif options.layout is ROW:
        function = RowSeqParallelLinear if weight.requires_grad else RowSeqParallelLinearWithFrozenWeight
    if recomputation is None and side_tensor is None:  # each argument costs time
        return function.apply(x, weight, bias, options)
    return function.apply(x, weight, bias, options, False, None, recomputation, side_tensor)


def column_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group,
    sizes: Sequence[int] | None = None,
    gradient_accumulation_fusion: bool = False,
) -> Tensor:
    """``[s / W, ..., in]`` to ``[s, ..., out / W]``, by the Function that suits ``weight.requires_grad``."""
    return _public(COLUMN, x, weight, bias, group, gradient_accumulation_fusion, sizes)


def row_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group,
    sizes: Sequence[int] | None = None,
    gradient_accumulation_fusion: bool = False,
) -> Tensor:
    """``[s, ..., in / W]`` to ``[s / W, ..., out]``, by the Function that suits ``weight.requires_grad``."""
    return _public(ROW, x, weight, bias, group, gradient_accumulation_fusion, sizes)


def _public(
    layout: Layout, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, accumulate: bool, sizes: Any
) -> Tensor:
    if not is_compiling():
        return linear(x, weight, bias, LinearOptions(layout, parallel_context(group, sizes), accumulate))
    if accumulate and weight.requires_grad:  # a graph cannot add to main_grad, so it breaks here
        function = ColumnSeqParallelLinear if layout is COLUMN else RowSeqParallelLinear
        return torch.compiler.disable(function.apply)(x, weight, bias, group, accumulate, sizes)
    return compiled.linear(layout is COLUMN, x, weight, bias, process_group(group), sizes)
