"""The types that all of mc2 shares: what a call is, where it runs, and how it is run."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from mc2.core.config import Settings

GATHER = "all_gather_matmul"
SCATTER = "matmul_reduce_scatter"
ALL_REDUCE = "matmul_all_reduce"
DISPATCH, COMBINE = "all_to_all_matmul", "matmul_all_to_all"  # an MoE's, to the experts and back

MATMUL = "matmul"
EXPERTS = "experts"
LOOKUP = "lookup"
NO_COMPUTE = ""

OverlappedWork = Callable[[], None] | None
"""Other work, such as a weight gradient, to run once while a transfer is in flight."""


class ParallelContext(NamedTuple):
    """Where a layer's calls run. A backward pass keeps the context of its forward."""

    group: ProcessGroup
    settings: Settings
    sizes: tuple[int, ...] | None = None  # each rank's length on dimension 0, if they differ
    layer: str = ""  # for the report
    inference: bool = False
    takes_sizes: bool = False  # whether an error may suggest sizes=. A Megatron layer has no such argument
    full_name: str = ""  # for the place of a hang, such as decoder.layers.17.mlp.linear_fc1


class SharedCall(NamedTuple):
    """One transfer and its computation, described only by what all ranks share. The plan follows from it alone."""

    op: str
    shards: tuple[int, ...]  # the rows that each rank owns: all in an all-reduce, and those it sends in an MoE
    k: int
    n: int
    dtype: torch.dtype
    device: torch.device
    group: ProcessGroup
    compute: str = MATMUL  # what is done to each piece
    quantized: torch.dtype | None = None  # the eight-bit dtype of the rows, or else of the weight
    per_tensor: bool = False  # whether each of the two has a single scale, as in FP8 training
    side_widths: tuple[int, ...] = ()
    keep_gathered: bool = False
    has_overlapped_work: bool = False
    is_backward: bool = False
    is_prefill: bool = False  # inference on more than one position

    @property
    def name(self) -> str:
        """Such as all_gather_matmul, or all_gather for the bare transfer."""
        return self.op.replace(MATMUL, self.compute).strip("_")

    @property
    def without_group(self) -> tuple[Any, ...]:
        """A key for this call that does not keep its group alive."""
        return _all_but_the_group(self)

    @property
    def kind(self) -> tuple[Any, ...]:
        """What calls on one line of the report have in common. Their row counts may differ."""
        return _fields_of_a_kind(self), len(self.shards)

    @property
    def rows(self) -> int:
        """The rows of the whole product."""
        return self.shards[0] if self.op == ALL_REDUCE else sum(self.shards)

    @property
    def is_uneven(self) -> bool:
        return self.shards.count(self.shards[0]) != len(self.shards)

    @property
    def row_bytes(self) -> int:
        """The size of one row as it travels. An eight-bit row may have an fp32 scale."""
        if self.op not in (GATHER, DISPATCH):
            return self.n * self.dtype.itemsize
        return self.k + 4 * (not self.per_tensor) if self.quantized else self.k * self.dtype.itemsize

    @property
    def precision(self) -> str:
        """Such as "bfloat16 as int8". FP8 training names its format, as in "bfloat16 as e5m2"."""
        if self.quantized is None:
            return dtype_name(self.dtype)
        kind = "int8" if self.quantized == torch.int8 else "fp8"
        return f"{dtype_name(self.dtype)} as {dtype_name(self.quantized)[7:11] if self.per_tensor else kind}"

    def bare(self, width: int) -> "SharedCall":
        """The same transfer of a matrix of this width, in full precision and with no computation."""
        return self._replace(compute=NO_COMPUTE, k=width, n=width, quantized=None, per_tensor=False)

    def new_rows(self, count: int) -> torch.Tensor:
        """Memory for some rows of the product."""
        return torch.empty(count, self.n, dtype=self.dtype, device=self.device)

    def describe(self, rows: str = "") -> str:
        """``rows`` stands in place of this call's own count."""
        shape = f"{rows or self.rows}x{self.k}" + (f"x{self.n}" if self.compute else "")
        return f"{self.name} {shape} {self.precision} on {len(self.shards)} ranks"


_KIND = ("op", "k", "n", "dtype", "compute", "quantized", "per_tensor", "is_backward")
_fields_of_a_kind = itemgetter(*map(SharedCall._fields.index, _KIND))
_all_but_the_group = itemgetter(*(index for index, name in enumerate(SharedCall._fields) if name != "group"))


class BackendPlan(NamedTuple):
    """How one call is run. The report calls this its path."""

    backend: str
    schedule: str = ""
    chunks: int = 1

    def __str__(self) -> str:
        return f"{self.backend} ({self.schedule} x{self.chunks})" if self.schedule else self.backend


ASCEND = BackendPlan("ascend")
REFERENCE = BackendPlan("reference")
SERIAL = BackendPlan("pipelined", "serial")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
