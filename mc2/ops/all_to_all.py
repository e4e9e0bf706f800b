"""An MoE's door to the backends. Its ranks agree and choose once for a layer, from the table of counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mc2.backends import ascend_experts, grouped, schedules
from mc2.backends.exchange import ALL_TO_ALL, Exchange, Wait
from mc2.core import fp8, ranges
from mc2.core.call import ASCEND, COMBINE, DISPATCH, MATMUL, REFERENCE, BackendPlan, ParallelContext, SharedCall
from mc2.core.eight_bit import Quantized
from mc2.ops import checking, reporting

_OPPOSITE = {DISPATCH: COMBINE, COMBINE: DISPATCH}


class Choice(NamedTuple):
    """How all the transfers of one pass through a layer are run and reported."""

    call: SharedCall
    layer: str
    plan: BackendPlan
    reason: str
    exposed_because: str
    checked: bool
    in_fp8: bool = False


def choose(
    call: SharedCall, parallel: ParallelContext, table: np.ndarray, top_k: int, obstacle: str | None, checked: bool
) -> Choice:
    """``obstacle`` is why the layer's own form keeps it from the vendor's operators."""
    settings, reason = parallel.settings, "chosen in the settings"
    if settings.backend == "auto" and call.device.type != "npu":
        reason = f"the tensors are on {call.device.type}, not on an NPU"
    elif settings.wants_operators(call.device):
        if not (refusal := obstacle or ascend_experts.refusal(call, table[0], top_k)):
            return Choice(call, parallel.layer, ASCEND, "within the operators' limits", "", checked)
        reason = refusal
    call = call._replace(n=call.k)
    plan = REFERENCE if settings.backend == "reference" else schedules.plan_for_experts(call, settings, table)
    exposed = (
        "the reference backend overlaps nothing" if plan == REFERENCE else schedules.why_exposed(call, plan, settings)
    )
    return Choice(call, parallel.layer, plan, reason, exposed, checked, settings.precision == "fp8")


def start(choice: Choice, op: str, counts: np.ndarray, x: Tensor, backward: bool) -> Wait:
    """``counts`` holds the rows that each rank dispatches to each. A combine, or a backward, goes the other way."""
    op = _OPPOSITE[op] if backward else op
    counts = counts if op == DISPATCH else counts.T
    # A combine's rows are terms of a sum. The experts cast dispatched rows again, which loses nothing more.
    narrow = (fp8.GRADIENTS if backward else fp8.VALUES) if choice.in_fp8 and op == DISPATCH else None
    call = _recorded(choice, op, counts, is_backward=backward, quantized=narrow)
    arrived = _exchange(call, counts, x)

    def wait() -> Tensor:
        with ranges.whole_call(call, choice.plan):  # so a profile gives it the time for which it is exposed
            rows = arrived()
        if choice.checked:
            checking.compare_rows(call, choice.plan, rows, _exchange(call, counts, x)())
        return rows

    return wait


def start_rider(call: SharedCall, op: str, counts: np.ndarray, x: Tensor, backward: bool) -> Wait:
    """The same for a narrow tensor, which is not reported."""
    return _exchange(call, counts if (op == DISPATCH) != backward else counts.T, x)


def fused_product(
    choice: Choice,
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
    call = _recorded(choice, op, counts, is_backward=backward, step=MATMUL, k=k, n=n)
    with ranges.whole_call(call, choice.plan):
        out, rows = ascend_experts.run(call, table, x, matrices, keep)
    if choice.checked:
        groups = grouped.Groups(table[:, call.group.rank()].sum(0).tolist())
        order, inverse = (index if len(index) else slice(None) for index in regrouping)
        x = _exchange(call, counts, x)()[order] if op == DISPATCH else x
        expected = grouped.product(x, [matrix.t() if backward else matrix for matrix in matrices], groups, x.dtype)
        expected = expected if op == DISPATCH else _exchange(call, counts, expected[inverse])()
        checking.compare_rows(call, choice.plan, out, expected, exactly=False)
        if keep and rows is not None:
            checking.compare_rows(call, choice.plan, rows, x)
    return out, rows


def _recorded(choice: Choice, op: str, counts: np.ndarray, **facts: object) -> SharedCall:
    leaving = counts.sum(1) - counts.diagonal()
    call = choice.call._replace(op=op, shards=tuple(leaving.tolist()), **facts)  # type: ignore[arg-type]
    reporting.record(call, choice.plan, choice.reason, choice.exposed_because, choice.layer)
    return call


def _exchange(call: SharedCall, counts: np.ndarray, x: Tensor) -> Wait:
    rank, exchange = call.group.rank(), Exchange(call, ALL_TO_ALL)
    splits = counts[rank].tolist(), counts[:, rank].tolist()
    if call.quantized is None:
        return exchange.all_to_all(x, *splits)
    # With a scale for each row, the ranks need not first agree on one.
    values, scales = (exchange.all_to_all(part, *splits) for part in fp8.cast_rows(x, call.quantized))
    return lambda: Quantized(values(), scales()).to(call.dtype)
