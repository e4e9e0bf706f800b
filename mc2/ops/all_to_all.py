"""An MoE's operations: an all-to-all alone, and one that the vendor's operator fuses with a grouped matmul."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mc2.backends import grouped
from mc2.backends.ascend import moe_operators
from mc2.backends.exchange import ALL_TO_ALL, Exchange, Wait
from mc2.core import fp8, ranges
from mc2.core.call import COMBINE, DISPATCH, MATMUL, NO_COMPUTE, REFERENCE, SERIAL, ParallelContext, SharedCall
from mc2.core.eight_bit import Operand, Quantized
from mc2.ops import checking, dispatch

_OPPOSITE = {DISPATCH: COMBINE, COMBINE: DISPATCH}


class Link:
    """Observes which transfers of one pass through a layer are hidden, since that depends on the rows of each batch.

    They belong to one group, and finish in the order in which they start.
    """

    def __init__(self) -> None:
        self._started = self._finished = 0
        self._hidden: set[int] = set()

    def start(self) -> Callable[[], bool]:
        """Call the result at the wait. It tells whether any work ran while the transfer was in flight."""
        number = self._started
        self._started += 1

        def finish() -> bool:
            self._finished = max(self._finished, number + 1)
            return number in self._hidden

        return finish

    def work(self, grad: Tensor | None = None) -> None:
        """Something is computed now. As a tensor's hook, it says so of that tensor's backward."""
        self._hidden.update(range(self._finished, self._started))


class Route(NamedTuple):
    """What the transfers of one pass through a layer have in common."""

    call: SharedCall
    decision: dispatch.Decision
    in_fp8: bool
    blocks: bool  # whether starting a transfer waits for those before it

    def on(self, group: dist.ProcessGroup, layer: str) -> "Route":
        return _route(self.call._replace(group=group), self.decision._replace(layer=layer), self.in_fp8)

    def for_probs(self, group: dist.ProcessGroup, dtype: torch.dtype) -> "Route":
        """They are not cut into stages."""
        call, decision, _, blocks = self.on(group, "expert_probs")
        if decision.plan != REFERENCE:
            decision = decision._replace(plan=SERIAL, reason="they travel ahead of the rows", exposed_because="")
        return Route(call._replace(compute=NO_COMPUTE, k=1, n=1, dtype=dtype), decision, False, blocks)


def route_for(
    call: SharedCall, parallel: ParallelContext, table: np.ndarray, form: moe_operators.Form, must_block: str | None
) -> Route:
    decision = dispatch.decide_for_experts(call, parallel, table, form, must_block)
    return _route(call, decision, parallel.settings.precision == "fp8")


def _route(call: SharedCall, decision: dispatch.Decision, in_fp8: bool) -> Route:
    is_pipelined = decision.plan.backend == "pipelined"
    return Route(call, decision, is_pipelined and in_fp8, is_pipelined and moe_operators.all_to_all_blocks(call))


def start(route: Route, link: Link, op: str, counts: np.ndarray, x: Tensor, backward: bool) -> Wait:
    """``counts`` holds the rows that each rank dispatches to each. A combine, or a backward, goes the other way."""
    op, decision = _OPPOSITE[op] if backward else op, route.decision
    counts = counts if op == DISPATCH else counts.T
    # A combine's rows are terms of a sum. The experts cast dispatched rows again, which loses nothing more.
    fp8_dtype = (fp8.GRADIENTS if backward else fp8.VALUES) if route.in_fp8 and op == DISPATCH else None
    call = _call(route, op, counts, is_backward=backward, quantized=fp8_dtype)
    # With a scale for each row, the ranks need not first agree on one.
    sent = x if fp8_dtype is None else fp8.cast_rows(x, fp8_dtype)

    def check(rows: Tensor) -> None:
        expected = _reference(call, counts, x if fp8_dtype is None else sent.to(call.dtype))
        checking.compare_rows(call, decision.plan, rows, expected)

    if decision.plan == REFERENCE:
        moved = dispatch.run(call, decision, lambda: _reference(call, counts, x), check)
        return lambda: moved

    def send() -> Wait:
        with ranges.phase(ranges.WAIT) if route.blocks else nullcontext():
            return _exchange(call, counts, sent)

    arrived, was_hidden = dispatch.watched(call, decision, send), link.start()

    def wait() -> Tensor:
        exposed_because = "" if was_hidden() else decision.exposed_because or "no expert runs while it is in flight"
        return dispatch.run(call, decision._replace(exposed_because=exposed_because), arrived, check, is_new=False)

    return wait


def fused_product(
    route: Route,
    op: str,
    table: np.ndarray,
    regrouping: Sequence[Tensor],
    x: Tensor,
    matrices: Sequence[Tensor],
    backward: bool,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    """A transfer and its grouped matmul, by the vendor's operator. Only the check needs ``regrouping``."""
    op, (k, n) = _OPPOSITE[op] if backward else op, matrices[0].shape[:: -1 if backward else 1]
    counts = table.sum(-1) if op == DISPATCH else table.sum(-1).T
    call = _call(route, op, counts, is_backward=backward, compute=MATMUL, k=k, n=n)

    def check(result: tuple[Tensor, Tensor | None]) -> None:
        (out, kept), groups = result, grouped.Groups(table[:, call.group.rank()].sum(0).tolist())
        order, inverse = (index if len(index) else slice(None) for index in regrouping)
        rows = _reference(call, counts, x)[order] if op == DISPATCH else x
        expected = grouped.product(rows, [matrix.t() if backward else matrix for matrix in matrices], groups, x.dtype)
        expected = expected if op == DISPATCH else _reference(call, counts, expected[inverse])
        checking.compare_rows(call, route.decision.plan, out, expected, exactly=False)
        if keep and kept is not None:
            checking.compare_rows(call, route.decision.plan, kept, rows)

    def multiply() -> tuple[Tensor, Tensor | None]:
        if ranges.observer is not None:
            ranges.observer.note_experts(table[:, call.group.rank()].sum(0).tolist())
        return moe_operators.run(call, table, x, matrices, keep)

    return dispatch.run(call, route.decision, multiply, check)


def _call(route: Route, op: str, counts: np.ndarray, **changes: Any) -> SharedCall:
    leaving = counts.sum(1) - counts.diagonal()
    return route.call._replace(op=op, shards=tuple(leaving.tolist()), **changes)


def _exchange(call: SharedCall, counts: np.ndarray, x: Operand) -> Wait:
    rank, exchange = call.group.rank(), Exchange(call, ALL_TO_ALL)
    splits = counts[rank].tolist(), counts[:, rank].tolist()
    if not isinstance(x, Quantized):
        return exchange.all_to_all(x, *splits)
    # The values go last: where a start blocks, only the last transfer stays in flight.
    scales, values = (exchange.all_to_all(part, *splits) for part in (x.scale, x.values))
    return lambda: Quantized(scale=scales(), values=values()).to(call.dtype)


def _reference(call: SharedCall, counts: np.ndarray, x: Tensor) -> Tensor:
    """Megatron's own blocking all-to-all. It shares no code with ``_exchange``, which is checked against it."""
    sent, received = counts[call.group.rank()].tolist(), counts[:, call.group.rank()].tolist()
    rows = x.new_empty(sum(received), *x.shape[1:])
    if counts.any():
        with ranges.phase(ranges.WAIT):
            dist.all_to_all_single(rows, x.contiguous(), received, sent, group=call.group)
    return rows
