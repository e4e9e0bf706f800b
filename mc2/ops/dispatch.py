"""Every transfer reaches a backend through here: agree, choose, record, run and compare.

Every rank must take the same path, or the job hangs. So the choice is made before the transfer, from the
``SharedCall`` and the settings alone: never from strides, a local clock or a caught exception.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.backends import TRANSFERS, matmul, pipelined, reference, schedules
from mc2.backends.ascend import beside, limits, moe_operators, operators
from mc2.backends.exchange import Wait
from mc2.backends.matmul import Product
from mc2.backends.pieces import Consume, Piece, Produce, piece_of
from mc2.core import places, ranges, state
from mc2.core.call import ASCEND, MATMUL, REFERENCE, BackendPlan, OverlappedWork, ParallelContext, SharedCall
from mc2.core.config import Settings
from mc2.core.eight_bit import Operand
from mc2.ops import checking, reporting, tuning

Result = TypeVar("Result")

_BESIDE_AN_OPERATOR = "an adapter's transfer, on a second communicator beside the fused operator"
_MOST_REMEMBERED = 4096  # calls


class Decision(NamedTuple):
    """How a call is run and reported."""

    plan: BackendPlan
    reason: str
    exposed_because: str  # "" if the transfer is overlapped
    layer: str
    checked: bool  # whether the result is compared with the reference
    full_name: str


class _Decided(NamedTuple):
    """What is remembered of a call. Deciding again would be a large share of its time on the CPU."""

    settings: Settings
    plan: BackendPlan
    reason: str
    exposed_because: str
    kind: tuple[Any, ...]
    rows: int
    description: bytes


_decided_before: dict[tuple[Any, ...], _Decided] = {}


def choose(
    call: SharedCall,
    settings: Settings,
    operators_refusal: Callable[[SharedCall], str | None] = limits.refusal,
    pipelined_plan: Callable[[SharedCall, Settings], BackendPlan] = schedules.plan_for,
) -> tuple[BackendPlan, str]:
    """The fixed rule: the first backend that takes the call, and the reason."""
    reason = "chosen in the settings"
    if settings.backend == "reference":
        return REFERENCE, reason
    if not settings.overlaps:
        return REFERENCE, "--mc2-compare ran these steps without mc2"
    if settings.wants_operators(call.device):
        if not (reason := operators_refusal(call) or ""):
            return ASCEND, "within the operators' limits"
    elif settings.backend == "auto":
        reason = f"the tensors are on {call.device.type}, not on an NPU"
    if refusal := schedules.refusal(call):
        return REFERENCE, refusal
    return pipelined_plan(call, settings), reason


def give_up_operators(group: ProcessGroup, reason: str) -> None:
    """From now on. Every rank of the group must call it between the same two transfers."""
    if group not in limits.given_up:
        limits.given_up[group] = reason
        _decided_before.clear()


def decide(call: SharedCall, parallel: ParallelContext, trial: Callable[[BackendPlan], Any] | None = None) -> Decision:
    """``trial`` runs the call with a given plan. Without it, the call is not tuned."""
    settings, layer = parallel.settings, parallel.layer
    before = _decided_before.get((ref(call.group), call.without_group))
    if before is not None and before.settings is settings:
        return Decision(before.plan, before.reason, before.exposed_because, layer, False, parallel.full_name or layer)
    places.approach(parallel.full_name or layer, call)
    slow_calls = state.slow_calls
    decision = _decide_anew(call, parallel, trial)
    if not settings.check or state.slow_calls == slow_calls:  # a shape whose checks are done costs no more
        _remember(call, settings, decision)
    return decision


def _decide_anew(call: SharedCall, parallel: ParallelContext, trial: Callable[[BackendPlan], Any] | None) -> Decision:
    settings = parallel.settings
    checked = checking.agree_if_due(call, settings)
    plan, reason = choose(call, settings)
    if trial is None or settings.tune is None or not tuning.applies(call, settings, plan):
        return _decision(call, parallel, plan, reason, checked)
    tuned = _decision(call, parallel, tuning.tuned_plan(call, settings.tune, plan, trial), tuning.FASTEST, checked)
    return tuned._replace(exposed_because=tuned.exposed_because and "tuning found it fastest in one piece")


def decide_for_experts(
    call: SharedCall, parallel: ParallelContext, table: np.ndarray, form: moe_operators.Form, must_block: str | None
) -> Decision:
    """Once for all the transfers of an MoE layer, from the table of counts that its ranks share.

    ``must_block`` says why none of them may stay in flight.
    """
    if must_block:
        return Decision(REFERENCE, must_block, must_block, parallel.layer, False, parallel.full_name or parallel.layer)
    plan, reason = choose(
        call,
        parallel.settings,
        lambda call: moe_operators.refusal(call, table[0], form),
        lambda call, settings: schedules.plan_for_experts(call, settings, table),
    )
    # Choosing has sent nothing. A later batch may be the first that the operators take, so they are counted apart.
    checked = checking.agree_if_due(call._replace(compute=MATMUL) if plan == ASCEND else call, parallel.settings)
    return _decision(call, parallel, plan, reason, checked)


def _decision(call: SharedCall, parallel: ParallelContext, plan: BackendPlan, reason: str, checked: bool) -> Decision:
    exposed_because = schedules.why_exposed(call, plan, parallel.settings)
    checked, layer = checked and plan != REFERENCE, parallel.layer
    return Decision(plan, reason, exposed_because, layer, checked, parallel.full_name or layer)


def run(
    call: SharedCall,
    decision: Decision,
    execute: Callable[[], Result],
    check: Callable[[Result], Any],
    is_new: bool = True,
) -> Result:
    """Record the call, run it, and check its result if that is due."""
    plan, reason, exposed_because, layer, checked, _ = decision
    reporting.record(call, plan, reason, exposed_because, layer)
    result = watched(call, decision, execute, is_new)
    if checked:
        check(result)
    return result


def watched(call: SharedCall, decision: Decision, execute: Callable[[], Result], is_new: bool = True) -> Result:
    """Run a transfer where a hang and a profile can see it. The wait for one that was started apart is not new."""
    if is_new:
        places.enter(decision.full_name, places.description(call, decision.plan), call.rows)
    try:
        if ranges.observer is None:
            return execute()
        with ranges.observer.call(call, decision.plan, decision.layer, is_new):
            return execute()
    except RuntimeError as error:
        places.failed(error)
        raise


def multiply(
    call: SharedCall, parallel: ParallelContext, x: Operand, w: Operand, side: Sequence[Tensor], work: OverlappedWork
) -> tuple[Tensor, Tensor | None, Sequence[Tensor]]:
    """A transfer with a matmul and ``side`` tensors. One that was decided before goes straight to its backend."""
    before = _decided_before.get((ref(call.group), call.without_group))
    if before is None or before.settings is not parallel.settings or side or ranges.observer is not None:
        return _decide_and_multiply(call, parallel, x, w, side, work)
    _, plan, reason, exposed_because, kind, rows, description = before
    reporting.count((plan, reason, exposed_because, parallel.layer, kind), call, rows)
    places.enter(parallel.full_name or parallel.layer, description, rows)
    try:
        if plan != ASCEND:
            return matmul.run(call, plan, x, w, side, work)
        out, gathered = operators.run(call, x, w)
    except RuntimeError as error:
        places.failed(error)
        raise
    return out, gathered, ()


def _decide_and_multiply(
    call: SharedCall, parallel: ParallelContext, x: Operand, w: Operand, side: Sequence[Tensor], work: OverlappedWork
) -> Product:
    # Tuning runs the call again, so a call with other work is never tuned.
    decision = decide(call, parallel, lambda plan: matmul.run(call, plan, x, w, side, None))
    plan = decision.plan
    check = partial(checking.compare_product, call, plan, x, w, side)
    product = run(call, decision, lambda: matmul.run(call, plan, x, w, side, work), check)
    if plan == ASCEND:
        for width in call.side_widths:
            exposed_because = beside.why_exposed(call)
            path, reason = (REFERENCE, exposed_because) if exposed_because else (ASCEND, _BESIDE_AN_OPERATOR)
            reporting.record(call.bare(width), path, reason, exposed_because, parallel.layer)
    return product


def _remember(call: SharedCall, settings: Settings, decision: Decision) -> None:
    if len(_decided_before) >= _MOST_REMEMBERED:
        _decided_before.clear()  # they are then decided again, with the same result
    key, description = (ref(call.group), call.without_group), places.description(call, decision.plan)
    _decided_before[key] = _Decided(settings, *decision[:3], call.kind, call.rows, description)


def gather(call: SharedCall, parallel: ParallelContext, x: Tensor, consume: Consume) -> Tensor | None:
    """A gather with any other callback, and its rows if the call keeps them.

    The callback is the same on every path, so the check compares the rows that it was given.
    """
    decision = decide(call, parallel)
    plan, given = decision.plan, x.new_zeros(call.rows if decision.checked else 0, x.shape[1])

    def compute(piece: Piece, rows: Tensor, side_tensors: Sequence[Tensor]) -> None:
        if decision.checked:
            piece.copy(given, rows)
        consume(piece, rows, side_tensors)

    def check(kept: Tensor | None) -> None:
        for rows in (given,) if kept is None else (given, kept):
            checking.compare_moved(call, plan, x, rows)

    return run(call, decision, lambda: TRANSFERS[plan.backend].gather(call, plan, x, compute, ()).rows, check)


def reduce(call: SharedCall, parallel: ParallelContext, produce: Produce) -> Tensor:
    """A scatter or an all-reduce with any other callback."""
    plan = (decision := decide(call, parallel)).plan

    def check(total: Any) -> None:
        produce(piece_of((0, call.rows)), terms := call.new_rows(call.rows))
        checking.compare_moved(call, plan, terms, total)

    return run(call, decision, lambda: TRANSFERS[plan.backend].reduce(call, plan, produce, (), None).rows, check)


@contextmanager
def moving(call: SharedCall, parallel: ParallelContext, x: Tensor) -> Iterator[Wait]:
    """Start a transfer with no callback. The block must call the function that waits for it, once."""
    plan, reason, exposed_because, layer, checked, _ = decision = decide(call, parallel)
    reporting.record(call, plan, reason, exposed_because, layer)
    if plan == REFERENCE:
        moved = watched(call, decision, partial(reference.move, call, x))
        yield lambda: moved
        return

    def wait() -> Tensor:
        nonlocal moved
        moved = watched(call, decision, arrived, is_new=False)
        return moved

    with schedules.exchange(call, plan) as exchange:
        arrived = watched(call, decision, partial(pipelined.start, call, exchange, x))
        yield wait
    if checked:  # only now, since the block may have had transfers of its own in flight
        checking.compare_moved(call, plan, x, moved)
