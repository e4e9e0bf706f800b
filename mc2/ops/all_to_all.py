"""An MoE's door to the backends. Its ranks agree and choose once for a layer, from the table of counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor

from mc2.backends import grouped, schedules
from mc2.backends.ascend import moe_operators
from mc2.backends.exchange import ALL_TO_ALL, Exchange, Wait
from mc2.core import fp8, ranges
from mc2.core.call import ASCEND, COMBINE, DISPATCH, MATMUL, REFERENCE, BackendPlan, ParallelContext, SharedCall
from mc2.core.eight_bit import Operand, Quantized
from mc2.ops import checking, reporting
from mc2.ops.link import Link

_OPPOSITE = {DISPATCH: COMBINE, COMBINE: DISPATCH}
NO_WORK = "no expert runs while it is in flight"


class Choice(NamedTuple):
    """How the transfers of one pass through a layer are run and reported."""

    call: SharedCall
    layer: str
    plan: BackendPlan
    reason: str
    exposed_because: str  # for those of them that hide behind nothing
    checked: bool
    link: Link
    in_fp8: bool = False


def choose(call: SharedCall, parallel: ParallelContext, table: np.ndarray, form: moe_operators.Form) -> Choice:
    settings, refusal = parallel.settings, "chosen in the settings"
    if settings.backend == "auto" and call.device.type != "npu":
        refusal = f"the tensors are on {call.device.type}, not on an NPU"
    elif settings.wants_operators(call.device):
        refusal = moe_operators.refusal(call, table[0], form) or ""
    # A later batch may be the first that the operators take, so the two paths are counted apart.
    checked = checking.agree_if_due(call if refusal else call._replace(compute=MATMUL), settings)
    if not refusal:
        return Choice(call, parallel.layer, ASCEND, "within the operators' limits", "", checked, Link())
    if settings.backend == "reference":
        return Choice(call, parallel.layer, REFERENCE, refusal, "the reference backend overlaps nothing", False, Link())
    plan = schedules.plan_for_experts(call, settings, table)
    exposed = schedules.why_exposed(call, plan, settings) or NO_WORK
    link = Link(moe_operators.all_to_all_blocks(call, settings))
    return Choice(call, parallel.layer, plan, refusal, exposed, checked, link, settings.precision == "fp8")


def start(choice: Choice, op: str, counts: np.ndarray, x: Tensor, backward: bool) -> Wait:
    """``counts`` holds the rows that each rank dispatches to each. A combine, or a backward, goes the other way."""
    op = _OPPOSITE[op] if backward else op
    counts = counts if op == DISPATCH else counts.T
    # A combine's rows are terms of a sum. The experts cast dispatched rows again, which loses nothing more.
    narrow = (fp8.GRADIENTS if backward else fp8.VALUES) if choice.in_fp8 and op == DISPATCH else None
    call = _call(choice, op, counts, is_backward=backward, quantized=narrow)
    if choice.plan == REFERENCE:
        reporting.record(call, choice.plan, choice.reason, choice.exposed_because, choice.layer)
        with ranges.whole_call(call, choice.plan):
            moved = _reference(call, counts, x)
        return lambda: moved
    # With a scale for each row, the ranks need not first agree on one.
    sent = x if narrow is None else fp8.cast_rows(x, narrow)
    arrived, was_hidden = _exchange(call, counts, sent), choice.link.start()

    def wait() -> Tensor:
        reporting.record(call, choice.plan, choice.reason, "" if was_hidden() else choice.exposed_because, choice.layer)
        with ranges.whole_call(call, choice.plan):  # so a profile gives it the time for which it is exposed
            rows = arrived()
        if choice.checked:
            expected = _reference(call, counts, x if narrow is None else sent.to(call.dtype))
            checking.compare_rows(call, choice.plan, rows, expected)
        return rows

    return wait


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
    call = _call(choice, op, counts, is_backward=backward, compute=MATMUL, k=k, n=n)
    reporting.record(call, choice.plan, choice.reason, "", choice.layer)
    with ranges.whole_call(call, choice.plan):
        out, rows = moe_operators.run(call, table, x, matrices, keep)
    if choice.checked:
        groups = grouped.Groups(table[:, call.group.rank()].sum(0).tolist())
        order, inverse = (index if len(index) else slice(None) for index in regrouping)
        x = _reference(call, counts, x)[order] if op == DISPATCH else x
        expected = grouped.product(x, [matrix.t() if backward else matrix for matrix in matrices], groups, x.dtype)
        expected = expected if op == DISPATCH else _reference(call, counts, expected[inverse])
        checking.compare_rows(call, choice.plan, out, expected, exactly=False)
        if keep and rows is not None:
            checking.compare_rows(call, choice.plan, rows, x)
    return out, rows


def _call(choice: Choice, op: str, counts: np.ndarray, **facts: object) -> SharedCall:
    leaving = counts.sum(1) - counts.diagonal()
    return choice.call._replace(op=op, shards=tuple(leaving.tolist()), **facts)  # type: ignore[arg-type]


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
        dist.all_to_all_single(rows, x.contiguous(), received, sent, group=call.group)
    return rows
