"""The device's own kernels for eight bits. They transfer nothing, so each rank may choose for itself."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mc2.backends.ascend.limits import A2, A3, ASCEND_950, HALF_DTYPES, soc_family, vendor
from mc2.core import devices, eight_bit
from mc2.core.call import SharedCall
from mc2.core.eight_bit import Operand, Quantized
from mc2.core.errors import Mc2ValueError

_MOST_FEATURES = 65535
_ALIGNMENT = 16  # of a scaled matmul's inner size and columns on a GPU


def fp8_obstacle(device: torch.device) -> str | None:
    if devices.is_npu(device) and (family := soc_family()) is not ASCEND_950:
        return f"{family.name if family else 'this NPU'} cannot hold FP8, which needs an Ascend 950"
    return None


def require_fp8(device: torch.device) -> None:
    if obstacle := fp8_obstacle(device):
        raise Mc2ValueError(f"{obstacle}. Drop --mc2-precision fp8.")


def multiplies_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether FP8 saves arithmetic here, and not only bytes."""
    if devices.is_npu(device):
        return soc_family() is ASCEND_950 and dtype in HALF_DTYPES
    return _has_scaled_mm(device) and dtype != torch.float64


def saves_only_bytes(call: SharedCall) -> bool:
    return call.per_tensor and not multiplies_fp8(call.device, call.dtype)


def takes(x: Operand, w: Operand, dtype: torch.dtype) -> bool:
    """Whether ``multiply`` can give ``x @ w`` in this dtype."""
    if not (isinstance(x, Quantized) and isinstance(w, Quantized) and x.values.numel() and w.values.numel()):
        return False
    device = x.values.device
    if not devices.is_npu(device):
        return w.is_per_tensor and multiplies_fp8(device, dtype) and w.shape[1] % _ALIGNMENT == 0
    if max(_last_stored(x.values), _last_stored(w.values)) > _MOST_FEATURES:
        return False
    if w.is_per_tensor:
        return multiplies_fp8(device, dtype)
    return w.values.dtype == torch.int8 and dtype in HALF_DTYPES and soc_family() in (A2, A3)


def laid_out(w: Any) -> Quantized:
    """As the kernel reads it. Do this once for a matrix that multiplies several pieces."""
    if devices.is_npu(w.values.device) and w.values.is_contiguous():
        return w
    return Quantized(w.values.t().contiguous().t(), w.scale)


def multiply(x: Any, w: Any, out: Tensor) -> Tensor:
    """For operands that ``takes`` has accepted."""
    a, b = x.values, laid_out(w).values
    if devices.is_npu(out.device):
        scale, per_token = w.scale.reshape(-1), x.scale.reshape(-1)
        return out.copy_(vendor().npu_quant_matmul(a, b, scale, pertoken_scale=per_token, output_dtype=out.dtype))
    if missing := -len(b) % _ALIGNMENT:  # a weight gradient sums over any number of tokens
        a, b = (F.pad(m.view(torch.int8), (0, missing)).view(m.dtype) for m in (a, b.t()))
        b = b.t()
    return torch._scaled_mm(a.contiguous(), b, x.scale, w.scale, out_dtype=out.dtype, out=out)


def quantize_rows(x: Tensor, dtype: torch.dtype) -> Quantized:
    """``eight_bit.quantize_rows``, in one kernel where there is one."""
    has_kernel = dtype == torch.int8 and devices.is_npu(x.device) and soc_family() in (A2, A3)
    if has_kernel and x.dtype in HALF_DTYPES and x.numel():
        values, scale = vendor().npu_dynamic_quant(x)
        return Quantized(values, scale[:, None])
    return eight_bit.quantize_rows(x, dtype)


@functools.cache
def _has_scaled_mm(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def _last_stored(matrix: Tensor) -> int:
    return matrix.shape[matrix.is_contiguous()]
