"""The backends. Each takes matrices: a contiguous ``x`` and a ``w`` of any strides."""

from typing import Protocol

from torch import Tensor

from mc2.backends import ascend, pipelined, reference
from mc2.core.call import BackendPlan, Meanwhile, SharedCall


class Backend(Protocol):
    def refusal(self, call: SharedCall, /) -> str | None:
        """Why the backend cannot take the call, or None. The answer is the same on every rank."""

    def all_gather_matmul(
        self, call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, /
    ) -> tuple[Tensor, Tensor | None]:
        """The product, and the gathered input if ``call.keep_gathered``."""

    def matmul_reduce_scatter(
        self, call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, meanwhile: Meanwhile, /
    ) -> Tensor:
        """This rank's rows of the summed product. ``meanwhile`` runs exactly once."""

    def matmul_all_reduce(self, call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, /) -> Tensor:
        """The summed product, with the same bits on every rank."""


BACKENDS: dict[str, Backend] = {"ascend": ascend, "pipelined": pipelined, "reference": reference}
