"""One round of a transfer in flight, by each of the three means that torch.distributed has."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mc2.backends.pieces import Round
from mc2.core import collectives
from mc2.core.call import SharedCall
from mc2.core.ranges import phase

ALL_TO_ALL, SENDS, COLLECTIVES = "all_to_all_single", "batch_isend_irecv", "all-gather and reduce-scatter"

# On gloo these keep our messages apart from the caller's, and a gather's from a scatter's.
_GATHER_TAG, _SCATTER_TAG = 0x6D6332, 0x6D6333

Wait = Callable[[], Tensor]
"""Waits for a round, and gives its result. On an accelerator that orders the streams, and does not block."""


class Exchange:
    """Starts rounds, and holds their buffers until each is awaited.

    Every round's sends and receives start together, because NCCL and HCCL run them in stream order.
    """

    def __init__(self, call: SharedCall, means: str) -> None:
        self._call, self.means, self._rank = call, means, call.group.rank()
        self._in_flight: list[tuple[list[Any], list[Tensor]]] = []

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # If every rank catches a callback's error and goes on, no message may be left for the next call to meet.
        if isinstance(error, Exception):
            with contextlib.suppress(RuntimeError):
                for works, buffers in self._in_flight:
                    _finish(works, buffers)

    def gather(self, round_: Round, mine: Tensor, into: Tensor | None = None) -> Wait:
        """Send ``mine`` to every rank. The result is the round's piece."""
        if self.means == COLLECTIVES and not round_.with_own:
            return self._gather_all_but_own(round_, mine, into)
        rows = mine.new_empty(round_.piece.rows, mine.shape[1]) if into is None else into
        sent, received = collectives.movable(mine), collectives.movable(rows)
        with phase("send"):
            if self.means == COLLECTIVES:
                works = [collectives.all_gather(received, sent, self._call.group, async_op=True)]
            else:
                counts = self._counts(round_, [len(mine)] * len(round_.lengths))
                blocks = [sent[:count] for count in counts]
                if self.means == ALL_TO_ALL and sum(counts) > len(mine):
                    sent = torch.cat(blocks)
                works = self._swap(sent, blocks, received, self._counts(round_, round_.lengths), _GATHER_TAG)
        return self._hold(works, [sent, received], lambda: rows)

    def _gather_all_but_own(self, round_: Round, mine: Tensor, into: Tensor | None) -> Wait:
        """An all-gather brings this rank's rows too. The last rank's take their place, which leaves one matrix."""
        everyone = mine.new_empty(len(round_.lengths), *mine.shape)
        arrived = self.gather(round_._replace(with_own=True), mine, everyone.flatten(0, 1))

        def wait() -> Tensor:
            arrived()
            everyone[self._rank] = everyone[-1]
            return everyone[:-1].flatten(0, 1) if into is None else into.copy_(everyone[:-1].flatten(0, 1))

        return wait

    def scatter(self, round_: Round, terms: Tensor, out: Tensor) -> Wait:
        """Send each rank its rows of ``terms``, which is the round's piece. The sum goes to ``out``.

        If the piece lacks this rank's own term, that must be in ``out`` by the time of the wait.
        """
        with phase("send"):
            if self.means == COLLECTIVES:
                work = collectives.reduce_scatter(out, terms, self._call.group, async_op=True)
                return self._hold([work], [terms], lambda: out)
            counts = self._counts(round_, [len(out)] * len(round_.lengths))
            inbox = terms.new_empty(len(counts) - (not round_.with_own), *out.shape)
            blocks = terms.split_with_sizes(self._counts(round_, round_.lengths))
            works = self._swap(terms, blocks, inbox.flatten(0, 1), counts, _SCATTER_TAG)
        return self._hold(works, [terms], lambda: self._add_up(inbox, out, round_.with_own))

    def all_reduce(self, terms: Tensor) -> Wait:
        """Sum in place."""
        with phase("send"):
            return self._hold([dist.all_reduce(terms, group=self._call.group, async_op=True)], [], lambda: terms)

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Wait:
        """Send each rank the next so many rows of ``x``."""
        rows = inbox = x.new_empty(sum(received), *x.shape[1:])
        if not any(sent + received):  # HCCL documents no empty all-to-all, so an idle rank sends itself a row
            x, inbox = x.new_zeros(2, 1, *x.shape[1:])
            sent = received = [int(rank == self._rank) for rank in range(len(sent))]
        inbox, x = collectives.movable(inbox), collectives.movable(x)
        with phase("send"):
            work = dist.all_to_all_single(inbox, x, received, sent, group=self._call.group, async_op=True)
        return self._hold([work], [inbox, x], lambda: rows)

    def _counts(self, round_: Round, lengths: Sequence[int]) -> list[int]:
        return [length if round_.with_own or rank != self._rank else 0 for rank, length in enumerate(lengths)]

    def _swap(self, sent: Tensor, blocks: Sequence[Tensor], received: Tensor, counts: list[int], tag: int) -> list[Any]:
        """Send each rank its block. For an all-to-all, ``sent`` is the blocks end to end."""
        group = self._call.group
        if self.means == ALL_TO_ALL:
            lengths = [len(block) for block in blocks]
            return [dist.all_to_all_single(received, sent, counts, lengths, group=group, async_op=True)]
        places = received.split_with_sizes(counts)
        places[self._rank].copy_(blocks[self._rank])
        # Each rank starts with its next neighbour, so that no rank is everyone's first target.
        peers = [(self._rank + offset) % len(counts) for offset in range(1, len(counts))]
        batch = [
            dist.P2POp(op, tensors[peer], dist.get_global_rank(group, peer), group, tag)
            for op, tensors in ((dist.irecv, places), (dist.isend, blocks))
            for peer in peers
            if tensors[peer].numel()
        ]
        return dist.batch_isend_irecv(batch) if batch else []

    def _hold(self, works: list[Any], buffers: list[Tensor], result: Wait) -> Wait:
        # Some releases of torch_npu protect only a batch's first tensor from the allocator.
        self._in_flight.append((works, buffers))

        def wait() -> Tensor:
            _finish(works, buffers)
            return result()

        return wait

    def _add_up(self, inbox: Tensor, out: Tensor, with_own: bool) -> Tensor:
        """Sum in a fixed order, and in at least fp32."""
        precise = torch.promote_types(out.dtype, torch.float32) if out.is_floating_point() else out.dtype
        with phase("sum"):
            terms = list(inbox.unbind())
            if not with_own:
                terms.insert(self._rank, out)
            total, *middle, last = terms
            if middle and self._call.device.type != "cpu":
                # One kernel, not one a rank. With dtype=, an NPU would first make an fp32 copy of the whole inbox.
                return out.copy_(inbox.sum(0)) if with_own else out.add_(inbox.sum(0))
            total = total.to(precise) if middle else total
            for term in middle:
                total += term
            return torch.add(total, last, out=out)


def _finish(works: list[Any], buffers: list[Tensor]) -> None:
    # A second wait() on a gloo transfer would block, so each handle is dropped once it is done.
    while works:
        with phase("wait"):
            works.pop(0).wait()
    buffers.clear()
