"""Which path each kind of call took, whether its transfer was overlapped, and why."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tabulate import tabulate

from mc2.backends import scaled
from mc2.core import state
from mc2.core.call import ALL_REDUCE, COMBINE, DISPATCH, BackendPlan, SharedCall

STOCK = BackendPlan("megatron")
_NO_MATMUL = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "lookup_reduce_scatter", "all_gather_lookup")

# The row count is left out of the key, so that ever-changing sequence lengths add no entries.
_tallies: dict[tuple[Any, ...], "_Tally"] = {}
_was_reset = False
find_bypassed: Callable[[], list[str]] = list
"""Gives the names of the linears that have run, and never came to mc2. Whoever watches the job sets it."""


class _Fields(NamedTuple):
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


class Entry(_Fields):
    """A tuple of the fields above, which programs may unpack. What follows are attributes only."""

    direction: str  # forward or backward
    layer: str  # such as linear_qkv, or "" if it is not known
    bytes: int  # of the matrices that were moved, over the whole group
    exposed_because: str  # "" if the transfer was overlapped
    saves_only_bytes: bool  # whether FP8 operands were dequantized, since the device cannot multiply them

    @property
    def overlapped(self) -> bool:
        return self.bytes > 0 and not self.exposed_because


class Report(tuple[Entry, ...]):
    """This rank's entries, in order of first use. It prints as one sentence and a table."""

    _bypassed = 0

    @property
    def fused_calls(self) -> int:
        """The matmuls that went with their transfer to the ascend or the pipelined backend."""
        return sum(e.calls for e in self if e.backend in ("ascend", "pipelined") and e.operation not in _NO_MATMUL)

    @property
    def summary(self) -> str:
        dequantized = any(entry.saves_only_bytes for entry in self)
        bypassed = f"{self._bypassed} of the linears bypassed mc2, and their transfers are not counted here. "
        overlap = bypassed * bool(self._bypassed) + self._overlap()
        return overlap + " FP8 saves only bytes here: this device multiplies dequantized values." * dequantized

    def _overlap(self) -> str:
        if not self:
            return "No call has reached mc2."
        # A call that moves nothing explains the rest only if no call moves anything.
        transfers = [entry for entry in self if entry.bytes]
        reasons: Counter[str] = Counter()
        for entry in transfers or self:
            if entry.exposed_because:
                reasons[entry.exposed_because] += entry.bytes or entry.calls
        reason = reasons.most_common(1)[0][0] if reasons else ""
        if not transfers:
            return f"None of the {sum(entry.calls for entry in self)} calls had a transfer to overlap: {reason}."
        hidden = [entry for entry in transfers if entry.overlapped]
        counts = [sum(entry.calls for entry in entries) for entries in (hidden, transfers)]
        percent = 100 * sum(entry.bytes for entry in hidden) // sum(entry.bytes for entry in transfers)
        rest = f"; the main reason for the rest is that {reason}" if reason else ""
        return f"{counts[0]} of {counts[1]} transfers were overlapped, with {percent}% of the bytes{rest}."

    def __repr__(self) -> str:
        table = [
            (
                entry.direction,
                entry.layer,
                entry.operation,
                "..".join(map(str, sorted(set(entry.rows)))) + f" x {entry.k} x {entry.n}",
                entry.dtype,
                entry.group_size,
                entry.calls,
                "yes" if entry.overlapped else "no" if entry.bytes else "",
                entry.path,
                "; ".join(dict.fromkeys(filter(None, (entry.exposed_because, entry.reason)))),
            )
            for entry in self
        ]
        headers = ("pass", "layer", "operation", "rows x k x n", "dtype", "ranks", "calls", "overlapped", "path", "why")
        return f"{self.summary}\n{tabulate(table, headers)}" if table else self.summary


def report(*, reset: bool = False) -> Report:
    """Which path each kind of call took on this rank, how often, and why. ``reset`` starts a new count."""
    global _was_reset, find_bypassed
    entries = Report(tally.entry(*key[:4]) for key, tally in _tallies.items())
    entries._bypassed = len(find_bypassed())
    if reset:
        find_bypassed = find_bypassed if state.enabled else list
        _was_reset = _was_reset or bool(entries)
        _tallies.clear()
    return entries


def layers() -> set[str]:
    """The names of the layers that are in the report."""
    return {key[3] for key in _tallies}


def has_seen_a_call() -> bool:
    return _was_reset or bool(_tallies)


def record(call: SharedCall, plan: BackendPlan, reason: str, exposed_because: str, layer: str) -> None:
    count((plan, reason, exposed_because, layer, call.kind), call, call.rows)


def count(key: tuple[Any, ...], call: SharedCall, rows: int) -> None:
    """``record``, for a caller that remembers the call's kind and rows."""
    tally = _tallies.get(key)
    if tally is None:
        # Without the group, which the report must not keep alive.
        tally = _tallies[key] = _Tally(call._replace(group=None), rows, rows)  # type: ignore[arg-type]
    tally.calls += 1
    tally.rows += rows
    if rows < tally.fewest:
        tally.fewest = rows
    elif rows > tally.most:
        tally.most = rows


@dataclass
class _Tally:
    first: SharedCall
    fewest: int
    most: int
    calls: int = 0
    rows: int = 0

    def entry(self, plan: BackendPlan, reason: str, exposed_because: str, layer: str) -> Entry:
        call, world = self.first, len(self.first.shards)
        name = call.name if plan != STOCK and call.op else "moe" if call.op in (DISPATCH, COMBINE) else "linear"
        rows = (self.fewest, self.most)
        entry = Entry(name, rows, call.k, call.n, call.precision, world, plan.backend, str(plan), self.calls, reason)
        entry.direction = "backward" if call.is_backward else "forward"
        entry.layer, entry.exposed_because = layer, exposed_because
        entry.bytes = self.rows * call.row_bytes * (2 if call.op == ALL_REDUCE else 1) if call.op and world > 1 else 0
        entry.saves_only_bytes = scaled.saves_only_bytes(call)
        return entry
