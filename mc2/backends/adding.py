"""Adding a product to a matrix in place, in the way that moves the fewest bytes on its device."""

import torch
from torch import Tensor

from mc2.core import devices


def add_matmul_(total: Tensor, a: Tensor, b: Tensor, scale: float = 1) -> None:
    """``total += scale * a @ b``, all in one dtype."""
    if devices.is_npu(total.device):  # CANN's addmm goes through fp32 copies of the whole, with 3.5 times the traffic
        total += torch.mm(a, b if scale == 1 else b * scale, out=torch.empty_like(total))
    else:
        total.addmm_(a, b, alpha=scale)
