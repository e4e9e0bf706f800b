"""Direct exchange: every rank sends its pieces straight to every peer.

    gather    link     |   0   |  1 | 2|                scatter   compute  |0 |  1 |   2   |  own rows  | sum
              compute  | own rows |   0   |  1 | 2|               link        |0 |  1 |   2   |

An all-reduce is a scatter that computes its own rows piece by piece too, and sends each sum on to the peers.
The piece that cannot overlap, a gather's last and a scatter's first, is the smallest, if the shards are even.
The ``serial`` schedule moves the same bytes around one whole matmul, for calls too small to cut.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from mc2.backends import scratch
from mc2.backends.exchange import Exchange
from mc2.backends.pieces import lengths_in_proportion, multiply, rising_and_falling
from mc2.core.call import ALL_REDUCE, GATHER, BackendPlan, Meanwhile, SharedCall
from mc2.core.ranges import phase

Blocks = Sequence[Tensor]
"""A matrix for each rank of the group."""


class _Transfer:
    def __init__(self, call: SharedCall, inboxes: Blocks, chunks: int) -> None:
        self._call, self._chunks = call, min(chunks, max(call.shards))
        self.rank, world = call.group.rank(), len(call.shards)
        # Each rank starts with its next neighbour, so that no rank is everyone's first target.
        self.peers = [(self.rank + step) % world for step in range(1, world)]
        self.rounds = range(self._chunks)
        self._inboxes = {peer: self.cut(inboxes[peer]) for peer in self.peers}
        incoming = [[(peer, pieces[i]) for peer, pieces in self._inboxes.items()] for i in self.rounds]
        self._exchange = Exchange(call, incoming)

    def cut(self, block: Tensor) -> Sequence[Tensor]:
        if self._chunks == 1:
            return (block,)
        if self._call.is_uneven:
            return block.split_with_sizes(_level(block.shape[0], self._chunks, max(self._call.shards)))
        return block.split_with_sizes(_taper(block.shape[0], self._chunks, len(self._call.shards), self._call.op))

    def finish(self) -> None:
        self._exchange.finish()


class Gather(_Transfer):
    """A gather in flight. Each peer's rows land in its block of ``inboxes``."""

    def send(self, *pieces: Tensor) -> None:
        for piece in pieces:
            self._exchange.send([(peer, piece) for peer in self.peers])

    def arrivals(self) -> Iterator[tuple[int, int, Tensor]]:
        """The peer, the round and the piece. The order is fixed, so results repeat bit for bit."""
        for i in self.rounds:
            self._exchange.receive(i)
            for peer, pieces in self._inboxes.items():
                yield peer, i, pieces[i]


class Scatter(_Transfer):
    """A reduce-scatter in flight. The caller sends each peer's block of the product, round by round."""

    def __init__(self, call: SharedCall, partials: Blocks, inboxes: Blocks, chunks: int) -> None:
        super().__init__(call, inboxes, chunks)
        self.partials = [self.cut(block) for block in partials]

    def send(self, index: int) -> None:
        self._exchange.send([(peer, self.partials[peer][index]) for peer in self.peers])

    def add_up(self, index: int, out: Tensor) -> None:
        """Sum one round into ``out``, which may be this rank's own piece."""
        self._exchange.receive(index)
        _add_up([self._inboxes.get(rank, own)[index] for rank, own in enumerate(self.partials)], out)


class WholeGather:
    """A gather in flight into one new matrix."""

    def __init__(self, call: SharedCall, x: Tensor, chunks: int = 1) -> None:
        self._gathered = x.new_empty(call.rows, x.shape[1])
        blocks = self._gathered.split_with_sizes(call.shards)
        self.transfer = Gather(call, blocks, chunks)
        self.transfer.send(*self.transfer.cut(x))
        blocks[self.transfer.rank].copy_(x)

    def wait(self) -> Tensor:
        self.transfer.finish()
        return self._gathered


def reduce_scatter(call: SharedCall, partial: Tensor, meanwhile: Meanwhile = None) -> Tensor:
    """The bare transfer, of a product that is already whole. It may overwrite this rank's rows of ``partial``."""
    length = call.shards[call.group.rank()]
    inboxes = partial.new_empty(len(call.shards), length, call.n).unbind()
    scatter = Scatter(call, partial.split_with_sizes(call.shards), inboxes, chunks=1)
    scatter.send(0)
    if meanwhile:
        meanwhile()
    out = partial.new_empty(length, call.n)
    scatter.add_up(0, out)
    scatter.finish()
    return out


def all_gather_matmul(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    out = w.new_empty(call.rows, call.n)
    if plan.schedule == "serial":
        gathered = WholeGather(call, x).wait()
        return multiply(gathered, w, out), gathered if call.keep_gathered else None
    if call.keep_gathered:
        whole = WholeGather(call, x, plan.chunks)
        _multiply_arrivals(whole.transfer, x, w, out.split_with_sizes(call.shards))
        return out, whole.wait()
    with scratch.blocks(x, _without_own(call, call.shards), x.shape[1]) as inboxes:
        gather = Gather(call, inboxes, plan.chunks)
        gather.send(*gather.cut(x))
        _multiply_arrivals(gather, x, w, out.split_with_sizes(call.shards))
        gather.finish()
    return out, None


def _multiply_arrivals(gather: Gather, x: Tensor, w: Tensor, outs: Blocks) -> None:
    multiply(x, w, outs[gather.rank])
    places = {peer: gather.cut(outs[peer]) for peer in gather.peers}
    for peer, i, piece in gather.arrivals():
        multiply(piece, w, places[peer][i])


def matmul_reduce_scatter(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    if plan.schedule == "serial":
        return reduce_scatter(call, multiply(x, w), meanwhile)
    rank = call.group.rank()
    out, inputs = x.new_empty(call.shards[rank], call.n), x.split_with_sizes(call.shards)
    with _scatter_into(out, call, plan) as scatter:
        _multiply_departures(scatter, inputs, w)
        multiply(inputs[rank], w, out)
        if meanwhile:
            meanwhile()
        for i, piece in enumerate(scatter.partials[rank]):
            scatter.add_up(i, piece)
    return out


def matmul_all_reduce(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> Tensor:
    """One rank sums each row, so all ranks get the same bits."""
    rank, shards = call.group.rank(), lengths_in_proportion(call.rows, [1] * len(call.shards))
    out = x.new_empty(call.rows, call.n)
    # From here on a shard is the rows that one rank sums, so call.rows is no longer the whole product's.
    call = call._replace(shards=tuple(shards))
    inputs, outs = x.split_with_sizes(shards), out.split_with_sizes(shards)
    with _scatter_into(outs[rank], call, plan) as scatter:
        # Made after the scatter, since messages are matched in the order in which they were announced.
        gather = Gather(call, outs, plan.chunks)
        _multiply_departures(scatter, inputs, w)
        for i, (rows, piece) in enumerate(zip(scatter.cut(inputs[rank]), scatter.partials[rank], strict=True)):
            scatter.add_up(i, multiply(rows, w, piece))
            gather.send(piece)
        gather.finish()
    return out


@contextmanager
def _scatter_into(out: Tensor, call: SharedCall, plan: BackendPlan) -> Iterator[Scatter]:
    """A scatter whose own block is ``out``, and whose other blocks are scratch."""
    rank, world = call.group.rank(), len(call.shards)
    lengths = _without_own(call, call.shards) + _without_own(call, [call.shards[rank]] * world)
    with scratch.blocks(out, lengths, call.n) as staging:
        scatter = Scatter(call, [*staging[:rank], out, *staging[rank + 1 : world]], staging[world:], plan.chunks)
        yield scatter
        scatter.finish()


def _multiply_departures(scatter: Scatter, inputs: Blocks, w: Tensor) -> None:
    pieces = {peer: scatter.cut(inputs[peer]) for peer in scatter.peers}
    for i in scatter.rounds:
        for peer in scatter.peers:
            multiply(pieces[peer][i], w, scatter.partials[peer][i])
        scatter.send(i)


def _without_own(call: SharedCall, lengths: Sequence[int]) -> list[int]:
    own = call.group.rank()
    return [0 if rank == own else length for rank, length in enumerate(lengths)]


@functools.lru_cache(maxsize=64)
def _taper(length: int, count: int, world: int, op: str) -> list[int]:
    if op == ALL_REDUCE:
        return lengths_in_proportion(length, rising_and_falling(count))
    # With a ratio of (W - 1) / W, no piece waits when link and matmul take equally long.
    lengths = lengths_in_proportion(length, (((world - 1) / world) ** i for i in range(count)))
    return lengths if op == GATHER else lengths[::-1]


def _level(length: int, count: int, longest: int) -> list[int]:
    """Equal lengths for all shards, since a rank with few rows of its own has nothing to hide a large piece behind."""
    piece = -(-longest // count)
    return [max(0, min(piece, length - i * piece)) for i in range(count)]


def _add_up(terms: list[Tensor], out: Tensor) -> None:
    """Sum in rank order, in at least fp32, and round once. It may overwrite the first term."""
    with phase("sum"):
        total, *middle, last = terms
        if middle and total.is_floating_point():
            total = total.to(torch.promote_types(total.dtype, torch.float32))
        for term in middle:
            total += term
        torch.add(total, last, out=out)
