"""Cutting an MoE layer's rows into stages, from the table of counts that all ranks share.

A stage is some local experts, or a part of one expert's rows. It holds rows of every rank, so all links are busy.
A table's axes are the source's expert-tensor-parallel rank, the source, the destination and the local expert.
Every rank that splits a destination's experts multiplies all of that destination's rows.
"""

from typing import NamedTuple

import numpy as np

from mc2.backends.pieces import bounds
from mc2.core.call import BackendPlan

OWN, OTHERS, ALL = "own", "others", "all"


class Position(NamedTuple):
    tensor: int  # this rank's, among those that split an expert
    expert: int  # in the expert-parallel group


class Stage(NamedTuple):
    experts: slice
    first: np.ndarray  # a table: where the stage's rows begin among those of each source and expert
    counts: np.ndarray  # a table of what the sources give it
    takes: str  # whose rows a rank multiplies. For its own, nothing is sent

    @property
    def is_split(self) -> bool:
        """Whether there is expert tensor parallelism. Then ``OTHERS`` also carries own rows, for the other ranks."""
        return len(self.counts) > 1

    def taken(self, me: Position) -> np.ndarray:
        """The rows that this rank multiplies, by the source's two ranks and by expert."""
        counts = self.counts[:, :, me.expert]
        is_own = np.zeros((*counts.shape[:2], 1), dtype=bool)
        is_own[me] = True
        return counts * {OWN: is_own, OTHERS: ~is_own, ALL: True}[self.takes]

    def own_rows(self, me: Position) -> slice:
        """Where a rank's own rows lie among those that the dispatch brings it."""
        arriving = self.counts[me.tensor, :, me.expert].sum(-1)
        return slice(int(arriving[: me.expert].sum()), int(arriving[: me.expert + 1].sum()))


def cut(table: np.ndarray, plan: BackendPlan) -> list[Stage]:
    """Only a rank's own rows can hide the first and the last transfer, so ``collective`` takes those apart."""
    split, world, _, local = table.shape
    parts = max(1, plan.chunks // local)
    units = [
        (slice(*experts), part / parts, (part + 1) / parts)
        for experts in bounds(local, (1,) * min(local, plan.chunks))
        for part in range(parts)
    ]
    own = np.eye(world, dtype=bool)[:, :, None]
    given = {OWN: own, OTHERS: ~own if split == 1 else True, ALL: True}

    def stage(experts: slice, start: float, stop: float, takes: str) -> Stage:
        first, end = ((table[..., experts] * share).astype(np.int64) for share in (start, stop))
        return Stage(experts, first, (end - first) * given[takes], takes)

    edges = sorted({0, len(units) - 1}) if plan.schedule == "collective" else []
    apart = [stage(*units[index], OWN) for index in edges]
    return [*apart[:1], *(stage(*unit, OTHERS if i in edges else ALL) for i, unit in enumerate(units)), *apart[1:]]


def sent_rows(table: np.ndarray, stage: Stage, me: Position) -> np.ndarray:
    """The stage's rows, among all that this rank routes, sorted by expert."""
    return _ranges(_starts(table[me])[:, stage.experts] + stage.first[me], stage.counts[me])


def repeated_rows(table: np.ndarray, me: Position) -> np.ndarray:
    """All that this rank routes, with a destination's rows once for each rank that splits its experts."""
    lengths = table[me].sum(-1)
    return _ranges(_starts(lengths).repeat(len(table)), lengths.repeat(len(table)))


def received_rows(table: np.ndarray, stage: Stage, me: Position) -> np.ndarray:
    """The stage's rows, grouped by expert, among all that would arrive if every rank sent its ``repeated_rows``."""
    in_rank_order = _starts(table[:, :, me.expert].swapaxes(0, 1)).swapaxes(0, 1)
    starts = in_rank_order[..., stage.experts] + stage.first[:, :, me.expert]
    return _ranges(np.moveaxis(starts, -1, 0), np.moveaxis(stage.taken(me), -1, 0))


def regrouping(stage: Stage, me: Position) -> np.ndarray:
    """The order that groups a stage's arrivals by expert, and its inverse. They are empty if there is no need."""
    counts = stage.taken(me)
    if counts.shape[-1] == 1 or np.count_nonzero(counts.any(-1)) <= 1:
        return np.empty((2, 0), dtype=np.int64)
    order = _ranges(np.moveaxis(_starts(counts), -1, 0), np.moveaxis(counts, -1, 0))
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return np.stack([order, inverse])


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum().reshape(lengths.shape) - lengths


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat((starts - _starts(lengths)).ravel(), lengths.ravel()) + np.arange(lengths.sum())
