"""Weight gradients, and adding them to Megatron's ``main_grad``."""

import sys
from typing import Any

import torch
from torch import Tensor

from mc2.backends import scaled
from mc2.backends.adding import add_matmul_
from mc2.backends.pieces import Columns
from mc2.core.eight_bit import Operand, values_of
from mc2.core.ranges import phase

EXTENSION = "fused_weight_gradient_mlp_cuda"
"""Apex's module of accumulating matmuls. Megatron imports it if it can; MindSpeed supplies one for NPUs."""


def weight_gradient(x: Operand, grad: Operand | Columns, accumulate_into: Any, dtype: torch.dtype) -> Tensor | None:
    """``grad.T @ x`` for autograd, unless it can go straight into ``accumulate_into.main_grad``."""
    with phase("weight_grad"):
        main_grad = getattr(accumulate_into, "main_grad", None)
        if isinstance(grad, Columns):  # each block gives some rows of the gradient
            x, widths = x.to(dtype), [block.shape[1] for block in grad]
            whole = x.new_empty(sum(widths), x.shape[1]) if main_grad is None else main_grad
            for block, rows in zip(grad, whole.split(widths), strict=True):
                torch.mm(block.t(), x, out=rows) if main_grad is None else _accumulate_fastest(x, block, rows)
            if main_grad is None:
                return whole
        elif scaled.takes(transposed := grad.t(), x, dtype):
            precise = dtype if main_grad is None else main_grad.dtype  # a sum over tokens can overflow fp16
            product = scaled.multiply(transposed, x, values_of(x).new_empty(grad.shape[1], x.shape[1], dtype=precise))
            if main_grad is None:
                return product
            main_grad.add_(product)
        elif main_grad is None:
            return transposed.to(dtype).mm(x.to(dtype))
        elif x.shape.numel() and grad.shape.numel():
            _accumulate_fastest(x.to(dtype), grad.to(dtype), main_grad)
        return added_to_main_grad(accumulate_into)


def added_to_main_grad(weight: Tensor) -> Tensor | None:
    """What to give autograd for a weight whose gradient is already in its ``main_grad``."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    # Megatron's DDP starts its reduction from a hook that runs only if autograd is given a gradient.
    # It reads that gradient only for a weight that something else uses too, which has zero_out_wgrad.
    weight.grad_added_to_main_grad = True
    return (torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like)(weight)


def accumulate(x: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """``main_grad += grad_output.T @ x`` on any device, with the arguments of Apex's kernels."""
    if main_grad.dtype == x.dtype:
        add_matmul_(main_grad, grad_output.t(), x)
    else:
        main_grad.add_(grad_output.t().mm(x))


def _accumulate_fastest(x: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    extension = sys.modules.get(EXTENSION)
    # Only a 16-bit product gains from the kernels: they add it to an fp32 buffer without rounding it first.
    if extension is not None and x.dtype.itemsize == 2 and main_grad.dtype == torch.float32:
        extension.wgrad_gemm_accum_fp32(x, grad_output, main_grad)
    else:
        accumulate(x, grad_output, main_grad)
