"""Making a second derivative an error.

torch's ``once_differentiable`` does so only if the incoming gradient needs a gradient itself. That of a plain sum does
not, so a gradient penalty would be dropped silently.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from mc2.core.errors import Mc2RuntimeError

Gradients = tuple[Tensor | None, ...]


def first_order_only(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """For a Function's ``backward``. Under ``create_graph=True`` its results raise when they are differentiated."""

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Tensor | None) -> Gradients:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        with torch.no_grad():
            results = backward(ctx, *grads)
        # Without these inputs, torch.autograd.grad would skip the error as having no effect on them.
        inputs = [*grads, *_leaves(ctx)]
        return tuple(None if result is None else _NoSecondDerivative.apply(result, *inputs) for result in results)

    return guarded


def _leaves(node: Any) -> Iterator[Tensor]:
    seen, waiting = set[Any](), [node]
    while waiting:
        found = {earlier for earlier, _ in waiting.pop().next_functions if earlier is not None} - seen
        seen |= found
        waiting += found
        yield from (earlier.variable for earlier in found if hasattr(earlier, "variable"))


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise Mc2RuntimeError(
            "a fused layer has no second derivative, as a gradient penalty needs. Compute that term without mc2."
        )
