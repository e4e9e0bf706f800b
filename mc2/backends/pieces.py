"""Cutting rows into pieces, and multiplying one."""

import torch
from torch import Tensor

from mc2.ranges import phase


def cut(start: int, length: int, count: int) -> list[slice]:
    """``count`` nearly equal slices that cover ``length`` from ``start``. Some are empty if it is short."""
    return [slice(start + length * i // count, start + length * (i + 1) // count) for i in range(count)]


def multiply(x: Tensor, w: Tensor, out: Tensor) -> Tensor:
    # With out=, an autocast region around the call cannot change the dtype that the peers expect.
    with phase("matmul"):
        return torch.mm(x, w, out=out)
