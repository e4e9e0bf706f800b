"""The calls of torch_npu's fused operators. ``refusal`` has admitted each call before it gets here."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mc2.backends import padding
from mc2.backends.ascend_limits import hccl_backend, uses_aiv, vendor
from mc2.backends.ascend_limits import refusal as refusal
from mc2.core.call import GATHER, BackendPlan, Meanwhile, SharedCall
from mc2.core.eight_bit import Quantized


def all_gather_matmul(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    out, gathered = _gather(call, x, w, {})
    return out, padding.squeeze(gathered, call) if call.keep_gathered else None


def matmul_reduce_scatter(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    return _scatter(call, x, w, {})


def matmul_all_reduce(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> Tensor:
    return vendor().npu_mm_all_reduce_base(_untransposed(x), _dense(call, w), _communicator_name(call))


def multiply_int8(call: SharedCall, x: Quantized, w: Quantized) -> Tensor:
    """The gather or the scatter."""
    options = {"x2_scale": w.scale.view(1, -1), "output_dtype": call.dtype}
    if call.op == GATHER:
        return _gather(call, x.values, w.values, {"x1_scale": padding.pad(x.scale, call), **options})[0]
    return _scatter(call, x.values, w.values, {"x1_scale": padding.spread(x.scale, call), **options})


def _gather(call: SharedCall, x: Tensor, w: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    options["gather_output"] = call.keep_gathered
    if uses_aiv(call.group):
        options.update(comm_mode="aiv", gather_output=True)  # this mode must give its second output
    out, gathered = vendor().npu_all_gather_base_mm(
        _untransposed(padding.pad(x, call)), _dense(call, w), _communicator_name(call), len(call.shards), **options
    )
    return padding.squeeze(out, call), gathered


def _scatter(call: SharedCall, x: Tensor, w: Tensor, options: dict[str, Any]) -> Tensor:
    if uses_aiv(call.group):
        options["comm_mode"] = "aiv"
    out = vendor().npu_mm_reduce_scatter_base(
        padding.spread(x, call), _dense(call, w), _communicator_name(call), len(call.shards), **options
    )
    return padding.trim(out, call)


def _untransposed(x: Tensor) -> Tensor:
    # One row counts as contiguous even with the strides of a transpose.
    return x.view(-1).view(1, -1) if x.shape[0] == 1 else x


def _dense(call: SharedCall, w: Tensor) -> Tensor:
    """The operators read ``w`` as contiguous or as the transpose of that, and do not repair other strides."""
    return w if w.stride() in ((1, call.k), (call.n, 1)) else w.clone(memory_format=torch.contiguous_format)


def _communicator_name(call: SharedCall) -> str:
    # Never cached: reinit_process_group replaces the communicator and keeps the group.
    return hccl_backend(call.group).get_hccl_comm_name(dist.get_rank())
