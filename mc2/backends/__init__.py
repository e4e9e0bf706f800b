"""Moving rows between ranks.

A transfer calls a *step* for each piece of the rows: ``consume`` in a gather, and ``produce`` in a scatter or an
all-reduce. A step makes no collective, draws no random numbers, keeps nothing that it is lent, and may get no rows.
A *rider* is a narrow matrix with a row for each token. It makes the same journey, whole, ahead of the first piece.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from mc2.backends import pipelined, reference
from mc2.backends.pieces import Consume, Moved, Produce
from mc2.core.call import BackendPlan, OverlappedWork, SharedCall


class Transfers(Protocol):
    """A backend that takes any step. The vendor's operators take only a plain matmul, in ``matmul.py``."""

    def gather(
        self, call: SharedCall, plan: BackendPlan, x: Tensor, consume: Consume, side_tensors: Sequence[Tensor], /
    ) -> Moved:
        """Every rank's rows of the contiguous ``x``. They are returned only if ``call.keep_gathered``."""

    def reduce(
        self,
        call: SharedCall,
        plan: BackendPlan,
        produce: Produce,
        side_tensors: Sequence[Tensor],
        work: OverlappedWork,
        /,
    ) -> Moved:
        """The sum of what the ranks produce: this rank's rows in a scatter, and all rows in an all-reduce."""


TRANSFERS: dict[str, Transfers] = {"pipelined": pipelined, "reference": reference}
