"""The one door to the backends. For every transfer: agree, choose, record, run and compare.

Every rank must take the same path, or the job hangs. So the choice is made before the transfer, from the
``SharedCall`` and the settings alone: never from strides, a local clock or a caught exception.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from mc2.backends import TRANSFERS, matmul, pipelined, reference, schedules
from mc2.backends.ascend import limits
from mc2.backends.exchange import Wait
from mc2.backends.matmul import Product
from mc2.backends.pieces import Consume, Piece, Produce, piece_of
from mc2.core import ranges
from mc2.core.call import (
    ASCEND,
    MATMUL,
    NO_COMPUTE,
    REFERENCE,
    BackendPlan,
    OverlappedWork,
    ParallelContext,
    SharedCall,
)
from mc2.core.config import Settings
from mc2.core.eight_bit import Operand, scaled_like
from mc2.ops import checking, reporting, tuning

_BEFORE_AN_OPERATOR = "an adapter's transfer must end before a fused operator starts"


def choose(call: SharedCall, settings: Settings) -> tuple[BackendPlan, str]:
    """The fixed rule: the first backend that takes the call, and the reason."""
    backend = settings.backend
    if backend == "reference":
        return REFERENCE, "chosen in the settings"
    if backend == "pipelined":
        reason = "chosen in the settings"
    elif backend == "auto" and call.device.type != "npu":
        reason = f"the tensors are on {call.device.type}, not on an NPU"
    elif call.compute != MATMUL:
        reason = "the fused operators take only a plain matmul"
    elif obstacle := limits.refusal(call) or limits.vote(call):
        reason = obstacle
    else:
        return ASCEND, "within the operators' limits"
    if refusal := schedules.refusal(call):
        return REFERENCE, refusal
    return schedules.plan_for(call, settings), reason


def multiply(
    call: SharedCall,
    parallel: ParallelContext,
    x: Operand,
    w: Operand,
    side_tensors: Sequence[Tensor],
    work: OverlappedWork,
) -> Product:
    """A transfer whose step is a matmul. Tuning runs it again, so a call with other work is never tuned."""
    plan, checked = _prepare(call, parallel, lambda plan: matmul.run(call, plan, x, w, side_tensors, None))
    if side_tensors and plan == ASCEND:
        for width in call.side_widths:
            alone = call._replace(compute=NO_COMPUTE, k=width, n=width, quantized=None, per_tensor=False)
            reporting.record(alone, REFERENCE, _BEFORE_AN_OPERATOR, _BEFORE_AN_OPERATOR, parallel.layer)
    if ranges.observer is None:  # even an empty block costs a microsecond
        product = matmul.run(call, plan, x, w, side_tensors, work)
    else:
        with ranges.observer(call, plan):
            product = matmul.run(call, plan, x, w, side_tensors, work)
    if checked:
        kept = None if product.gathered is None else scaled_like(x, product.gathered).to(call.dtype)
        checking.compare_product(
            call, plan, x.to(call.dtype), w.to(call.dtype), side_tensors, product._replace(gathered=kept)
        )
    return product


def gather(call: SharedCall, parallel: ParallelContext, x: Tensor, consume: Consume) -> Tensor | None:
    """A gather with any other step, and its rows if the call keeps them. It is not tuned.

    The step is the same on every path, so the check compares the rows that it was given.
    """
    plan, checked = _prepare(call, parallel)
    given = x.new_zeros(call.rows, x.shape[1]) if checked else None

    def compute(piece: Piece, rows: Tensor, side_tensors: Sequence[Tensor]) -> None:
        if given is not None:
            piece.copy(given, rows)
        consume(piece, rows, side_tensors)

    with ranges.whole_call(call, plan):
        kept = TRANSFERS[plan.backend].gather(call, plan, x, compute, ()).rows
    if given is not None:
        for rows in (given,) if kept is None else (given, kept):
            checking.compare_moved(call, plan, x, rows)
    return kept


def reduce(call: SharedCall, parallel: ParallelContext, produce: Produce) -> Tensor:
    """A scatter or an all-reduce with any other step. It is not tuned."""
    plan, checked = _prepare(call, parallel)
    with ranges.whole_call(call, plan):
        total = TRANSFERS[plan.backend].reduce(call, plan, produce, (), None).rows
    assert total is not None
    if checked:
        produce(piece_of((0, call.rows)), terms := call.new_rows(call.rows))
        checking.compare_moved(call, plan, terms, total)
    return total


@contextmanager
def moving(call: SharedCall, parallel: ParallelContext, x: Tensor) -> Iterator[Wait]:
    """Start a transfer with no step. The block must call the function that waits for it, once."""
    plan, checked = _prepare(call, parallel)
    if plan == REFERENCE:
        with ranges.whole_call(call, plan):
            moved = reference.move(call, x)
        yield lambda: moved
        return

    def wait() -> Tensor:
        nonlocal moved
        with ranges.whole_call(call, plan):  # so a profile gives it the time for which it is exposed
            moved = arrived()
        return moved

    with schedules.exchange(call, plan) as exchange:
        arrived = pipelined.start(call, exchange, x)
        yield wait
    if checked:
        checking.compare_moved(call, plan, x, moved)


def _prepare(
    call: SharedCall, parallel: ParallelContext, rehearse: Callable[[BackendPlan], object] | None = None
) -> tuple[BackendPlan, bool]:
    """The call's plan, and whether its result is to be compared with the reference."""
    settings = parallel.settings
    checked = settings.check > 0 and checking.agree_if_due(call, settings)
    plan, reason = choose(call, settings)
    tuned = False
    if settings.tune is not None and rehearse is not None and (tuned := tuning.applies(call, settings, plan)):
        plan, reason = tuning.tuned_plan(call, settings.tune, plan, rehearse), "the fastest when tuned"
    exposed = "" if plan.backend == "ascend" else schedules.why_exposed(call, plan, settings)
    if exposed and tuned:
        exposed = "tuning found it fastest in one piece"
    reporting.record(call, plan, reason, exposed, parallel.layer)
    return plan, checked and plan != REFERENCE
