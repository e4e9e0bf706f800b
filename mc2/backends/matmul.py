"""The usual callback: a matmul for each piece, or else the vendor's operator for the whole."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mc2.backends import TRANSFERS, features, scaled
from mc2.backends.ascend import beside, operators
from mc2.backends.pieces import Piece
from mc2.core.call import GATHER, REFERENCE, BackendPlan, OverlappedWork, SharedCall
from mc2.core.eight_bit import Operand, Quantized, scaled_like, values_of
from mc2.core.ranges import phase


class Product(NamedTuple):
    out: Tensor
    gathered: Any  # the input, if the call keeps it: a tensor, or in backward perhaps Columns
    side_tensors: Sequence[Tensor]


def multiply(x: Operand, w: Operand, out: Tensor) -> Tensor:
    """``x @ w`` in the dtype of ``out``, which an autocast region around the call cannot change."""
    with phase("matmul"):
        if scaled.takes(x, w, out.dtype):
            return scaled.multiply(x, w, out)
        return torch.mm(x.to(out.dtype), w.to(out.dtype), out=out)


def run(
    call: SharedCall, plan: BackendPlan, x: Operand, w: Operand, side_tensors: Sequence[Tensor], work: OverlappedWork
) -> Product:
    """``x`` is a contiguous matrix, and ``w`` has any strides."""
    if plan.backend == "ascend":
        waits = [beside.start(call, side_tensor) for side_tensor in side_tensors]
        out, gathered = operators.run(call, x, w)
        return Product(out, gathered, [wait() for wait in waits])
    if plan.schedule == "features":
        a, b = x.to(call.dtype), w.to(call.dtype)
        if call.op == GATHER:
            return Product(*features.gather_matmul(call, plan, a, b, side_tensors))
        return Product(*features.matmul_scatter(call, plan, a, b, side_tensors, work))
    transfers = TRANSFERS[plan.backend]
    by_kernel = plan != REFERENCE and scaled.takes(x, w, call.dtype)
    matrix = scaled.laid_out(w) if by_kernel else w.to(call.dtype)
    if call.op != GATHER:
        whole = x if by_kernel else x.to(call.dtype)
        summed = transfers.reduce(
            call, plan, lambda piece, out: multiply(_read(piece, whole), matrix, out), side_tensors, work
        )
        return Product(summed.rows, None, summed.side_tensors)

    out = call.new_rows(call.rows)
    scales = [x.scale] if isinstance(x, Quantized) and not x.is_per_tensor else []

    def consume(piece: Piece, rows: Tensor, scale_rows: Sequence[Tensor]) -> None:
        operand = Quantized(rows, scale_rows[0]) if scales else scaled_like(x, rows)
        piece.write(out, lambda place: multiply(operand, matrix, place))

    return Product(out, *transfers.gather(call, plan, values_of(x), consume, side_tensors, scales))


def _read(piece: Piece, x: Operand) -> Operand:
    if isinstance(x, Quantized):
        return Quantized(piece.read(x.values), x.scale if x.is_per_tensor else piece.read(x.scale))
    return piece.read(x)
