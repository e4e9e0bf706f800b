"""The public linears and their four Functions. ``weight`` has Megatron's layout, ``[out, in]``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mc2.autograd import compiled
from mc2.autograd.linear import SavedLinear, save_and_forward
from mc2.autograd.passes import COLUMN, ROW, Layout, LinearOptions
from mc2.ops.operands import Group, parallel_context, process_group


def _forward(layout: Layout, frozen: bool) -> Callable[..., Tensor]:
    def forward(
        ctx: Any,
        input_: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group,
        gradient_accumulation_fusion: bool = False,
        sizes: Sequence[int] | None = None,
    ) -> Tensor:
        options = LinearOptions(layout, parallel_context(group, sizes), gradient_accumulation_fusion)
        return save_and_forward(ctx, input_, weight, bias, options, frozen).out

    return staticmethod(forward)


class ColumnSeqParallelLinear(SavedLinear):
    """``F.linear(cat(every rank's input_), weight, bias)``, where ``weight`` is this rank's output features.

    With ``gradient_accumulation_fusion`` the weight's gradient is added to its ``main_grad``, if it has one.
    """

    forward = _forward(COLUMN, frozen=False)


class RowSeqParallelLinear(SavedLinear):
    """This rank's rows of ``sum over ranks of F.linear(input_, weight)``, plus ``bias``.

    The bias gradient covers this rank's tokens. The caller sums it over the group, as Megatron does.
    """

    forward = _forward(ROW, frozen=False)


class ColumnSeqParallelLinearWithFrozenWeight(ColumnSeqParallelLinear):
    """The column Function with no weight gradient. It saves no input and gathers nothing in backward."""

    forward = _forward(COLUMN, frozen=True)


class RowSeqParallelLinearWithFrozenWeight(RowSeqParallelLinear):
    """The row Function with no weight gradient. It saves no input and keeps no gathered gradient."""

    forward = _forward(ROW, frozen=True)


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
    if is_compiling():
        return _compiled(True, x, weight, bias, group, gradient_accumulation_fusion, sizes)
    function = ColumnSeqParallelLinear if weight.requires_grad else ColumnSeqParallelLinearWithFrozenWeight
    return function.apply(x, weight, bias, group, gradient_accumulation_fusion, sizes)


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
    if is_compiling():
        return _compiled(False, x, weight, bias, group, gradient_accumulation_fusion, sizes)
    function = RowSeqParallelLinear if weight.requires_grad else RowSeqParallelLinearWithFrozenWeight
    return function.apply(x, weight, bias, group, gradient_accumulation_fusion, sizes)


def _compiled(
    is_column: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    accumulate_main_grad: bool,
    sizes: Any,
) -> Tensor:
    if accumulate_main_grad and weight.requires_grad:  # a graph cannot add to main_grad, so it breaks here
        function = ColumnSeqParallelLinear if is_column else RowSeqParallelLinear
        return torch.compiler.disable(function.apply)(x, weight, bias, group, accumulate_main_grad, sizes)
    return compiled.linear(is_column, x, weight, bias, process_group(group), sizes)
