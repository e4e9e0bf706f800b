"""Taking each stage's rows from the tokens, and adding the results up again: by indexing, or by fused kernels."""

import importlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mc2.autograd import moving
from mc2.backends.ascend import moe_operators
from mc2.core import devices
from mc2.core.errors import Mc2RuntimeError
from mc2.core.log import warn_once
from mc2.moe import stages
from mc2.moe.stages import ALL, OWN, Position, Stage
from mc2.ops import checking

_STAND_IN_WIDTH = 16  # one 32-byte block of an NPU's memory, in 16 bits


class Routes(NamedTuple):
    probs: Tensor  # [tokens, experts]
    map: Tensor  # the same shape, and true where a token goes to an expert
    top_k: int
    wants_kernels: bool  # --moe-permute-fusion, which MindSpeed's older name for it also sets


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> Sequence[Tensor]:
    """In one copy. Make it while the device is still idle, since it may wait for the device."""
    return torch.from_numpy(np.concatenate(arrays)).to(device, non_blocking=True).split([*map(len, arrays)])


def sorter_for(
    x: Tensor, routes: Routes, table: np.ndarray, plan: Sequence[Stage], me: Position, checked: bool
) -> "ByIndex | ByKernels":
    """Each rank may choose for itself, since both give the transfers the same rows."""
    rows = int(table[me].sum())
    if not routes.wants_kernels or not rows:
        return ByIndex(routes, table, plan, me)
    if devices.is_npu(x.device) and (reason := moe_operators.sorting_refusal(x, routes.probs, routes.top_k, rows)):
        warn_once(
            f"--moe-permute-fusion is not used, and the tokens are sorted by indexing: {reason}.", each_stage=True
        )
        return ByIndex(routes, table, plan, me)
    if checked:
        _check_kernels(x, routes, table, plan, me)
    return ByKernels(routes, table, plan, me)


def _check_kernels(x: Tensor, routes: Routes, table: np.ndarray, plan: Sequence[Stage], me: Position) -> None:
    """``--mc2-check``. Each rank compares alone, on tensors that are no part of the job's graph."""
    trains = torch.is_grad_enabled()

    def results(kind: type[ByIndex | ByKernels], dtype: torch.dtype) -> dict[str, Tensor]:
        inputs = tokens, probs = [each.detach().requires_grad_(trains) for each in (x.to(dtype), routes.probs)]
        sorter = kind(routes._replace(probs=probs), table, plan, me)
        weights, total = sorter.probs(), sorter.unsort(parts := sorter.sort(tokens))
        found = {"sorted tokens": torch.cat([*parts]), "sorted probabilities": weights[:, None], "sums": total}
        if trains:
            grads = torch.autograd.grad((total, weights), inputs, (tokens.detach(), weights.detach()))
            found |= {"tokens' gradients": grads[0], "probabilities' gradients": grads[1]}
        return found

    # The job's own hooks may move saved tensors away, or count them.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        found, expected = results(ByKernels, x.dtype), results(ByIndex, torch.promote_types(x.dtype, torch.float32))
    for name, rows in found.items():
        if fault := checking.fault_in_rows(rows.detach(), expected[name].detach().to(rows.dtype)):
            raise Mc2RuntimeError(
                f"mc2 check: the sorting kernels differ from indexing in the {name}, for tokens of shape "
                f"{tuple(x.shape)}: {fault}. Drop --moe-permute-fusion."
            )


class ByIndex:
    def __init__(self, routes: Routes, table: np.ndarray, plan: Sequence[Stage], me: Position) -> None:
        sent = upload([stages.sent_rows(table, stage, me) for stage in plan], routes.map.device)
        # The places that are set, sorted by expert. masked_select waits for the device, and an NPU sorts only floats.
        places = routes.map.t().flatten().float().argsort(descending=True, stable=True)
        self._places, self._probs, self._length = places[: table[me].sum()], routes.probs, len(routes.map)
        self._tokens = [self._places[index] % max(self._length, 1) for index in sent]

    def probs(self) -> Tensor:
        """Those of all the rows that this rank routes, sorted by expert."""
        return self._probs.t().flatten().index_select(0, self._places)

    def sort(self, x: Tensor) -> Sequence[Tensor]:
        """Each stage's rows."""
        return moving.spread(x, self._tokens)

    def unsort(self, parts: Sequence[Tensor]) -> Tensor:
        return moving.collect(parts, self._tokens, self._length)


class ByKernels:
    """Calls Megatron's ``permute`` and ``unpermute``, which lead to TransformerEngine's kernels or MindSpeed's.

    They sort by the columns of a routing map. So they get one whose columns are in the order of the stages.
    """

    def __init__(self, routes: Routes, table: np.ndarray, plan: Sequence[Stage], me: Position) -> None:
        self._megatron = importlib.import_module("megatron.core.transformer.moe.moe_utils")
        self._routes, self._rows, self._spans = routes, int(table[me].sum()), _spans(plan, me)
        self._map = routes.map if len(plan) == 1 else _map_by_stage(routes.map, table, plan, me)

    def probs(self) -> Tensor:
        """Apart from the tokens, which MindSpeed would cast to the probabilities' fp32.

        It also drops their gradient if the tokens need none, so the stand-in for the tokens needs one.
        """
        probs = self._routes.probs
        stand_in = probs.new_zeros(len(probs), _STAND_IN_WIDTH).requires_grad_(probs.requires_grad)
        return self._permute(stand_in, self._routes.map, probs.contiguous())[1]

    def sort(self, x: Tensor) -> Sequence[Tensor]:
        rows, _, self._index, *_ = self._permute(x.contiguous(), self._map, None)
        self._shape = x.shape
        return moving.cut(rows, self._spans)

    def unsort(self, parts: Sequence[Tensor]) -> Tensor:
        rows = moving.join(parts, self._spans)
        return self._megatron.unpermute(rows, self._index, self._shape, routing_map=self._map, fused=True)

    def _permute(self, x: Tensor, routing_map: Tensor, probs: Tensor | None) -> Any:
        return self._megatron.permute(x, routing_map.contiguous(), probs=probs, num_out_tokens=self._rows, fused=True)


def _is_repeat(stage: Stage) -> bool:
    """Whether the stage next to it holds its rows too."""
    return stage.takes == OWN and stage.is_split


def _spans(plan: Sequence[Stage], me: Position) -> list[moving.Span]:
    """Where each stage lies among the sorted rows."""
    lengths = [int(stage.counts[me].sum()) for stage in plan]
    starts = [*accumulate((0 if _is_repeat(s) else n for s, n in zip(plan, lengths, strict=True)), initial=0)]
    spans = []
    for index, stage in enumerate(plan):
        first = starts[index]
        if _is_repeat(stage):
            neighbour = index - 1 if index else 1
            first = starts[neighbour] + int(plan[neighbour].counts[me][: me.expert].sum())
        spans.append(moving.Span(slice(first, first + lengths[index]), _is_repeat(stage), is_kept=stage.takes == OWN))
    return spans


def _map_by_stage(routing_map: Tensor, table: np.ndarray, plan: Sequence[Stage], me: Position) -> Tensor:
    """It has a column for each stage, destination and expert. Their number does not depend on the batch."""
    numbers = np.arange(routing_map.shape[1]).reshape(table.shape[2:])
    is_own, columns = np.arange(len(numbers)) == me.expert, []
    for stage in (stage for stage in plan if not _is_repeat(stage)):
        given = slice(None) if stage.takes == ALL or stage.is_split else is_own == (stage.takes == OWN)
        first = stage.first[me]
        columns.append(np.stack([numbers[:, stage.experts], first, first + stage.counts[me]])[:, given].reshape(3, -1))
    experts, first, end = upload([*np.concatenate(columns, axis=1).astype(np.int32)], routing_map.device)
    by_stage = routing_map.index_select(1, experts)
    if len(experts) == numbers.size:
        return by_stage
    # Each stage has a part of an expert's rows. An NPU would leave a running total of int64 to its slow AI CPU.
    position = by_stage.cumsum(0, dtype=torch.int32)
    return by_stage & (position > first) & (position <= end)
