"""The two operations. ``x`` has the sequence on dimension 0 and features last."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2 import dispatch
from mc2.call import GATHER, SCATTER, Call, Meanwhile
from mc2.config import Settings, current_settings

_DTYPES = frozenset(
    (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64)
)


class Route(NamedTuple):
    """Where a call's transfers go and how. A backward pass takes the route of its forward."""

    group: ProcessGroup
    settings: Settings


def all_gather_matmul(x: Tensor, w: Tensor, group: ProcessGroup | None) -> Tensor:
    """``cat(every rank's x) @ w``, with the gather hidden behind the matmul. No autograd.

    ``x`` is ``[s, ..., k]``, ``w`` is ``[k, n]``, and the result is ``[W * s, ..., n]``.
    """
    x, w = operands(_detached(x), _detached(w))
    return gather_matmul(x, w, route_for(group))[0]


def matmul_reduce_scatter(x: Tensor, w: Tensor, group: ProcessGroup | None) -> Tensor:
    """This rank's rows of ``sum over ranks of x @ w``, with the scatter hidden behind the matmul. No autograd.

    ``x`` is ``[s, ..., k]``, ``w`` is ``[k, n]``, and the result is ``[s / W, ..., n]``.
    """
    x, w = operands(_detached(x), _detached(w))
    return matmul_scatter(x, w, route_for(group))


def gather_matmul(x: Tensor, w: Tensor, route: Route, keep_gathered: bool = False) -> tuple[Tensor, Tensor | None]:
    """The product, and on request the gathered input as a matrix."""
    group, settings = route
    world, matrix, (k, n) = group.size(), as_matrix(x), w.shape
    call = Call(GATHER, (matrix.shape[0],) * world, k, n, x.dtype, x.device, group, keep_gathered)
    out, gathered = dispatch.run(call, settings, matrix, w)
    return _shaped_like(x, out, x.shape[0] * world, n), gathered


def matmul_scatter(x: Tensor, w: Tensor, route: Route, meanwhile: Meanwhile = None) -> Tensor:
    group, settings = route
    world, length, matrix, (k, n) = group.size(), x.shape[0], as_matrix(x), w.shape
    if length % world:
        raise ValueError(
            f"mc2: the sequence length {length} (dimension 0) is not divisible by the group size {world}. "
            f"Pad the sequence to a multiple of {world}."
        )
    call = Call(SCATTER, (matrix.shape[0] // world,) * world, k, n, x.dtype, x.device, group, False, bool(meanwhile))
    return _shaped_like(x, dispatch.run(call, settings, matrix, w, meanwhile)[0], length // world, n)


def start_gather(x: Tensor, route: Route) -> Callable[[], Tensor]:
    """Begin to gather ``x``. The returned function waits, and gives every rank's rows as a matrix."""
    group, settings = route
    matrix = as_matrix(x)
    rows, k = matrix.shape
    call = Call(GATHER, (rows,) * group.size(), k, k, x.dtype, x.device, group, keep_gathered=True)
    return dispatch.start_all_gather(call, settings, matrix)


def as_matrix(x: Tensor) -> Tensor:
    return x.contiguous().flatten(0, -2)


def _shaped_like(x: Tensor, matrix: Tensor, length: int, n: int) -> Tensor:
    shape = list(x.shape)
    shape[0], shape[-1] = length, n
    # .data, because a view could not be changed in place once a Function has returned it.
    return matrix.view(*shape).data


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def route_for(group: ProcessGroup | None) -> Route:
    """None is the default group, as in torch.distributed."""
    if group is None:
        group = dist.group.WORLD
    if not isinstance(group, ProcessGroup):
        raise ValueError(
            f"mc2: group must be a process group that this rank belongs to, not {group!r}. "
            "Call torch.distributed.init_process_group first, and pass the tensor-parallel group."
        )
    return Route(group, current_settings())


def operands(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """``x`` and the ``[k, n]`` matrix ``w`` as autocast would pass them to a matmul, or an error."""
    device = x.device
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        x, w = (t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in (x, w))
    if x.dim() < 2 or w.dim() != 2 or x.shape[-1] != w.shape[0]:
        raise ValueError(
            f"mc2: cannot multiply an input of shape {tuple(x.shape)} by a matrix of shape {tuple(w.shape)}. "
            "The input must be [sequence, ..., k] and the matrix [k, n]; a layer's weight is its transpose, [n, k]."
        )
    if x.dtype != w.dtype or x.dtype not in _DTYPES:
        raise TypeError(
            f"mc2: the input is {x.dtype} and the weight is {w.dtype}. Cast both to one real dtype, or use autocast."
        )
    if w.device != device:
        raise ValueError(f"mc2: the input is on {device} and the weight is on {w.device}. Move both to one device.")
    return x, w
