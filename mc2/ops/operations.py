"""The operations. ``x`` has the sequence on dimension 0 and features last."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from mc2.core.call import ALL_REDUCE, GATHER, SCATTER, Meanwhile, SharedCall
from mc2.core.config import Settings, current_settings
from mc2.core.eight_bit import Quantized
from mc2.ops import dispatch

Group = ProcessGroup | DeviceMesh | None
"""A process group or a one-dimensional mesh. None is the default group, as in torch.distributed."""

_DTYPES = frozenset(
    (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64)
)


class ParallelContext(NamedTuple):
    """Where a call's transfers go and how. A backward pass takes the route of its forward."""

    group: ProcessGroup
    settings: Settings
    sizes: tuple[int, ...] | None = None


def all_gather_matmul(x: Tensor, w: Tensor, group: Group, *, sizes: Sequence[int] | None = None) -> Tensor:
    """``cat(every rank's x) @ w``, with the gather hidden behind the matmul. No autograd.

    ``x`` is ``[s, ..., k]``, ``w`` is ``[k, n]``, and the result is ``[W * s, ..., n]``. If the ranks' lengths differ,
    ``sizes`` lists them all, alike on every rank.
    """
    x, w = operands(_detached(x), _detached(w))
    return gather_matmul(x, w, route_for(group, sizes))[0]


def matmul_reduce_scatter(x: Tensor, w: Tensor, group: Group, *, sizes: Sequence[int] | None = None) -> Tensor:
    """This rank's rows of ``sum over ranks of x @ w``, with the scatter hidden behind the matmul. No autograd.

    ``x`` is ``[s, ..., k]``, ``w`` is ``[k, n]``, and the result is ``[s / W, ..., n]``, or ``sizes[rank]`` long.
    """
    x, w = operands(_detached(x), _detached(w))
    return matmul_scatter(x, w, route_for(group, sizes))


def matmul_all_reduce(x: Tensor, w: Tensor, group: Group) -> Tensor:
    """``sum over ranks of x @ w``, with the all-reduce hidden behind the matmul. No autograd.

    Every rank gets the same bits.
    Under ``no_grad`` or ``inference_mode`` it counts as inference, which the vendor's operator requires.
    """
    x, w = operands(_detached(x), _detached(w))
    return matmul_sum(x, w, route_for(group), inference=not torch.is_grad_enabled())


def gather_matmul(
    x: Tensor, w: Tensor | Quantized, route: ParallelContext, keep_gathered: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The product, and on request the gathered input as a matrix."""
    group, settings, sizes = route
    matrix, (k, n) = as_matrix(x), w.shape
    shards = _gathered_shards(x, matrix, route)
    call = SharedCall(GATHER, shards, k, n, x.dtype, x.device, group, _kind(w), keep_gathered)
    out, gathered = dispatch.run(call, settings, matrix, w)
    return shaped_like(x, out, sum(sizes) if sizes else x.shape[0] * len(shards)), gathered


def matmul_scatter(x: Tensor, w: Tensor | Quantized, route: ParallelContext, meanwhile: Meanwhile = None) -> Tensor:
    group, settings, sizes = route
    world, length, matrix, (k, n) = group.size(), x.shape[0], as_matrix(x), w.shape
    if sizes is None and length % world:
        raise ValueError(
            f"mc2: the sequence length {length} (dimension 0) is not divisible by the group size {world}. "
            f"Pad the sequence to a multiple of {world}, or pass sizes=."
        )
    if sizes is not None and sum(sizes) != length:
        raise ValueError(f"mc2: sizes={list(sizes)} adds up to {sum(sizes)}, but dimension 0 of the input is {length}.")
    shards = _in_rows(sizes, x) if sizes else (matrix.shape[0] // world,) * world
    call = SharedCall(SCATTER, shards, k, n, x.dtype, x.device, group, _kind(w), False, meanwhile is not None)
    out, _ = dispatch.run(call, settings, matrix, w, meanwhile)
    return shaped_like(x, out, sizes[group.rank()] if sizes else length // world)


def matmul_sum(x: Tensor, w: Tensor, route: ParallelContext, inference: bool = False) -> Tensor:
    matrix, (k, n) = as_matrix(x), w.shape
    shards = (matrix.shape[0],) * route.group.size()
    call = SharedCall(ALL_REDUCE, shards, k, n, x.dtype, x.device, route.group, is_prefill=inference and x.shape[0] > 1)
    return shaped_like(x, dispatch.run(call, route.settings, matrix, w)[0], x.shape[0])


def start_gather(x: Tensor, route: ParallelContext) -> Callable[[], Tensor]:
    """Begin to gather ``x``. The returned function waits, and gives every rank's rows as a matrix."""
    matrix, k = as_matrix(x), x.shape[-1]
    call = SharedCall(
        GATHER, _gathered_shards(x, matrix, route), k, k, x.dtype, x.device, route.group, keep_gathered=True
    )
    return dispatch.start_all_gather(call, route.settings, matrix)


def as_matrix(x: Tensor) -> Tensor:
    return x.contiguous().flatten(0, -2)


def shaped_like(x: Tensor, matrix: Tensor, length: int) -> Tensor:
    shape = list(x.shape)
    shape[0], shape[-1] = length, matrix.shape[1]
    # .data, because a view could not be changed in place once a Function has returned it.
    return matrix.view(*shape).data


def route_for(group: Group, sizes: Sequence[int] | None = None) -> ParallelContext:
    group = group if isinstance(group, ProcessGroup) else process_group(group)
    return ParallelContext(group, current_settings(), None if sizes is None else _checked_sizes(sizes, group.size()))


def process_group(group: Group) -> ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"mc2: the mesh has {group.ndim} dimensions. Pass one of them, such as mesh['tp'].")
        return group.get_group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError(
            f"mc2: group must be a process group that this rank belongs to, not {group!r}. "
            "Call torch.distributed.init_process_group first, and pass the tensor-parallel group."
        )
    return group


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would pass it to a matmul."""
    device_type = tensor.device.type
    if torch.is_autocast_enabled(device_type) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def operands(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """``x`` and the ``[k, n]`` matrix ``w``, ready to multiply, or an error."""
    device = x.device
    if w.device != device:
        raise ValueError(f"mc2: the input is on {device} and the weight is on {w.device}. Move both to one device.")
    if torch.is_autocast_enabled(device.type):
        x, w = autocast(x), autocast(w)
    if x.dim() < 2 or w.dim() != 2 or x.shape[-1] != w.shape[0]:
        raise ValueError(
            f"mc2: cannot multiply an input of shape {tuple(x.shape)} by a matrix of shape {tuple(w.shape)}. "
            "The input must be [sequence, ..., k] and the matrix [k, n]; a layer's weight is its transpose, [n, k]."
        )
    if x.dtype != w.dtype or x.dtype not in _DTYPES:
        raise TypeError(
            f"mc2: the input is {x.dtype} and the weight is {w.dtype}. Cast both to one real dtype, or use autocast."
        )
    return x, w


def check_bias(bias: Tensor, w: Tensor) -> None:
    if bias.shape != w.shape[1:] or bias.device != w.device:
        raise ValueError(
            f"mc2: the bias has shape {tuple(bias.shape)} on {bias.device}. "
            f"Give it one value for each output feature: shape ({w.shape[1]},) on {w.device}."
        )
    if bias.dtype != w.dtype and not torch.is_autocast_enabled(w.device.type):
        raise TypeError(f"mc2: the bias is {bias.dtype} and the weight is {w.dtype}. Cast both to one dtype.")


def _checked_sizes(sizes: Sequence[int], world: int) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, sizes))
    except TypeError:
        lengths = ()
    if len(lengths) != world or min(lengths) < 0:
        raise ValueError(f"mc2: sizes must list a whole length of 0 or more for each of {world} ranks, not {sizes!r}.")
    return lengths


def _gathered_shards(x: Tensor, matrix: Tensor, route: ParallelContext) -> tuple[int, ...]:
    group, _, sizes = route
    if sizes is None:
        return (matrix.shape[0],) * group.size()
    if sizes[group.rank()] != x.shape[0]:
        raise ValueError(
            f"mc2: sizes={list(sizes)} gives rank {group.rank()} a length of {sizes[group.rank()]}, "
            f"but dimension 0 of its input is {x.shape[0]}."
        )
    return _in_rows(sizes, x)


def _in_rows(sizes: tuple[int, ...], x: Tensor) -> tuple[int, ...]:
    rows_per_position = math.prod(x.shape[1:-1])
    return tuple(size * rows_per_position for size in sizes)


def _kind(w: Tensor | Quantized) -> torch.dtype | None:
    return w.values.dtype if type(w) is Quantized else None


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
