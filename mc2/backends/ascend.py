"""torch_npu's fused operators, and the limits that the vendor documents for them (docs/ascend.md)."""

import functools
import inspect
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2 import collectives
from mc2.backends import padding
from mc2.call import ALL_REDUCE, GATHER, Call, Meanwhile, Plan, dtype_name
from mc2.eight_bit import Quantized

LEAST_K, _MOST_K = 256, 65534
# An estimate of what the operators gain over sending the uneven shards directly.
_MOST_PADDED = 1.25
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
    family, world = _FAMILY_OF_SOC.get(soc), len(call.shards)
    if family is None:
        return f"SoC version {soc} has no fused operators"
    if call.dtype not in _DTYPES:
        return f"the operators take float16 or bfloat16, not {dtype_name(call.dtype)}"
    if world not in family.group_sizes:
        return f"the operators take a group size in {family.group_sizes} on {family.name}, not {world}"
    longest = max(call.shards)
    if 0 in (longest, call.k, call.n):
        return "the operators take no empty input"
    if call.op == ALL_REDUCE and not (family is _A2 and call.is_prefill):
        return "the all-reduce operator is documented only for the prefill of inference on Atlas A2"
    if call.k > _MOST_K or (call.k < LEAST_K and call.op != ALL_REDUCE):
        return f"the operators take 256 <= k < 65535, not k = {call.k}"
    if longest * world > _MOST_PADDED * sum(call.shards):
        return "padding the shards to the longest would add over a quarter"
    limit = family.gather_bytes if call.op == GATHER else family.scatter_bytes
    if longest * world * call.row_bytes > limit:
        return f"the operator moves at most {limit / 1e9:.1f} GB on {family.name}"
    if call.quantized and (reason := _eight_bit_refusal(call, family)):
        return reason
    if call.has_meanwhile:
        # This also keeps an operator from sharing its communicator with the gather that is in flight.
        return "the weight gradient's matmul hides this transfer"
    if family.one_communicator and not _claim_communicator(call):
        return f"{family.name} fuses on one communicator only, and another group has it"
    return None


def _eight_bit_refusal(call: Call, family: Family) -> str | None:
    if call.quantized != torch.int8:
        return "the FP8 operators document no scale for each token and channel"
    if family is _950 or len(call.shards) > 8:
        return "the operators take int8 only on Atlas A2 and A3, with up to 8 ranks"
    if not _takes_scales(_torch_npu().npu_all_gather_base_mm):
        return "this torch_npu's operators take no int8; it came with release 7.2.0"
    return None


@functools.lru_cache(maxsize=1)
def _takes_scales(operator: Any) -> bool:
    """torch_npu exports an operator itself in some releases, and a wrapper of it in others."""
    registered = operator if hasattr(operator, "default") else getattr(torch.ops.npu, "npu_all_gather_base_mm", None)
    return "x1_scale" in str(registered.default._schema if registered else inspect.signature(operator))


def all_gather_matmul(call: Call, plan: Plan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    out, gathered = _gather(call, x, w, gather_output=call.keep_gathered)
    return out, padding.squeeze(gathered, call) if call.keep_gathered else None


def matmul_reduce_scatter(call: Call, plan: Plan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    return _scatter(call, x, w)


def matmul_all_reduce(call: Call, plan: Plan, x: Tensor, w: Tensor) -> Tensor:
    return _torch_npu().npu_mm_all_reduce_base(_untransposed(x), _dense(call, w), _communicator_name(call.group))


def multiply_int8(call: Call, x: Quantized, w: Quantized) -> Tensor:
    """The gather or the scatter. Only the ``aiv`` mode takes int8, and in it the gather must give its second output."""
    options = {"x2_scale": w.scale.view(1, -1), "output_dtype": call.dtype, "comm_mode": "aiv"}
    if call.op == GATHER:
        return _gather(call, x.values, w.values, x1_scale=padding.pad(x.scale, call), gather_output=True, **options)[0]
    return _scatter(call, x.values, w.values, x1_scale=padding.spread(x.scale, call), **options)


def _gather(call: Call, x: Tensor, w: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    out, gathered = _torch_npu().npu_all_gather_base_mm(
        _untransposed(padding.pad(x, call)),
        _dense(call, w),
        _communicator_name(call.group),
        len(call.shards),
        **options,
    )
    return padding.squeeze(out, call), gathered


def _scatter(call: Call, x: Tensor, w: Tensor, **options: Any) -> Tensor:
    out = _torch_npu().npu_mm_reduce_scatter_base(
        padding.spread(x, call), _dense(call, w), _communicator_name(call.group), len(call.shards), **options
    )
    return padding.trim(out, call)


def _untransposed(x: Tensor) -> Tensor:
    # One row counts as contiguous even with the strides of a transpose.
    return x.view(-1).view(1, -1) if x.shape[0] == 1 else x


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
