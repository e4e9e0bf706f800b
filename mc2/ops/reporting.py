"""Which path each kind of call took, how often, and why."""

from typing import Any, NamedTuple

import torch
from tabulate import tabulate

from mc2.core.call import BackendPlan, SharedCall, dtype_name

STOCK = BackendPlan("megatron")

# The row count is left out of the key, so that ever-changing sequence lengths add no entries.
_tallies: dict[tuple[Any, ...], list[int]] = {}


class Entry(NamedTuple):
    operation: str
    rows: tuple[int, int]  # the fewest and the most, over the whole group
    k: int
    n: int
    dtype: str
    group_size: int
    backend: str  # "megatron" for a layer that was left to Megatron's own code
    path: str  # the backend with its schedule and chunks
    calls: int
    reason: str


class Report(tuple[Entry, ...]):
    """This rank's entries, in order of first use. It prints as a table."""

    @property
    def fused_calls(self) -> int:
        return sum(entry.calls for entry in self if entry.backend in ("ascend", "pipelined"))

    def __repr__(self) -> str:
        if not self:
            return "No call has reached mc2."
        table = [
            (
                entry.operation,
                "..".join(map(str, sorted(set(entry.rows)))) + f" x {entry.k} x {entry.n}",
                entry.dtype,
                entry.group_size,
                entry.path,
                entry.calls,
                entry.reason,
            )
            for entry in self
        ]
        return tabulate(table, ("operation", "rows x k x n", "dtype", "ranks", "path", "calls", "why"))


def report(*, reset: bool = False) -> Report:
    """Which path each kind of call took on this rank, how often, and why. ``reset`` starts a new count."""
    entries = Report(
        Entry(operation, (fewest, most), k, n, dtype_name(*dtypes), world, plan.backend, str(plan), calls, reason)
        for (operation, k, n, dtypes, world, plan, reason), (calls, fewest, most) in _tallies.items()
    )
    if reset:
        _tallies.clear()
    return entries


def record(call: SharedCall, plan: BackendPlan, reason: str) -> None:
    _count((call.op, call.k, call.n, (call.dtype, call.quantized), len(call.shards), plan, reason), call.rows)


def record_unfused(
    x: torch.Tensor, weight: torch.Tensor, group_size: int, reason: str, plan: BackendPlan = STOCK
) -> None:
    """Count a layer's call that overlaps nothing."""
    (n, k), quantized = weight.shape, weight.dtype if weight.itemsize == 1 else None
    _count(("linear", k, n, (x.dtype, quantized), group_size, plan, reason), x.shape[:-1].numel())


def _count(key: tuple[Any, ...], rows: int) -> None:
    tally = _tallies.get(key)
    if tally is None:
        _tallies[key] = [1, rows, rows]
        return
    tally[0] += 1
    if rows < tally[1]:
        tally[1] = rows
    elif rows > tally[2]:
        tally[2] = rows
