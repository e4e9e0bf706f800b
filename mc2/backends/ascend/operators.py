"""The calls of torch_npu's fused operators. ``limits`` has accepted each call before it gets here."""

from typing import Any

import torch
from torch import Tensor

from mc2.backends import padding
from mc2.backends.ascend.limits import agreements, hccl_backend, vendor
from mc2.core.call import ALL_REDUCE, GATHER, SharedCall
from mc2.core.eight_bit import Operand, Quantized


def _all_gather_matmul(call: SharedCall, x: Tensor, w: Tensor, hcom: str, options: dict[str, Any]) -> Any:
    keep = call.keep_gathered or "comm_mode" in options  # the aiv mode must give its second output
    return vendor().npu_all_gather_base_mm(x, w, hcom, len(call.shards), gather_output=keep, **options)


def _all_gather_matmul_fp8(call: SharedCall, x: Tensor, w: Tensor, hcom: str, options: dict[str, Any]) -> Any:
    keep = call.keep_gathered
    return vendor().npu_all_gather_quant_mm(x, w, hcom, len(call.shards), gather_output=keep, **options)[:2]


def _matmul_reduce_scatter(call: SharedCall, x: Tensor, w: Tensor, hcom: str, options: dict[str, Any]) -> Tensor:
    return vendor().npu_mm_reduce_scatter_base(x, w, hcom, len(call.shards), **options)


def _matmul_reduce_scatter_fp8(call: SharedCall, x: Tensor, w: Tensor, hcom: str, options: dict[str, Any]) -> Tensor:
    return vendor().npu_quant_mm_reduce_scatter(x, w, hcom, len(call.shards), **options)[0]


def _matmul_all_reduce(x: Tensor, w: Tensor, hcom: str) -> Tensor:
    return vendor().npu_mm_all_reduce_base(x, w, hcom)


def run(call: SharedCall, x: Operand, w: Operand) -> tuple[Tensor, Tensor | None]:
    """The product, and the gathered input if the call keeps it."""
    op, agreement, is_uneven = call.op, agreements[call.group], call.is_uneven
    pad = padding.pad if op == GATHER else padding.spread
    options: dict[str, Any] = {"comm_mode": "aiv"} if agreement.uses_aiv else {}
    if isinstance(x, Quantized):
        options["x1_scale"], x = x.scale.view(1) if call.per_tensor else pad(x.scale, call), x.values
    if isinstance(w, Quantized) and call.per_tensor:
        options["x2_scale"], options["y_dtype"], w = w.scale.view(1), call.dtype, w.values
    elif isinstance(w, Quantized):
        options["x2_scale"], options["output_dtype"], w = w.scale.view(1, -1), call.dtype, w.values
    x = pad(x, call) if is_uneven else x
    if x.shape[0] == 1:  # one row counts as contiguous even with the strides of a transpose
        x = x.view(-1).view(1, -1)
    if w.stride() not in ((1, call.k), (call.n, 1)):  # the operators read it as contiguous, or as the transpose of that
        w = w.clone(memory_format=torch.contiguous_format)
    # The communicator's name is never cached: reinit_process_group replaces the communicator and keeps the group.
    hcom = hccl_backend(call.group).get_hccl_comm_name(agreement.global_rank)
    if op == ALL_REDUCE:
        return _matmul_all_reduce(x, w, hcom), None
    if op == GATHER:
        out, rows = (_all_gather_matmul_fp8 if call.per_tensor else _all_gather_matmul)(call, x, w, hcom, options)
        out = padding.squeeze(out, call) if is_uneven else out
        return out, padding.squeeze(rows, call) if call.keep_gathered else None
    out = (_matmul_reduce_scatter_fp8 if call.per_tensor else _matmul_reduce_scatter)(call, x, w, hcom, options)
    return padding.trim(out, call) if is_uneven else out, None
