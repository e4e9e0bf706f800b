"""Cutting an MoE layer's rows into stages, from the table of counts that all ranks share.

    link     | in 0 | in 1 | in 2 | out 0 | out 1 | out 2 |
    experts  | own  |   0   |    1    |   2   |   own     |

A stage is some local experts, or a part of one expert's rows. It holds rows of every rank, so all links are busy.
A table's axes are the expert-tensor-parallel rank, the source, the destination and the local expert.
"""

from typing import NamedTuple

import numpy as np

from mc2.backends.pieces import bounds
from mc2.core.call import BackendPlan


class Stage(NamedTuple):
    experts: slice
    first: np.ndarray  # a table: where the stage's rows begin among those of each source and expert
    counts: np.ndarray  # a table
    is_local: bool  # whether each rank takes only its own rows, so that nothing is sent


def cut(table: np.ndarray, plan: BackendPlan) -> list[Stage]:
    """Only a rank's own rows can hide the first and the last transfer, so ``collective`` takes those apart."""
    _, world, _, local = table.shape
    parts = max(1, plan.chunks // local)
    units = [
        (slice(*experts), part / parts, (part + 1) / parts)
        for experts in bounds(local, (1,) * min(local, plan.chunks))
        for part in range(parts)
    ]
    own = np.eye(world, dtype=bool)[:, :, None]

    def stage(experts: slice, start: float, stop: float, sources: np.ndarray | bool, is_local: bool = False) -> Stage:
        first, end = ((table[..., experts] * share).astype(np.int64) for share in (start, stop))
        return Stage(experts, first, (end - first) * sources, is_local)

    edges = sorted({0, len(units) - 1}) if plan.schedule == "collective" else []
    apart = [stage(*units[index], own, is_local=True) for index in edges]
    return [*apart[:1], *(stage(*unit, ~own if i in edges else True) for i, unit in enumerate(units)), *apart[1:]]


def sent_rows(table: np.ndarray, stage: Stage, tp_rank: int, rank: int) -> np.ndarray:
    """The stage's rows, among all that this rank routes, sorted by expert."""
    starts = _starts(table[tp_rank, rank])[:, stage.experts] + stage.first[tp_rank, rank]
    return _ranges(starts, stage.counts[tp_rank, rank])


def received_rows(table: np.ndarray, stage: Stage, rank: int) -> np.ndarray:
    """The stage's rows, grouped by expert, among all that would arrive in one transfer."""
    starts = _starts(table[:, :, rank])[..., stage.experts] + stage.first[:, :, rank]
    return _ranges(np.moveaxis(starts, -1, 0), np.moveaxis(stage.counts[:, :, rank], -1, 0))


def regrouping(stage: Stage, rank: int) -> np.ndarray:
    """The order that groups a stage's arrivals by expert, and its inverse. They are empty if there is no need."""
    counts = stage.counts[:, :, rank]
    if counts.shape[-1] == 1 or (stage.is_local and len(counts) == 1):
        return np.empty((2, 0), dtype=np.int64)
    order = _ranges(np.moveaxis(_starts(counts), -1, 0), np.moveaxis(counts, -1, 0))
    return np.stack([order, order.argsort(kind="stable")])


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum().reshape(lengths.shape) - lengths


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat((starts - _starts(lengths)).ravel(), lengths.ravel()) + np.arange(lengths.sum())
