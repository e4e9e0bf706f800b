"""What a backend is asked to do, and how."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

GATHER = "all_gather_matmul"
SCATTER = "matmul_reduce_scatter"

Meanwhile = Callable[[], None] | None
"""Other work for a backend to run while its transfer is in flight."""


class Call(NamedTuple):
    """One operation, described only by what every rank of the group shares. A path is chosen from this alone."""

    op: str
    shards: tuple[int, ...]  # rows that each rank owns: of the input in a gather, of the output in a scatter
    k: int
    n: int
    dtype: torch.dtype
    device: torch.device
    group: ProcessGroup
    keep_gathered: bool = False
    has_meanwhile: bool = False

    @property
    def rows(self) -> int:
        return sum(self.shards)

    @property
    def row_bytes(self) -> int:
        """The size of one row as it travels."""
        return (self.k if self.op == GATHER else self.n) * self.dtype.itemsize

    def describe(self) -> str:
        return f"{self.op} {self.rows}x{self.k}x{self.n} {dtype_name(self.dtype)} on {len(self.shards)} ranks"


class Plan(NamedTuple):
    backend: str
    schedule: str = ""
    chunks: int = 1

    def __str__(self) -> str:
        return f"{self.backend} ({self.schedule} x{self.chunks})" if self.schedule else self.backend


ASCEND = Plan("ascend")
REFERENCE = Plan("reference")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
