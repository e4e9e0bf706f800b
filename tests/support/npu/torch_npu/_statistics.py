"""torch.histc as on an NPU, by the manual of aclnnHistc in CANN's ops-math."""

import torch

from ._rules import is_on_cpu, require

_DTYPES = (torch.float16, torch.float32, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def histc(tensor, bins=100, min=0, max=0, _real=torch.histc):
    """aclnnHistc also counts integers, which the CPU's does not, but no bfloat16. The counts have the input's dtype."""
    if is_on_cpu(tensor):
        return _real(tensor, bins, min, max)
    require(tensor.dtype in _DTYPES, "histc's dtype")
    require(bins > 0 and min <= max and tensor.dim() <= 8, "histc's bins, range and dimensions")
    return _real(tensor.double(), bins, min, max).to(tensor.dtype)
