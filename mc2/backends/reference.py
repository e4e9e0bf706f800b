"""The plain collective and one callback. It takes every call, and overlaps nothing."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from mc2.backends import padding
from mc2.backends.pieces import Consume, Moved, Produce, piece_of
from mc2.core import collectives
from mc2.core.call import GATHER, SCATTER, BackendPlan, OverlappedWork, SharedCall
from mc2.core.ranges import WAIT, phase


def gather(
    call: SharedCall,
    plan: BackendPlan,
    x: Tensor,
    consume: Consume,
    side_tensors: Sequence[Tensor],
    scales: Sequence[Tensor] = (),
) -> Moved:
    """Every rank's rows of the contiguous ``x``. They are returned only if ``call.keep_gathered``.

    The callback gets the ``scales`` too. The side tensors are only returned.
    """
    scales, rows = [move(call, each) for each in scales], move(call, x)
    consume(piece_of((0, call.rows)), rows, scales)
    return Moved(rows if call.keep_gathered else None, [move(call, side_tensor) for side_tensor in side_tensors])


def reduce(
    call: SharedCall, plan: BackendPlan, produce: Produce, side_tensors: Sequence[Tensor], work: OverlappedWork
) -> Moved:
    """The sum of what the ranks produce: this rank's rows in a scatter, and all rows in an all-reduce."""
    side_tensors = [move(call, side_tensor) for side_tensor in side_tensors]
    produce(piece_of((0, call.rows)), terms := call.new_rows(call.rows))
    out = move(call, terms, may_overwrite=True)
    if work:
        work()
    return Moved(out, side_tensors)


def move(call: SharedCall, x: Tensor, may_overwrite: bool = False) -> Tensor:
    """The call's transfer of a whole matrix."""
    with phase(WAIT):
        return start(call, x, async_op=False, may_overwrite=may_overwrite)()


def start(call: SharedCall, x: Tensor, async_op: bool, may_overwrite: bool = False) -> Callable[[], Tensor]:
    """The same, as the function that gives the result. With ``async_op`` the transfer is in flight until then."""
    work = None
    if call.op == GATHER:
        sent = padding.pad(collectives.movable(x), call)
        out = sent.new_empty(len(call.shards) * max(call.shards), x.shape[1])
        if out.numel():
            work = collectives.all_gather(out, sent, call.group, async_op)
    elif call.op == SCATTER:
        sent, out = padding.spread(x, call), x.new_empty(max(call.shards), x.shape[1])
        if x.numel():
            work = collectives.reduce_scatter(out, sent, call.group, async_op)
    else:
        out = x if may_overwrite else x.clone()
        if x.numel():
            work = dist.all_reduce(out, group=call.group, async_op=async_op)

    def wait() -> Tensor:
        if work is not None:
            with phase(WAIT):
                work.wait()
        if call.op == GATHER:
            return padding.squeeze(out, call).view(x.dtype)
        return padding.trim(out, call) if call.op == SCATTER else out

    return wait
