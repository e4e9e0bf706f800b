"""Overlap on torch.distributed, for any device, dtype and group size. ``schedules.py`` has what a plan can vary.

    gather    link     |   0   |  1 | 2|                scatter   compute  |0 |  1 |   2   |  own rows  | sum
              compute  | own rows |   0   |  1 | 2|               link        |0 |  1 |   2   |

A round holds rows of every peer, so all links of a mesh are busy, and its callback runs once.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise

from torch import Tensor

from mc2.backends import schedules
from mc2.backends.exchange import Exchange, Wait
from mc2.backends.pieces import Consume, Moved, Piece, Produce, Round, bounds, piece_of, rounds_of
from mc2.core.call import ALL_REDUCE, GATHER, BackendPlan, OverlappedWork, SharedCall


def gather(
    call: SharedCall,
    plan: BackendPlan,
    x: Tensor,
    consume: Consume,
    side_tensors: Sequence[Tensor],
    scales: Sequence[Tensor] = (),
) -> Moved:
    rounds = schedules.rounds(call, plan, call.shards)
    kept = x.new_empty(call.rows, x.shape[1]) if call.keep_gathered else None
    with schedules.exchange(call, plan) as exchange:
        scale_waits = [start(call, exchange, each) for each in scales]
        pieces = (_start_gather(exchange, round_, x[round_.own], kept) for round_ in rounds)
        # The side tensors go last, where the last piece's callback hides them.
        next_arrival = in_turn(call, chain(pieces, (start(call, exchange, each) for each in side_tensors)))
        if not rounds[0].with_own:
            own = _own_piece(call.shards, call.group.rank())
            consume(own, x, scales)
            if kept is not None:
                own.copy(kept, x)
        scales = [wait() for wait in scale_waits]
        for round_ in rounds:
            consume(round_.piece, next_arrival(), [*map(round_.piece.read, scales)])
        return Moved(kept, [next_arrival() for _ in side_tensors])


def in_turn(call: SharedCall, transfers: Iterator[Wait]) -> Wait:
    """Gives each transfer's result in turn. Taking a transfer from the iterator starts it.

    On an accelerator only the next one is issued ahead of a result's use. Megatron asks for one hardware queue, where
    a kernel cannot start until all transfers that were issued before it have started.
    """
    started = deque(islice(transfers, None if call.device.type == "cpu" else 1))

    def next_arrival() -> Tensor:
        started.extend(islice(transfers, 1))
        return started.popleft()()

    return next_arrival


def reduce(
    call: SharedCall, plan: BackendPlan, produce: Produce, side_tensors: Sequence[Tensor], work: OverlappedWork
) -> Moved:
    with schedules.exchange(call, plan) as exchange:
        side_waits = [start(call, exchange, side_tensor) for side_tensor in side_tensors]
        all_reduce = _all_reduce_by_sends if plan.schedule == "direct" else _all_reduce
        out, waits = (all_reduce if call.op == ALL_REDUCE else _scatter)(call, plan, produce, exchange)
        if work:
            work()
        side_tensors = [wait() for wait in side_waits]
        while waits:
            waits.pop(0)()  # which frees its round's memory
    return Moved(out, side_tensors)


def start(call: SharedCall, exchange: Exchange, x: Tensor) -> Wait:
    """Start the call's transfer of a whole matrix, with no callback."""
    if call.op == ALL_REDUCE:
        return exchange.all_reduce(x.clone())
    rank = call.group.rank()
    (round_,) = rounds_of(call.shards, rank, (1,), with_own=True)
    if call.op == GATHER:
        return exchange.gather(round_, x)
    return exchange.scatter(round_, x, x.new_empty(call.shards[rank], x.shape[1]))


def _scatter(call: SharedCall, plan: BackendPlan, produce: Produce, exchange: Exchange) -> tuple[Tensor, list[Wait]]:
    rank, rounds = call.group.rank(), schedules.rounds(call, plan, call.shards)
    out = call.new_rows(call.shards[rank])
    waits = [_start_scatter(call, exchange, round_, produce, out) for round_ in rounds]
    if not rounds[0].with_own:
        produce(_own_piece(call.shards, rank), out)
    return out, waits


def _all_reduce(call: SharedCall, plan: BackendPlan, produce: Produce, exchange: Exchange) -> tuple[Tensor, list[Wait]]:
    out, waits = call.new_rows(call.rows), []
    for first, end in bounds(call.rows, schedules.weights(call, plan)):
        produce(piece_of((first, end - first)), out[first:end])
        waits.append(exchange.all_reduce(out[first:end]))
    return out, waits


def _all_reduce_by_sends(
    call: SharedCall, plan: BackendPlan, produce: Produce, exchange: Exchange
) -> tuple[Tensor, list[Wait]]:
    """A scatter whose sums are gathered as they are made. One rank sums each row, so all get the same bits."""
    rank, world = call.group.rank(), len(call.shards)
    starts = [round(call.rows * owner / world) for owner in range(world + 1)]
    rounds = schedules.rounds(call, plan, tuple(end - first for first, end in pairwise(starts)))
    out, waits = call.new_rows(call.rows), []
    own = out[starts[rank] : starts[rank + 1]]
    sums = deque(_start_scatter(call, exchange, round_, produce, own) for round_ in rounds)
    for round_ in rounds:
        produce(piece_of((starts[rank] + round_.own.start, round_.lengths[rank])), own[round_.own])
        waits.append(_start_gather(exchange, round_, sums.popleft()(), out))
    return out, waits


def _start_gather(exchange: Exchange, round_: Round, mine: Tensor, kept: Tensor | None) -> Wait:
    """The piece also lands in ``kept``, if there is one: directly where its rows lie together."""
    place = None if kept is None else round_.piece.view(kept)
    arrived = exchange.gather(round_, mine, place)
    if kept is None or place is not None:
        return arrived

    def wait() -> Tensor:
        round_.piece.copy(kept, rows := arrived())
        return rows

    return wait


def _start_scatter(call: SharedCall, exchange: Exchange, round_: Round, produce: Produce, shard: Tensor) -> Wait:
    produce(round_.piece, terms := call.new_rows(round_.piece.rows))
    return exchange.scatter(round_, terms, shard[round_.own])


def _own_piece(shards: tuple[int, ...], rank: int) -> Piece:
    return piece_of((sum(shards[:rank]), shards[rank]))
