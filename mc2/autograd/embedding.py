"""A vocabulary-parallel embedding: its lookup is the callback of a scatter, and its gradient that of a gather."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mc2.autograd.first_order import first_order_only
from mc2.backends.pieces import Piece
from mc2.core.call import GATHER, LOOKUP, SCATTER, ParallelContext
from mc2.ops import dispatch
from mc2.ops.operations import as_matrix, move, shaped, transfer_call


def embedding(
    ids: Tensor,
    weight: Tensor,
    first_id: int,
    parallel: ParallelContext,
    accumulate_main_grad: bool,
    added: Tensor | None = None,
) -> Tensor:
    """This rank's ``[s / W, ..., h]`` for the whole ``ids``, ``[s, ...]``. ``weight`` starts at row ``first_id``.

    ``added`` is ``[s, ..., h]`` on every rank, as learned positions are, and gets the whole gradient.
    """
    return _Embedding.apply(weight, added, ids, first_id, parallel, accumulate_main_grad)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        added: Tensor | None,
        ids: Tensor,
        first_id: int,
        parallel: ParallelContext,
        accumulate_main_grad: bool,
    ) -> Tensor:
        own = ids.flatten() - first_id
        # Another rank's token reads any row and is then blanked. On one row, backward's additions would queue up.
        rows, blank = own.remainder(len(weight)), ((own < 0) | (own >= len(weight)))[:, None]
        ctx.save_for_backward(rows, blank)
        ctx.parallel, ctx.shape = parallel, weight.shape
        ctx.accumulate_into = weight if accumulate_main_grad else None

        def produce(piece: Piece, out: Tensor) -> None:
            torch.index_select(weight.detach(), 0, piece.read(rows), out=out).masked_fill_(piece.read(blank), 0)

        shape = torch.Size((*ids.shape, weight.shape[1]))
        call, outer = transfer_call(SCATTER, LOOKUP, shape, weight, parallel)
        out = shaped(dispatch.reduce(call, parallel, produce), outer)
        return out if added is None else out.add_(added.narrow(0, parallel.group.rank() * len(out), len(out)))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, blank), main_grad = ctx.saved_tensors, getattr(ctx.accumulate_into, "main_grad", None)
        trains, keeps, *_ = ctx.needs_input_grad
        # A frequent token's sum needs more than 16 bits, and an fp32 copy of the table costs more than the gather.
        if not trains or (grad if main_grad is None else main_grad).itemsize < 4:
            whole, table = move(GATHER, grad, ctx.parallel, backward=True), None
            if trains:
                own = as_matrix(whole).masked_fill(blank, 0)
                table = torch.ops.aten.embedding_dense_backward(own, rows, ctx.shape[0], -1, False)
            return table, whole if keeps else None, None, None, None, None

        # Filled while the rows travel. Beside main_grad it stays zero, and lets a tied weight's other gradients in.
        dense = functools.cache(lambda: grad.new_zeros(ctx.shape))

        def consume(piece: Piece, arrived: Tensor, side_tensors: Sequence[Tensor]) -> None:
            zeros = dense()
            total = zeros if main_grad is None else main_grad
            total.index_add_(0, piece.read(rows), arrived.masked_fill(piece.read(blank), 0).to(total.dtype))

        call, outer = transfer_call(GATHER, LOOKUP, grad.shape, grad, ctx.parallel, is_backward=True)
        kept = dispatch.gather(call._replace(keep_gathered=keeps), ctx.parallel, as_matrix(grad), consume)
        return dense(), None if kept is None else shaped(kept, outer), None, None, None, None
