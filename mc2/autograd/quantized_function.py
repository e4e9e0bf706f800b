"""The autograd Function of a layer with an eight-bit weight."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from mc2.autograd.functions import Gradients
from mc2.autograd.gradients import bias_gradient, column_gradients, row_gradients
from mc2.backends.pieces import multiply
from mc2.core.call import REFERENCE
from mc2.core.eight_bit import Quantized
from mc2.ops import operations as ops
from mc2.ops import reporting

Role = Literal["column", "row", "local"]
"""Whether the layer gathers, scatters, or leaves any transfer to its caller."""


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None, role: Role, group: ProcessGroup) -> Tensor:
    if x.dim() < 2 or x.shape[-1] != weight.shape[1] or not x.is_floating_point():
        raise ValueError(
            f"mc2: the layer takes floats of shape [sequence, ..., {weight.shape[1]}], not {x.dtype} {tuple(x.shape)}."
        )
    return _QuantizedLinear.apply(ops.autocast(x), *weight, bias, role, ops.route_for(group))


class _QuantizedLinear(torch.autograd.Function):
    """Backward passes straight through any rounding of the input, and uses the dequantized weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None, role: Role, route: ops.ParallelContext
    ) -> Tensor:
        ctx.save_for_backward(values, scale)
        ctx.role, ctx.route, w = role, route, Quantized(values, scale).t()
        if role == "column":
            out, _ = ops.gather_matmul(x, w, route)
        elif role == "row":
            out = ops.matmul_scatter(x, w, route)
        else:
            reporting.record_unfused(
                x, values, route.group.size(), "the layer is quantized and moves nothing", REFERENCE
            )
            out = ops.shaped_like(x, multiply(ops.as_matrix(x), w.to(x.dtype)), len(x))
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        grad_input = None
        if ctx.needs_input_grad[0]:
            weight = Quantized(*ctx.saved_tensors).to(grad_output.dtype)
            if ctx.role == "local":
                grad_input = grad_output @ weight
            else:
                gradients = column_gradients if ctx.role == "column" else row_gradients
                grad_input, _ = gradients(grad_output, None, weight, ctx.route)
        return grad_input, None, None, bias_gradient(grad_output) if ctx.needs_input_grad[3] else None, None, None
