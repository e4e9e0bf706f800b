"""The model's torch_npu: each fused operator gives results of the right shape, and writes down its two parts."""

from types import SimpleNamespace

from torch import Tensor

from mc2.estimate.events import Operator, Transfer, issued
from mc2.estimate.tracing import matmul_of


class Operators:
    def __init__(self, soc_version: int | None) -> None:
        self.npu = SimpleNamespace(get_soc_version=lambda: soc_version)
        hccl = SimpleNamespace(Options=SimpleNamespace)
        self._C = SimpleNamespace(_distributed_c10d=SimpleNamespace(ProcessGroupHCCL=hccl))

    def npu_all_gather_base_mm(
        self, x: Tensor, w: Tensor, hcom: str, ranks: int, gather_output: bool
    ) -> tuple[Tensor, Tensor]:
        rows = x.new_empty(ranks * len(x), x.shape[1])
        issued.append(Operator(matmul_of(rows, w), Transfer("gather", x.nbytes * (ranks - 1), hcom)))
        return x.new_empty(len(rows), w.shape[1]), rows if gather_output else x.new_empty(0)

    def npu_mm_reduce_scatter_base(self, x: Tensor, w: Tensor, hcom: str, ranks: int) -> Tensor:
        out = x.new_empty(len(x) // ranks, w.shape[1])
        issued.append(Operator(matmul_of(x, w), Transfer("scatter", out.nbytes * (ranks - 1), hcom)))
        return out
