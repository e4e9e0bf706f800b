"""Chunked collectives, which leave the routing to HCCL or NCCL.

    gather    link     | 0 | 1 | 2 | 3 |            scatter   compute  | 0 | 1 | 2 | 3 |
              compute      | 0 | 1 | 2 | 3 |                  link         | 0 | 1 | 2 | 3 |

Every buffer stays referenced until its ``wait()``, which on an accelerator orders the streams and does not block.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from mc2.backends.pieces import cut, multiply, rising_and_falling
from mc2.core import collectives
from mc2.core.call import BackendPlan, Meanwhile, SharedCall
from mc2.core.ranges import phase


class Gather:
    """One all-gather in flight."""

    def __init__(self, call: SharedCall, x: Tensor) -> None:
        self._x = x
        self._gathered = x.new_empty(len(call.shards) * x.shape[0], x.shape[1])
        with phase("send"):
            self._work = collectives.all_gather(self._gathered, x, call.group, async_op=True)

    def wait(self) -> Tensor:
        with phase("wait"):
            self._work.wait()
        return self._gathered


def all_gather_matmul(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    world, length = len(call.shards), x.shape[0]
    pieces = cut(length, [1] * min(plan.chunks, length))
    gathers = [Gather(call, x[piece]) for piece in pieces]
    if len(pieces) == 1:
        whole = gathers[0].wait()
        return multiply(whole, w), whole if call.keep_gathered else None

    out = w.new_empty(call.rows, call.n)
    gathered = x.new_empty(call.rows, call.k) if call.keep_gathered else None
    for piece in pieces:
        # One chunk holds a few rows of every rank, so its place in the result is strided.
        arrived = gathers.pop(0).wait()
        product = multiply(arrived, w)
        out.view(world, length, -1)[:, piece] = product.view(world, -1, call.n)
        if gathered is not None:
            gathered.view(world, length, -1)[:, piece] = arrived.view(world, -1, call.k)
    return out, gathered


def matmul_reduce_scatter(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    # Cutting the output's columns leaves the rows in rank order, so the input needs no reshuffling.
    in_flight = []
    for columns in cut(call.n, [1] * min(plan.chunks, call.n)):
        partial = multiply(x, w[:, columns])
        summed = x.new_empty(call.shards[0], partial.shape[1])
        with phase("send"):
            in_flight.append((collectives.reduce_scatter(summed, partial, call.group, async_op=True), summed, partial))
    if meanwhile:
        meanwhile()
    with phase("wait"):
        for work, _, _ in in_flight:
            work.wait()
    blocks = [summed for _, summed, _ in in_flight]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1, out=x.new_empty(call.shards[0], call.n))


def matmul_all_reduce(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> Tensor:
    out, count, works = x.new_empty(call.rows, call.n), min(plan.chunks, call.rows), []
    for rows in cut(call.rows, rising_and_falling(count)):
        partial = multiply(x[rows], w, out[rows])
        with phase("send"):
            works.append(dist.all_reduce(partial, group=call.group, async_op=True))
    with phase("wait"):
        for work in works:
            work.wait()
    return out
