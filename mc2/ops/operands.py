"""Checks the arguments of an operation, so that bad input fails before anything is sent."""

import operator
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from mc2.core.call import ParallelContext
from mc2.core.config import current_settings
from mc2.core.errors import Mc2TypeError, Mc2ValueError

Group = ProcessGroup | DeviceMesh | None
"""A process group or a one-dimensional mesh. None is the default group, as in torch.distributed."""

_HCCL_DTYPES = frozenset((torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.int32, torch.int64))
_DTYPES = _HCCL_DTYPES | {torch.float64, torch.uint8}


def parallel_context(group: Group, sizes: Sequence[int] | None = None) -> ParallelContext:
    group = group if isinstance(group, ProcessGroup) else process_group(group)
    checked = None if sizes is None else _checked_sizes(sizes, group.size())
    return ParallelContext(group, current_settings(), checked, takes_sizes=True)


def process_group(group: Group) -> ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise Mc2ValueError(f"the mesh has {group.ndim} dimensions. Pass one of them, such as mesh['tp'].")
        return group.get_group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise Mc2ValueError(
            f"group must be a process group that this rank belongs to, not {group!r}. "
            "Call torch.distributed.init_process_group first, and pass the tensor-parallel group."
        )
    return group


def checked_operands(x: Tensor, w: Tensor, bias: Tensor | None = None, cast: bool = False) -> tuple[Tensor, Tensor]:
    """``x`` and the ``[k, n]`` matrix ``w`` as autocast would pass them to a matmul, or an error.

    With ``cast``, a precision will convert ``w``, so it may have any dtype.
    """
    device = x.device
    if w.device != device:
        raise Mc2ValueError(f"the input is on {device} and the weight is on {w.device}. Move both to one device.")
    # The first test saves reading device.type, which is slow.
    if autocasts := torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
        x, w = _autocast(x, device.type), w if cast else _autocast(w, device.type)
    if x.dim() < 2 or w.dim() != 2 or x.shape[-1] != w.shape[0]:
        raise Mc2ValueError(
            f"cannot multiply an input of shape {tuple(x.shape)} by a matrix of shape {tuple(w.shape)}. "
            "The input must be [sequence, ..., k] and the matrix [k, n]; a layer's weight is its transpose, [n, k]."
        )
    dtype = x.dtype
    if dtype not in _DTYPES or not (dtype.is_floating_point if cast else dtype == w.dtype):
        raise Mc2TypeError(
            f"the input is {dtype} and the weight is {w.dtype}. Cast both to one real dtype, or use autocast."
        )
    if dtype not in _HCCL_DTYPES and device.type == "npu":
        raise Mc2TypeError(f"HCCL cannot sum {dtype}. On an NPU, use float32, a 16-bit float or a signed integer.")
    if bias is not None:
        if bias.shape != w.shape[1:] or bias.device != device:
            raise Mc2ValueError(
                f"the bias has shape {tuple(bias.shape)} on {bias.device}. "
                f"Give it one value for each output feature: shape ({w.shape[1]},) on {device}."
            )
        if bias.dtype != dtype and not (autocasts or cast):
            raise Mc2TypeError(f"the bias is {bias.dtype} and the weight is {w.dtype}. Cast both to one dtype.")
    return x, w


def _autocast(tensor: Tensor, device_type: str) -> Tensor:
    casts = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device_type)) if casts else tensor


def _checked_sizes(sizes: Sequence[int], world: int) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, sizes))
    except TypeError:
        lengths = ()
    if len(lengths) != world or min(lengths) < 0:
        raise Mc2ValueError(f"sizes must list a whole length of 0 or more for each of {world} ranks, not {sizes!r}.")
    return lengths
