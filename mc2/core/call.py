"""What a backend is asked to do, and how."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from mc2.core import eight_bit

GATHER = "all_gather_matmul"
SCATTER = "matmul_reduce_scatter"
ALL_REDUCE = "matmul_all_reduce"

Meanwhile = Callable[[], None] | None
"""Other work for a backend to run while its transfer is in flight."""


class SharedCall(NamedTuple):
    """One operation, described only by what every rank of the group shares. A path is chosen from this alone."""

    op: str
    shards: tuple[int, ...]  # each rank's rows: of the input in a gather, and otherwise of the output
    k: int
    n: int
    dtype: torch.dtype
    device: torch.device
    group: ProcessGroup
    quantized: torch.dtype | None = None  # the weight's eight-bit dtype
    keep_gathered: bool = False
    has_meanwhile: bool = False
    is_prefill: bool = False  # inference on more than one position

    @property
    def rows(self) -> int:
        """The rows of the whole product."""
        return self.shards[0] if self.op == ALL_REDUCE else sum(self.shards)

    @property
    def is_uneven(self) -> bool:
        return self.shards.count(self.shards[0]) != len(self.shards)

    @property
    def row_bytes(self) -> int:
        """The size of one row as it travels."""
        if self.op != GATHER:
            return self.n * self.dtype.itemsize
        return self.k + eight_bit.SCALE_BYTES if self.quantized else self.k * self.dtype.itemsize

    def describe(self) -> str:
        types = dtype_name(self.dtype, self.quantized)
        return f"{self.op} {self.rows}x{self.k}x{self.n} {types} on {len(self.shards)} ranks"


class BackendPlan(NamedTuple):
    backend: str
    schedule: str = ""
    chunks: int = 1

    def __str__(self) -> str:
        return f"{self.backend} ({self.schedule} x{self.chunks})" if self.schedule else self.backend


ASCEND = BackendPlan("ascend")
REFERENCE = BackendPlan("reference")


def dtype_name(dtype: torch.dtype, quantized: torch.dtype | None = None) -> str:
    name = str(dtype).removeprefix("torch.")
    return f"{name} as {'int8' if quantized == torch.int8 else 'fp8'}" if quantized else name
