"""The two linears as custom operators, which ``torch.compile`` keeps whole in its graphs. Eager calls skip them."""

import functools
import json
from typing import Any, Optional, Sequence  # noqa: UP035

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _resolve_process_group

from mc2.autograd import passes
from mc2.autograd.passes import COLUMN, ROW, LinearOptions
from mc2.core.call import ParallelContext
from mc2.core.config import Settings, turbo_config
from mc2.ops.operands import checked_operands

_Sizes = Optional[Sequence[int]]  # noqa: UP045  torch 2.6 infers an operator's schema only from typing's names


def linear(
    is_column: bool, x: Tensor, weight: Tensor, bias: Tensor | None, group: ProcessGroup, sizes: _Sizes
) -> Tensor:
    x, w = checked_operands(x, weight.t(), bias)
    keep = is_column and w.requires_grad and torch.is_grad_enabled() and not turbo_config.all_gather_recomputation
    # The settings enter the graph as text, so a change recompiles it and backward follows its forward.
    out, _ = _forward(
        x, w.t(), is_column, keep, group.group_name, turbo_config._as_text, None if sizes is None else [*sizes]
    )
    return out if bias is None else out + bias.to(out.dtype)


def _options(is_column: bool, group: Any, settings: str, sizes: _Sizes) -> LinearOptions:
    parallel = ParallelContext(_resolve_process_group(group), _parse(settings), None if sizes is None else tuple(sizes))
    return LinearOptions(COLUMN if is_column else ROW, parallel)


@functools.lru_cache(maxsize=16)
def _parse(settings: str) -> Settings:
    return Settings(**json.loads(settings))


@torch.library.custom_op("mc2::linear", mutates_args=())
def _forward(
    x: Tensor, weight: Tensor, is_column: bool, keep: bool, group: str, settings: str, sizes: _Sizes
) -> tuple[Tensor, Tensor]:
    """The output, and the gathered input or an empty tensor."""
    out, gathered, _ = passes.forward(x, weight.t(), None, _options(is_column, group, settings, sizes), (), keep)
    return out, _or_empty(gathered, x)


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """A custom operator cannot return None."""
    return like.new_empty(0) if tensor is None else tensor


@_forward.register_fake
def _forward_shapes(
    x: Tensor, weight: Tensor, is_column: bool, keep: bool, group: Any, settings: str, sizes: _Sizes
) -> tuple[Tensor, Tensor]:
    out = _result_like(x, weight.shape[0], is_column, group, sizes)
    return out, x.new_empty(out.shape[:-1].numel(), x.shape[-1]) if keep else x.new_empty(0)


def _result_like(x: Tensor, features: int, gathers: bool, name: Any, sizes: _Sizes) -> Tensor:
    group = _resolve_process_group(name)
    if sizes is None:
        length = x.shape[0] * group.size() if gathers else x.shape[0] // group.size()
    else:
        length = sum(sizes) if gathers else sizes[group.rank()]
    return x.new_empty(length, *x.shape[1:-1], features)


@torch.library.custom_op("mc2::linear_backward", mutates_args=())
def _backward(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, is_column: bool, group: str, settings: str, sizes: _Sizes
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and the weight, each empty if it is not needed."""
    for_input, for_weight, _ = passes.backward(grad, x, weight, _options(is_column, group, settings, sizes))
    return _or_empty(for_input, grad), _or_empty(for_weight, grad)


@_backward.register_fake
def _backward_shapes(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, is_column: bool, group: str, settings: str, sizes: _Sizes
) -> tuple[Tensor, Tensor]:
    return (
        grad.new_empty(0) if weight is None else _result_like(grad, weight.shape[1], not is_column, group, sizes),
        grad.new_empty(0) if x is None else grad.new_empty(grad.shape[-1], x.shape[-1]),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, ctx.is_column, keep, *ctx.where = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(
        output[1] if keep else x if weight.requires_grad else None, weight if x.requires_grad else None
    )


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_input, for_weight = _backward(grad, x, weight, ctx.is_column, *ctx.where)
    return None if weight is None else for_input, None if x is None else for_weight, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
