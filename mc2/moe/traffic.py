"""When each stage's rows travel. The order follows from the stages alone, so it is the same on every rank.

Where it can, every dispatch starts at once. But with one hardware queue, or where a start blocks, work would wait
for all but the last. The transfers then take turns, and each starts just before the half of a stage that hides it:

    expert-parallel link   | in 0 | in 1 | out 0 | in 2 | out 1 | out 2 |
    experts                | own  |  0   |      1       |   2   |  own  |

If the experts are split, they always do. Rows make two hops each way: dispatch and gather, then scatter and combine.

    expert-parallel link   | in 0 |      | in 1 |      | in 2  | out 0 |       | out 1 |       | out 2 |
    expert-tensor link     |      | in 0 |      | in 1 | out 0 | in 2  | out 1 |       | out 2 |       |
    experts                |     own     |      0      |       1       |       2       |      own      |
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mc2.autograd import moving
from mc2.backends.exchange import Wait
from mc2.core.call import COMBINE, DISPATCH
from mc2.moe.stages import OTHERS, OWN, Position, Stage
from mc2.ops import all_to_all
from mc2.ops.all_to_all import Link, Route

Hop = Callable[[Tensor], Wait]
"""Starts one transfer of a stage's rows."""


class _Arrival:
    """A transfer's wait, which may be made before its rows are taken. It does not keep them after that."""

    def __init__(self, wait: Wait) -> None:
        self._waits, self._rows = [wait], list[Tensor]()

    def wait(self) -> None:
        if self._waits:
            self._rows.append(self._waits.pop()())

    def take(self) -> Tensor:
        self.wait()
        return self._rows.pop()


class Channel:
    """One communicator's transfers in one pass through a layer."""

    def __init__(self, takes_turns: bool) -> None:
        self.link, self.takes_turns = Link(), takes_turns
        self._last: _Arrival | None = None

    def start(self, route: Route, op: str, counts: np.ndarray, needs_backward: bool, rows: Tensor) -> Wait:
        send = partial(all_to_all.start, route, self.link, op, counts)
        if self.takes_turns and self._last:
            self._last.wait()  # backward starts a transfer at its wait, so with the wait here it takes turns too
        self._last = _Arrival(moving.start(rows, send, needs_backward))
        return self._last.take


class Hops:
    """The transfers that take a stage's rows to its experts, and back."""

    def __init__(
        self, across: Route, within: Route | None, me: Position, takes_turns: bool, needs_backward: tuple[bool, bool]
    ) -> None:
        """``across`` is the expert-parallel group's route, and ``within`` that of the ranks that split an expert.

        ``needs_backward`` says whether any rank needs the gradient of the experts' input, and of their output.
        """
        self._across, self._within, self._me = across, within, me
        self._needs_backward = dict(zip((DISPATCH, COMBINE), needs_backward, strict=True))
        self.outer, self.inner = Channel(takes_turns), Channel(takes_turns)

    def inward(self, stage: Stage) -> list[Hop]:
        return self._hops(stage, DISPATCH, self._gather)

    def outward(self, stage: Stage) -> list[Hop]:
        return self._hops(stage, COMBINE, self._scatter)[::-1]

    def _hops(self, stage: Stage, op: str, inner_hop: Callable[[Stage, Tensor], Wait]) -> list[Hop]:
        hops: list[Hop] = []
        if stage.takes != OWN and self._across.call.group.size() > 1:
            counts = stage.counts[self._me.tensor].sum(-1)
            hops.append(partial(self.outer.start, self._across, op, counts, self._needs_backward[op]))
        if stage.takes != OWN and self._within:
            hops.append(partial(inner_hop, stage))
        return hops

    def _gather(self, stage: Stage, rows: Tensor) -> Wait:
        """An all-gather of uneven shards, which only an all-to-all does on every backend."""
        return self._start_inner(DISPATCH, stage, moving.repeat(rows, self._copies(stage)))

    def _scatter(self, stage: Stage, rows: Tensor) -> Wait:
        arrived = self._start_inner(COMBINE, stage, rows)
        return lambda: moving.sum_repeats(arrived(), self._copies(stage))

    def _copies(self, stage: Stage) -> moving.Copies:
        left_out = stage.own_rows(self._me) if stage.takes == OTHERS else slice(0, 0)
        return moving.Copies(len(stage.counts), self._me.tensor, left_out)

    def _start_inner(self, op: str, stage: Stage, rows: Tensor) -> Wait:
        assert self._within
        ranks = range(len(stage.counts))
        counts = np.stack([stage.taken(self._me._replace(tensor=rank)).sum((1, 2)) for rank in ranks], axis=1)
        return self.inner.start(self._within, op, counts, self._needs_backward[op], rows)


class _Trip:
    """One stage's rows, on their way in or out."""

    def __init__(self, rows: Tensor, hops: Sequence[Hop]) -> None:
        self._wait: Wait = lambda: rows
        self._hops, self._started = hops, 0

    def __len__(self) -> int:
        return len(self._hops)

    def start(self, hops: int) -> None:
        """See that the first so many hops have started."""
        for hop in self._hops[self._started : hops]:
            self._wait, self._started = hop(self._wait()), self._started + 1

    def finish(self) -> Tensor:
        self.start(len(self))
        return self._wait()


class Traffic:
    """Starts the first transfer at once. For each stage, call ``take``, ``halfway`` and ``give_back``."""

    def __init__(self, hops: Hops, plan: Sequence[Stage], rows: Sequence[Tensor]) -> None:
        self._hops, self._is_grad_enabled = hops, torch.is_grad_enabled()
        self._coming = deque(_Trip(part, hops.inward(stage)) for stage, part in zip(plan, rows, strict=True))
        self._going: deque[_Trip] = deque()
        travelling = [trip for trip in self._coming if len(trip)]
        for trip in travelling[: 1 if hops.outer.takes_turns else None]:
            trip.start(1)

    def take(self) -> Tensor:
        rows = self._coming.popleft().finish()
        # With one hop, the last stage's results may still have the only link.
        if self._coming and (len(self._coming[0]) == 2 or not self._going or not len(self._going[-1])):
            self._coming[0].start(1)
        return rows

    def can_start(self) -> bool:
        """Not inside an expert's own checkpoint, where a transfer would have no backward."""
        return torch.is_grad_enabled() == self._is_grad_enabled

    def halfway(self) -> None:
        if self._coming:
            self._coming[0].start(2)
        if self._going:
            self._going[-1].start(2)

    def give_back(self, stage: Stage, rows: Tensor) -> None:
        self.halfway()  # if the experts did not call it, the ranks' transfers still have one order
        self._going.append(_Trip(rows, self._hops.outward(stage)))
        self._going[-1].start(1)

    def results(self) -> list[Tensor]:
        """Each stage's rows, back on the rank that routed them."""
        return [self._going.popleft().finish() for _ in range(len(self._going))]
