"""The one linear's forward and backward, as plain functions. ``weight`` has Megatron's layout, ``[out, in]``."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from mc2.autograd.precision import Precision
from mc2.autograd.weight_grad import weight_gradient
from mc2.backends.matmul import Product
from mc2.core.call import ALL_REDUCE, GATHER, SCATTER, ParallelContext
from mc2.core.eight_bit import Operand, scaled_like, values_of
from mc2.ops.operations import as_matrix, move, moving, product


class Layout(NamedTuple):
    """The transfers that go with the output's matmul and with the input gradient's."""

    forward: str | None
    backward: str | None


COLUMN = Layout(GATHER, SCATTER)
ROW = Layout(SCATTER, GATHER)
COLUMN_WHOLE_SEQUENCE = Layout(None, ALL_REDUCE)
ROW_WHOLE_SEQUENCE = Layout(ALL_REDUCE, None)
LOCAL = Layout(None, None)


class LinearOptions(NamedTuple):
    layout: Layout
    parallel: ParallelContext
    accumulate_main_grad: bool = False  # add the weight's gradient to its main_grad, if it has one
    precision: Precision | None = None


def forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    options: LinearOptions,
    side_tensors: Sequence[Tensor],
    keep_gathered: bool,
    rows: Operand | None = None,
) -> Product:
    """``x`` and ``w``, the transposed weight, have been checked. ``rows`` is ``x`` in the options' precision."""
    layout, parallel, _, precision = options
    cast = None
    if precision is not None and rows is not None:
        cast = rows, precision.weight(w.t(), x.dtype, layout.forward, False).t()
    result = product(layout.forward, x, w, parallel, cast, side_tensors, keep_gathered)
    if bias is not None:
        result.out.add_(bias)
    return result


def backward(
    grad: Tensor,
    x: Operand | None,
    weight: Tensor | None,
    options: LinearOptions,
    side_tensors: Sequence[Tensor] = (),
    accumulate_into: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None, Sequence[Tensor]]:
    """The gradients of the input, the weight and the side tensors.

    ``x`` is None if the weight needs no gradient, and ``weight`` is None if the input needs none. With
    ``all_gather_recomputation`` off, a column layer's ``x`` is already gathered.
    """
    layout, parallel, _, precision = options
    grad, op = grad.contiguous(), layout.backward
    grad_input = grad_weight = gathered = None
    rows = as_matrix(grad) if precision is None else precision.rows(as_matrix(grad), op, parallel, True)
    saved = None if x is None else values_of(x)
    regathers = x is not None and layout.forward == GATHER and parallel.settings.all_gather_recomputation
    with (
        moving(GATHER, saved, parallel, backward=True, overlapped=weight is not None)  # type: ignore[arg-type]
        if regathers
        else nullcontext(lambda: saved)
    ) as whole_input:

        def for_weight(whole_grad: Operand = rows) -> None:
            nonlocal grad_weight
            if x is not None and (whole := whole_input()) is not None:
                grad_weight = weight_gradient(scaled_like(x, as_matrix(whole)), whole_grad, accumulate_into, grad.dtype)

        # The weight's matmul hides a sum's transfer. A gathered gradient is kept for that matmul.
        work: Callable[[], None] | None = for_weight if x is not None and op in (SCATTER, ALL_REDUCE) else None
        if weight is None:
            side_tensors = [move(op, side_tensor, parallel, backward=True) for side_tensor in side_tensors]
            if x is not None and op == GATHER:
                gathered = as_matrix(move(op, values_of(rows).view(grad.shape), parallel, backward=True))
        else:
            grad_input, gathered, side_tensors = product(
                op,
                grad,
                weight.to(grad.dtype) if precision is None else weight,
                parallel,
                cast=None if precision is None else (rows, precision.weight(weight, grad.dtype, op, True)),
                side_tensors=side_tensors,
                keep_gathered=x is not None and op == GATHER,
                work=work,
                backward=True,
            )
        if weight is None or work is None:
            for_weight(rows if gathered is None else scaled_like(rows, gathered))
    return grad_input, grad_weight, side_tensors
