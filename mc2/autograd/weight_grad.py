"""Weight gradients, and Megatron's gradient accumulation fusion."""

import sys

import torch
from torch import Tensor

from mc2.backends import scaled
from mc2.core.eight_bit import Operand, Quantized
from mc2.core.ranges import phase

EXTENSION = "fused_weight_gradient_mlp_cuda"
"""Apex's module of accumulating matmuls. Megatron imports it if it can; MindSpeed supplies one for NPUs."""


def weight_gradient(x: Operand, grad_output: Operand, fused_into: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """``grad_output.T @ x`` for autograd, unless it can go straight into ``fused_into.main_grad``."""
    with phase("weight_grad"):
        main_grad = getattr(fused_into, "main_grad", None)
        if isinstance(x, Quantized) and isinstance(grad_output, Quantized) and scaled.takes(grad_output.t(), x, dtype):
            precise = dtype if main_grad is None else main_grad.dtype  # a sum over tokens can overflow fp16
            product = x.scale.new_empty(grad_output.shape[1], x.shape[1], dtype=precise)
            scaled.multiply(grad_output.t(), x, product)
            if fused_into is None or main_grad is None:
                return product
            main_grad.add_(product)
            return added_to_main_grad(fused_into)
        x, grad_output = x.to(dtype), grad_output.to(dtype)
        if fused_into is None or main_grad is None:
            return grad_output.t().mm(x)
        if x.numel() and grad_output.numel():
            _accumulate_fastest(x, grad_output, main_grad)
        return added_to_main_grad(fused_into)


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
        main_grad.addmm_(grad_output.t(), x)
    else:
        main_grad.add_(grad_output.t().mm(x))


def _accumulate_fastest(x: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    extension = sys.modules.get(EXTENSION)
    # Only a 16-bit product gains from the kernels: they add it to an fp32 buffer without rounding it first.
    if extension is not None and x.dtype.itemsize == 2 and main_grad.dtype == torch.float32:
        extension.wgrad_gemm_accum_fp32(x, grad_output, main_grad)
    else:
        accumulate(x, grad_output, main_grad)
