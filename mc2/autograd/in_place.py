"""Adding a product in place. Plain autograd would copy the whole gradient, since the matrix is a view."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.autograd.first_order import Gradients, first_order_only
from mc2.backends.adding import add_matmul_


class Origin(NamedTuple):
    """The tensor that a transfer turned into ``x`` outside autograd, and how to send its gradient back."""

    tensor: Tensor
    moving_back: Callable[[Tensor], AbstractContextManager[Callable[[], Tensor]]]


def add_product_(out: Tensor, x: Tensor, weight: Tensor, scale: float, origin: Origin | None = None) -> Tensor:
    """``out += scale * F.linear(x, weight)``, for a contiguous ``out``.

    With an ``origin``, the gradient of ``x`` is sent there while that of ``weight`` is computed.
    """
    return _AddProduct.apply(out, x, weight, scale, *origin or (None, None))


class _AddProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, weight: Tensor, scale: float, _: Any, moving_back: Any) -> Tensor:
        ctx.mark_dirty(out)
        ctx.save_for_backward(x, weight)
        ctx.scale, ctx.moving_back = scale, moving_back
        add_matmul_(out.flatten(0, -2), x.flatten(0, -2), weight.t(), scale)
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weight), matrix = ctx.saved_tensors, grad.flatten(0, -2)
        grad_x = (matrix @ weight).mul_(ctx.scale).view(x.shape)

        def for_weight() -> Tensor:
            return (matrix.t() @ x.flatten(0, -2)).mul_(ctx.scale)

        if ctx.moving_back is None:
            return grad, grad_x, for_weight(), None, None, None
        with ctx.moving_back(grad_x) as wait:
            return grad, None, for_weight(), None, wait(), None
