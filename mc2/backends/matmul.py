"""The usual step: a matmul for each piece, or else the vendor's operator for the whole."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mc2.backends import TRANSFERS, ascend, reference
from mc2.backends.pieces import Piece
from mc2.core.call import GATHER, BackendPlan, OverlappedWork, SharedCall
from mc2.core.eight_bit import Operand, Quantized
from mc2.core.ranges import phase


class Product(NamedTuple):
    out: Tensor
    gathered: Tensor | None  # the input, if the call keeps it
    riders: Sequence[Tensor]


def multiply(x: Operand, w: Operand, out: Tensor) -> Tensor:
    """``x @ w`` in the dtype of ``out``, which an autocast region around the call cannot change."""
    with phase("matmul"):
        return torch.mm(x.to(out.dtype), w.to(out.dtype), out=out)


def run(
    call: SharedCall, plan: BackendPlan, x: Operand, w: Operand, riders: Sequence[Tensor], work: OverlappedWork
) -> Product:
    """``x`` is a contiguous matrix, and ``w`` has any strides."""
    if plan.backend == "ascend":
        # The riders have arrived before the operator starts, so it never shares its communicator.
        riders = riders and [reference.move(call, rider) for rider in riders]
        return Product(*ascend.run(call, x, w), riders)
    transfers, matrix = TRANSFERS[plan.backend], w.to(call.dtype)
    if call.op != GATHER:
        whole = x.to(call.dtype)
        summed = transfers.reduce(call, plan, lambda piece, out: multiply(piece.read(whole), matrix, out), riders, work)
        assert summed.rows is not None
        return Product(summed.rows, None, summed.riders)

    out = call.new_rows(call.rows)
    values, *scales = x if isinstance(x, Quantized) else (x,)

    def consume(piece: Piece, rows: Tensor, rider_rows: Sequence[Tensor]) -> None:
        operand = Quantized(rows, rider_rows[0]) if scales else rows
        piece.write(out, lambda place: multiply(operand, matrix, place))

    moved = transfers.gather(call, plan, values, consume, [*scales, *riders])
    return Product(out, moved.rows, moved.riders[len(scales) :])
