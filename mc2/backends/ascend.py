"""torch_npu's fused operators, and the limits that the vendor documents for them (docs/ascend.md)."""

import functools
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2 import collectives
from mc2.call import GATHER, Call, Meanwhile, Plan, dtype_name

K_RANGE = range(256, 65535)
_DTYPES = (torch.float16, torch.bfloat16)
_UNLIMITED = float("inf")


class Family(NamedTuple):
    name: str
    group_sizes: tuple[int, ...]
    one_communicator: bool = False
    gather_bytes: float = _UNLIMITED  # of the gathered input
    scatter_bytes: float = _UNLIMITED  # of the product before it is scattered


# The vendor gives both volumes as approximate, so each is read in decimal units, the lower reading.
_A2 = Family("Atlas A2", (2, 4, 8), one_communicator=True)
_A3 = Family("Atlas A3", (2, 4, 8, 16, 32), scatter_bytes=16 * 256e6)
_950 = Family("Ascend 950", (2, 4, 8, 16, 32), gather_bytes=63 * 256e6, scatter_bytes=16 * 256e6)
_FAMILY_OF_SOC = {**dict.fromkeys(range(220, 226), _A2), **dict.fromkeys(range(250, 257), _A3), 260: _950}

_owns_communicator: weakref.WeakKeyDictionary[ProcessGroup, bool] = weakref.WeakKeyDictionary()


def refusal(call: Call) -> str | None:
    soc = _torch_npu().npu.get_soc_version()
    family = _FAMILY_OF_SOC.get(soc)
    if family is None:
        return f"SoC version {soc} has no fused operators"
    if call.dtype not in _DTYPES:
        return f"the operators take float16 or bfloat16, not {dtype_name(call.dtype)}"
    if len(call.shards) not in family.group_sizes:
        return f"the operators take a group size in {family.group_sizes} on {family.name}, not {len(call.shards)}"
    if call.k not in K_RANGE:
        return f"the operators take 256 <= k < 65535, not k = {call.k}"
    rows = call.rows
    if rows == 0 or call.n == 0:
        return "the operators take no empty input"
    limit = family.gather_bytes if call.op == GATHER else family.scatter_bytes
    if rows * call.row_bytes > limit:
        return f"the operator moves at most {limit / 1e9:.1f} GB on {family.name}"
    if call.has_meanwhile:
        # This also keeps an operator from sharing its communicator with the gather that is in flight.
        return "the weight gradient's matmul hides this transfer"
    if family.one_communicator and not _claim_communicator(call):
        return f"{family.name} fuses on one communicator only, and another group has it"
    return None


def all_gather_matmul(call: Call, plan: Plan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    if x.shape[0] == 1:
        x = x.view(-1).view(1, -1)  # one row counts as contiguous even with the strides of a transpose
    out, gathered = _torch_npu().npu_all_gather_base_mm(
        x, _dense(call, w), _communicator_name(call.group), len(call.shards), gather_output=call.keep_gathered
    )
    return out, gathered if call.keep_gathered else None


def matmul_reduce_scatter(call: Call, plan: Plan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    return _torch_npu().npu_mm_reduce_scatter_base(x, _dense(call, w), _communicator_name(call.group), len(call.shards))


def _torch_npu() -> Any:
    try:
        import torch_npu
    except ImportError as error:
        raise RuntimeError(
            f"mc2: the ascend backend needs torch_npu, which did not import ({error}). "
            "Install it beside CANN, or use backend='auto' (--mc2-backend auto)."
        ) from error
    return torch_npu


def _dense(call: Call, w: Tensor) -> Tensor:
    """The operators read ``w`` as contiguous or as the transpose of that, and do not repair other strides."""
    return w if w.stride() in ((1, call.k), (call.n, 1)) else w.clone(memory_format=torch.contiguous_format)


def _communicator_name(group: ProcessGroup) -> str:
    # Never cached: reinit_process_group replaces the communicator and keeps the group.
    backend: Any = group._get_backend(_npu_device())
    return backend.get_hccl_comm_name(dist.get_rank())


@functools.cache
def _npu_device() -> torch.device:
    # "npu" is torch_npu's name for this device type. The generic name needs no registration.
    return torch.device(torch._C._get_privateuse1_backend_name())


def _claim_communicator(call: Call) -> bool:
    """The first group to ask keeps the operators until it is destroyed.

    Its members vote, once, because groups can overlap: one member may already belong to an owner that the others
    have never seen.
    """
    owns = _owns_communicator.get(call.group)
    if owns is None:
        free = not any(owner and _is_alive(group) for group, owner in _owns_communicator.items())
        owns = _owns_communicator[call.group] = all(collectives.share(free, call.group, call.device))
    return owns


def _is_alive(group: ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map
