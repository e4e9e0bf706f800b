"""FP8 training written out in float64, with none of mc2's code or torch's casts."""

import math

import torch

FORMATS = {"e4m3": (3, -6, 448), "e5m2": (2, -14, 57344)}  # mantissa bits, least normal exponent, largest value


def rounded(x, name):
    """To the format, under the least power of two that makes the whole tensor fit."""
    bits, least, largest = FORMATS[name]
    x = x.detach().double().cpu()
    if not x.numel() or not x.any():
        return x
    scale = 2.0 ** math.ceil(math.log2(x.abs().max() / largest))
    step = scale * 2.0 ** ((x / scale).abs().log2().floor().clamp_min(least) - bits)
    return (x / step).round() * step


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = rounded(x, "e4m3"), rounded(weight, "e4m3")
        return ctx.operands[0] @ ctx.operands[1].t()

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.operands, rounded(grad, "e5m2")
        return grad @ weight, grad.flatten(0, -2).t() @ x.flatten(0, -2)
