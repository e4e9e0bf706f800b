"""Adding a product in place. Plain autograd would copy the whole gradient, since the matrix is a view."""

from typing import Any

import torch
from torch import Tensor

from mc2.autograd.first_order import first_order_only


def add_product_(out: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
    """``out += scale * F.linear(x, weight)``, for a contiguous ``out``."""
    return _AddProduct.apply(out, x.flatten(0, -2), weight, scale)


class _AddProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor, scale: float) -> Tensor:
        ctx.mark_dirty(out)
        ctx.save_for_backward(x, weight)
        ctx.scale = scale
        out.flatten(0, -2).addmm_(x, weight.t(), alpha=scale)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (x, weight), matrix = ctx.saved_tensors, grad.flatten(0, -2)
        return grad, (matrix @ weight).mul_(ctx.scale), (matrix.t() @ x).mul_(ctx.scale), None
