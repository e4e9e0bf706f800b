"""What an output layer returns under the fused loss: its operands, and what the model has since done to the logits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mc2.autograd.loss import Head, Scaling, cross_entropy
from mc2.autograd.passes import LinearOptions
from mc2.core.call import GATHER
from mc2.core.errors import Mc2TypeError, Mc2ValueError

_ALL = slice(None)


@dataclasses.dataclass(frozen=True, eq=False)
class LogitsLeftOutByFusedLoss:
    """It notes down a scale, a soft cap and a slice of the sequence, and the loss applies them.

    It is no tensor, so any other use fails with this name, and computes nothing wrong. Making the logits at that
    point would need a gather, and so would hang a job in which only one rank reads them.
    """

    x: Tensor
    weight: Tensor
    options: LinearOptions
    head: Head
    positions: slice = dataclasses.field(default_factory=lambda: _ALL)  # of the whole sequence

    def __mul__(self, factor: Any) -> "LogitsLeftOutByFusedLoss":
        scale, cap = self.head.scaling
        if not isinstance(factor, int | float) or (cap is not None and factor == 0):
            return NotImplemented
        return self._scaled(Scaling(scale * factor) if cap is None else Scaling(scale, cap * factor))

    def __truediv__(self, divisor: Any) -> "LogitsLeftOutByFusedLoss":
        return self * (1 / divisor) if isinstance(divisor, int | float) else NotImplemented

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is not torch.tanh or kwargs or args[0].head.scaling.cap is not None:
            return NotImplemented
        return args[0]._scaled(args[0].head.scaling._replace(cap=1.0))

    def __getitem__(self, index: Any) -> "LogitsLeftOutByFusedLoss":
        positions, *others = index if isinstance(index, tuple) else (index,)
        if not isinstance(positions, slice) or any(part != _ALL for part in (self.positions, *others)):
            raise Mc2TypeError(f"{type(self).__name__} takes one slice, along the sequence. Drop --mc2-fused-loss.")
        return dataclasses.replace(self, positions=positions)

    def contiguous(self) -> "LogitsLeftOutByFusedLoss":
        return self

    def cross_entropy(self, labels: Tensor, with_argmax: bool) -> tuple[Tensor, Tensor | None]:
        """All three have the sequence first. A position that was sliced away gets any label, and no gradient."""
        if self.positions != _ALL:
            shards = self.options.parallel.group.size() if self.options.layout.forward == GATHER else 1
            whole = labels.new_zeros(len(self.x) * shards, *self.x.shape[1:-1])
            if labels.shape != (shape := whole[self.positions].shape):
                raise Mc2ValueError(
                    f"the labels have shape {tuple(labels.shape)}. Give them the logits' {tuple(shape)}."
                )
            whole[self.positions], labels = labels, whole
        head = self.head._replace(with_argmax=with_argmax)
        loss, argmax = cross_entropy(self.x, self.weight, labels, self.options, head)
        return loss[self.positions], None if argmax is None else argmax[self.positions]

    def _scaled(self, scaling: Scaling) -> "LogitsLeftOutByFusedLoss":
        return dataclasses.replace(self, head=self.head._replace(scaling=scaling))
