"""The ``features`` schedule: cut the matrix that travels by its columns, so that every piece holds all the tokens.

    gather    out  = x[:, 0] @ w[0]  +  x[:, 1] @ w[1]  + ...      each block of x is one all-gather
    scatter   out  = [x @ w[:, 0]  |  x @ w[:, 1]  | ...]          each block of the product is one reduce-scatter

The tokens stay in their order, so only a rank's own shard is ever copied. It needs a plain matmul, not a callback.
"""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from mc2.backends import pipelined, schedules
from mc2.backends.adding import add_matmul_
from mc2.backends.pieces import Columns, bounds
from mc2.core.call import BackendPlan, OverlappedWork, SharedCall
from mc2.core.ranges import phase


def gather_matmul(
    call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, side_tensors: Sequence[Tensor]
) -> tuple[Tensor, Columns | None, Sequence[Tensor]]:
    spans, out, kept = _spans(call, plan, call.k), call.new_rows(call.rows), []
    with schedules.exchange(call, plan) as exchange:
        blocks = chain((x[:, span].contiguous() for span in spans), side_tensors)
        next_arrival = pipelined.in_turn(call, (pipelined.start(call, exchange, block) for block in blocks))
        for span in spans:
            block = next_arrival()
            with phase("matmul"):
                if span.start == 0:
                    torch.mm(block, w[span], out=out)
                else:
                    add_matmul_(out, block, w[span])
            if call.keep_gathered:
                kept.append(block)
        return out, Columns(kept) if call.keep_gathered else None, [next_arrival() for _ in side_tensors]


def matmul_scatter(
    call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, side_tensors: Sequence[Tensor], work: OverlappedWork
) -> tuple[Tensor, None, Sequence[Tensor]]:
    spans, sums = _spans(call, plan, call.n), []
    with schedules.exchange(call, plan) as exchange:
        side_waits = [pipelined.start(call, exchange, side_tensor) for side_tensor in side_tensors]
        for span in spans:
            with phase("matmul"):
                terms = torch.mm(x, w[:, span], out=x.new_empty(call.rows, span.stop - span.start))
            sums.append(pipelined.start(call, exchange, terms))
        if work:
            work()
        side_tensors, out = [wait() for wait in side_waits], call.new_rows(call.shards[0])
        for span in spans:
            out[:, span].copy_(sums.pop(0)())
    return out, None, side_tensors


def _spans(call: SharedCall, plan: BackendPlan, width: int) -> list[slice]:
    return [slice(*span) for span in bounds(width, schedules.weights(call, plan))]
