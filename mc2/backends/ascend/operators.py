"""The calls of torch_npu's fused operators. ``limits`` has admitted each call before it gets here."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mc2.backends import padding
from mc2.backends.ascend.limits import hccl_backend, uses_aiv, vendor
from mc2.core.call import ALL_REDUCE, GATHER, SharedCall
from mc2.core.eight_bit import Operand, Quantized


def run(call: SharedCall, x: Operand, w: Operand) -> tuple[Tensor, Tensor | None]:
    """The product, and the gathered input if the call keeps it."""
    op, world, is_uneven = call.op, len(call.shards), call.is_uneven
    padded = padding.pad if op == GATHER else padding.spread
    options: dict[str, Any] = {}
    if isinstance(x, Quantized) and isinstance(w, Quantized) and call.per_tensor:
        options = {"x1_scale": x.scale.view(1), "x2_scale": w.scale.view(1), "y_dtype": call.dtype}
        x, w = x.values, w.values
    if isinstance(x, Quantized):
        options["x1_scale"], x = padded(x.scale, call), x.values
    if isinstance(w, Quantized):
        options["x2_scale"], options["output_dtype"], w = w.scale.view(1, -1), call.dtype, w.values
    # The name is never cached: reinit_process_group replaces the communicator and keeps the group.
    communicator = hccl_backend(call.group).get_hccl_comm_name(dist.get_rank())
    x, w = _untransposed(padded(x, call) if is_uneven else x), _dense(call, w)
    if op == ALL_REDUCE:
        return vendor().npu_mm_all_reduce_base(x, w, communicator), None
    if is_aiv := uses_aiv(call.group):
        options["comm_mode"] = "aiv"
    shared = (x, w, communicator, world)
    if op != GATHER:
        if call.per_tensor:
            out, _ = vendor().npu_quant_mm_reduce_scatter(*shared, **options)
        else:
            out = vendor().npu_mm_reduce_scatter_base(*shared, **options)
        return padding.trim(out, call), None
    gather = vendor().npu_all_gather_quant_mm if call.per_tensor else vendor().npu_all_gather_base_mm
    # That mode must give its second output.
    out, gathered, *_ = gather(*shared, gather_output=call.keep_gathered or is_aiv, **options)
    return padding.squeeze(out, call), padding.squeeze(gathered, call) if call.keep_gathered else None


def _untransposed(x: Tensor) -> Tensor:
    # One row counts as contiguous even with the strides of a transpose.
    return x.view(-1).view(1, -1) if x.shape[0] == 1 else x


def _dense(call: SharedCall, w: Tensor) -> Tensor:
    """The operators read ``w`` as contiguous or as the transpose of that, and do not repair other strides."""
    return w if w.stride() in ((1, call.k), (call.n, 1)) else w.clone(memory_format=torch.contiguous_format)
