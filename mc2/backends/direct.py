"""Direct exchange: every rank sends its pieces straight to every peer.

    gather    link     | 0 | 1 | 2 | 3 |                scatter   compute  | 0 | 1 | 2 | 3 | own rows | sum
              compute  | own rows | 0 | 1 | 2 | 3 |               link         | 0 | 1 | 2 | 3 |

The ``serial`` schedule moves the same bytes around one whole matmul, for calls too small to cut.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from mc2.backends import scratch
from mc2.backends.exchange import Exchange
from mc2.backends.pieces import cut, multiply
from mc2.call import Call, Meanwhile, Plan
from mc2.ranges import phase


class _Layout:
    """Where each rank's rows, and each piece of them, lie in the full matrix."""

    def __init__(self, call: Call, chunks: int) -> None:
        world = len(call.shards)
        self.rank = call.group.rank()
        self.rounds = range(min(chunks, max(call.shards)))
        starts = list(accumulate(call.shards, initial=0))
        self.own = slice(starts[self.rank], starts[self.rank + 1])
        self.own_pieces = cut(0, call.shards[self.rank], len(self.rounds))
        # Each rank starts with its next neighbour, so that no rank is everyone's first target.
        self.peers = [(self.rank + step) % world for step in range(1, world)]
        self.pieces = {peer: cut(starts[peer], call.shards[peer], len(self.rounds)) for peer in self.peers}


class Gather:
    """A gather in flight into ``gathered``."""

    def __init__(self, call: Call, x: Tensor, gathered: Tensor, chunks: int) -> None:
        self._x, self._gathered = x, gathered
        self._layout = layout = _Layout(call, chunks)
        self._exchange = Exchange(
            call, [[(peer, gathered[layout.pieces[peer][i]]) for peer in layout.peers] for i in layout.rounds]
        )
        for piece in layout.own_pieces:
            outgoing = x[piece]
            self._exchange.send([(peer, outgoing) for peer in layout.peers])

    def arrivals(self) -> Iterator[tuple[slice, Tensor]]:
        """Each piece and its place, own rows first. The order is fixed, so results repeat bit for bit."""
        yield self._layout.own, self._x
        for i in self._layout.rounds:
            self._exchange.receive(i)
            for pieces in self._layout.pieces.values():
                yield pieces[i], self._gathered[pieces[i]]
        self._exchange.finish()

    def wait(self) -> Tensor:
        self._gathered[self._layout.own] = self._x
        self._exchange.finish()
        return self._gathered


def all_gather_matmul(call: Call, plan: Plan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    gathered = x.new_empty(call.rows, x.shape[1]) if call.keep_gathered else scratch.borrow(x, call.rows, x.shape[1])
    gather = Gather(call, x, gathered, plan.chunks)
    out = x.new_empty(call.rows, call.n)
    if plan.schedule == "serial":
        multiply(gather.wait(), w, out)
    else:
        for place, piece in gather.arrivals():
            multiply(piece, w, out[place])
    if call.keep_gathered:
        return out, gather.wait()
    scratch.give_back(gathered)
    return out, None


class Scatter:
    """A reduce-scatter in flight. The caller fills ``partial`` and sends it round by round."""

    def __init__(self, call: Call, like: Tensor, chunks: int) -> None:
        self.layout = layout = _Layout(call, chunks)
        length = call.shards[layout.rank]
        self._staging = scratch.borrow(like, call.rows + len(layout.peers) * length, call.n)
        self.partial, *inboxes = self._staging.split([call.rows] + [length] * len(layout.peers))
        self._inboxes = dict(zip(layout.peers, inboxes, strict=True))
        self._exchange = Exchange(
            call, [[(peer, inbox[piece]) for peer, inbox in self._inboxes.items()] for piece in layout.own_pieces]
        )

    def send(self, index: int) -> None:
        self._exchange.send([(peer, self.partial[pieces[index]]) for peer, pieces in self.layout.pieces.items()])

    def wait(self) -> Tensor:
        own = self.partial[self.layout.own]
        terms = [self._inboxes.get(rank, own) for rank in range(len(self._inboxes) + 1)]
        out = torch.empty_like(own)
        for i, piece in enumerate(self.layout.own_pieces):
            self._exchange.receive(i)
            _add_up([term[piece] for term in terms], out[piece])
        self._exchange.finish()
        scratch.give_back(self._staging)
        return out


def matmul_reduce_scatter(call: Call, plan: Plan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    scatter = Scatter(call, x, plan.chunks)
    layout, partial = scatter.layout, scatter.partial
    if plan.schedule == "serial":
        multiply(x, w, partial)
        scatter.send(0)
    else:
        for i in layout.rounds:
            for pieces in layout.pieces.values():
                multiply(x[pieces[i]], w, partial[pieces[i]])
            scatter.send(i)
        multiply(x[layout.own], w, partial[layout.own])
    if meanwhile:
        meanwhile()
    return scatter.wait()


def _add_up(terms: list[Tensor], out: Tensor) -> None:
    """Sum in rank order, in at least fp32, and round once. It may overwrite the first term."""
    with phase("sum"):
        total, *middle, last = terms
        if middle and total.is_floating_point():
            total = total.to(torch.promote_types(total.dtype, torch.float32))
        for term in middle:
            total += term
        torch.add(total, last, out=out)
