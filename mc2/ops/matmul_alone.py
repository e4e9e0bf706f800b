"""A fused operator shows no waits. So a profile ends by timing its matmul alone, and takes the rest for waiting."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from mc2.backends import grouped, matmul
from mc2.core import fp8
from mc2.core.call import SharedCall
from mc2.core.collectives import movable
from mc2.core.eight_bit import Operand, Quantized
from mc2.ops.timeline import Line, now

_REPEATS = 5
_PATTERN = 4093  # a prime, so that rows differ


@torch.no_grad()
def milliseconds(line: Line) -> float | None:
    """For one call with the line's mean number of rows, or None if there is no memory to spare. It sends nothing."""
    try:
        multiply = _grouped_matmul(line) if line.expert_rows else _matmul(line)
        multiply()  # the first may compile a kernel
        start = now(line.call.device)
        for _ in range(_REPEATS):
            multiply()
        (end := now(line.call.device)).synchronize()
    except torch.OutOfMemoryError:
        return None
    return start.elapsed_time(end) / _REPEATS


def _matmul(line: Line) -> Callable[[], Tensor]:
    call, rows = line.call, round(line.rows / line.calls)
    weight_dtype = fp8.VALUES if call.per_tensor else call.quantized
    # A layer keeps its weight as [out, in], so forward reads it transposed.
    w = (
        _operand(call, call.k, call.n, weight_dtype, 1)
        if call.is_backward
        else _operand(call, call.n, call.k, weight_dtype).t()
    )
    return partial(matmul.multiply, _operand(call, rows, call.k, call.quantized), w, call.new_rows(rows))


def _grouped_matmul(line: Line) -> Callable[[], Tensor]:
    call, counts = line.call, [round(rows / line.calls) for rows in line.expert_rows]
    groups = grouped.Groups(counts, torch.tensor([*accumulate(counts)], device=call.device))
    matrices = [
        _operand(call, call.n, call.k).t() if call.is_backward else _operand(call, call.k, call.n) for _ in counts
    ]
    return partial(grouped.product, _operand(call, sum(counts), call.k), matrices, groups, call.dtype)


def _operand(
    call: SharedCall, rows: int, columns: int, eight_bit: torch.dtype | None = None, scaled_dim: int = 0
) -> Operand:
    """Zeros would draw less power, and can run faster. The job's own random numbers are left alone."""
    pattern = torch.randn(_PATTERN, generator=torch.Generator().manual_seed(0), device="cpu")
    pattern = (pattern * 16).to(eight_bit) if eight_bit else pattern.to(call.dtype)
    values = movable(pattern).to(call.device).repeat(rows * columns // _PATTERN + 1)[: rows * columns]
    values = values.view(pattern.dtype).view(rows, columns)
    if eight_bit is None:
        return values
    shape = () if call.per_tensor else (1, columns) if scaled_dim else (rows, 1)
    return Quantized(values, torch.full(shape, 1 / 16, dtype=torch.float32, device=call.device))
