"""The backward passes, as plain functions. ``x`` is the saved input, or None if the weight needs no gradient."""

from torch import Tensor

from mc2.autograd.weight_grad import weight_gradient
from mc2.ops import operations as ops
from mc2.ops.operations import ParallelContext

InputAndWeight = tuple[Tensor | None, Tensor | None]


def column_gradients(
    grad_output: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    route: ParallelContext,
    fused_into: Tensor | None = None,
) -> InputAndWeight:
    """Start the gather of ``x``, multiply for the input, start its scatter, multiply for the weight.

    ``weight`` is None if the input needs no gradient. With recomputation off, ``x`` is already gathered.
    """
    grad_output = grad_output.contiguous()
    grad_input = grad_weight = meanwhile = None
    if x is not None:
        gathered = ops.start_gather(x, route) if route.settings.all_gather_recomputation else lambda: x

        def meanwhile() -> None:
            nonlocal grad_weight
            grad_weight = weight_gradient(gathered(), ops.as_matrix(grad_output), fused_into)

    if weight is not None:
        grad_input = ops.matmul_scatter(grad_output, weight, route, meanwhile)
    elif meanwhile is not None:
        meanwhile()
    return grad_input, grad_weight


def row_gradients(
    grad_output: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    route: ParallelContext,
    fused_into: Tensor | None = None,
) -> InputAndWeight:
    """Gather the output's gradient once, for both matmuls. ``weight`` is None if the input needs no gradient."""
    grad_input = gathered = None
    if weight is not None:
        grad_input, gathered = ops.gather_matmul(grad_output, weight, route, keep_gathered=x is not None)
    elif x is not None:
        gathered = ops.start_gather(grad_output, route)()
    if x is None or gathered is None:
        return grad_input, None
    return grad_input, weight_gradient(ops.as_matrix(x), gathered, fused_into)


def bias_gradient(grad_output: Tensor) -> Tensor:
    return grad_output.sum(tuple(range(grad_output.dim() - 1)))
