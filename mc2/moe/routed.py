"""Dispatch, experts and combine, stage by stage. Every rank runs every stage, even one in which it has no rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.backends import scaled
from mc2.backends.exchange import Wait
from mc2.backends.grouped import Groups
from mc2.core import collectives
from mc2.core.call import ASCEND, COMBINE, DISPATCH, EXPERTS, NO_STEP, BackendPlan, ParallelContext, SharedCall
from mc2.moe import stages
from mc2.moe.experts import Experts
from mc2.moe.functions import collect, reorder, spread, start
from mc2.ops import all_to_all, checking

_SERIAL = BackendPlan("pipelined", "serial")


class ExpertGroups(NamedTuple):
    parallel: ParallelContext  # its group holds all the experts
    tensor: ProcessGroup | None = None  # the ranks that split each expert, if there are several
    both: ProcessGroup | None = None


class _Facts(NamedTuple):
    """What may differ between the ranks, and decides which transfers they all must join."""

    needs_gradient: tuple[bool, ...]  # the input, the probabilities, and the experts' two linears
    has_parts: bool


class _Indices(NamedTuple):
    """One stage's, on the device."""

    sent: Tensor
    received: Tensor
    order: Tensor
    inverse: Tensor
    ends: Tensor


def run(
    x: Tensor,
    probs: Tensor,
    routing_map: Tensor,
    experts: Experts,
    groups: ExpertGroups,
    shared_expert: Callable[[], Tensor] | None,
) -> Tensor:
    """``x`` is ``[tokens, hidden]``. ``probs`` and ``routing_map`` are ``[tokens, experts]``."""
    parallel, world = groups.parallel, groups.parallel.group.size()
    call = SharedCall(
        op=DISPATCH,
        shards=(0,) * world,
        k=x.shape[1],
        n=experts.width,
        dtype=x.dtype,
        device=x.device,
        group=parallel.group,
        step=EXPERTS,
        has_overlapped_work=shared_expert is not None,
    )
    if parallel.settings.precision == "fp8":
        scaled.require_fp8(x.device)
    checked = checking.agree_if_due(call, parallel.settings)
    # The places that are set, sorted by expert. masked_select would wait for the device, and an NPU sorts only floats.
    places = routing_map.t().flatten().float().argsort(descending=True, stable=True)
    needs = (x.requires_grad, probs.requires_grad, *experts.trains())
    mine = _Facts(tuple(need and torch.is_grad_enabled() for need in needs), experts.has_parts())
    table, facts = _share_counts(routing_map, mine, groups.both or parallel.group, world)
    choice = all_to_all.choose(call, parallel, table, experts.top_k, _obstacle(experts, groups, facts), checked)
    transfers = _Transfers(choice, groups.tensor, trains=any(any(fact.needs_gradient) for fact in facts))

    plan = stages.cut(table, choice.plan)
    indices = _upload(table, plan, transfers.tp_rank, parallel.group.rank(), x.device)
    places = places[: table[transfers.tp_rank, parallel.group.rank()].sum()]
    tokens = [places[index.sent] % max(len(x), 1) for index in indices]
    riding = transfers.start_rider(probs.t().flatten().index_select(0, places), table)
    by_kernel = parallel.settings.wants_operators(x.device)

    def run_stage(stage: stages.Stage, index: _Indices, rows: Tensor, weights: Tensor, *fused: Any) -> Tensor:
        counts = stage.counts[:, :, parallel.group.rank()].sum((0, 1)).tolist()
        return experts(rows, weights, stage.experts, Groups(counts, index.ends if by_kernel else None), *fused)

    if choice.plan == ASCEND:
        (stage,), (index,) = plan, indices
        shared = shared_expert and shared_expert()
        fused = [partial(all_to_all.fused_product, choice, op, table[0], index[2:4]) for op in (DISPATCH, COMBINE)]
        # The rider has arrived before an operator starts, so that never shares its communicator.
        parts = [run_stage(stage, index, *spread(x, tokens), riding().index_select(0, index.received), fused)]
    else:
        arriving = [transfers.start(DISPATCH, *pair) for pair in zip(plan, spread(x, tokens), strict=True)]
        shared = shared_expert and shared_expert()
        returning = []
        for stage, index, weights in zip(plan, indices, spread(riding(), [i.received for i in indices]), strict=True):
            rows = reorder(transfers.across_tensor_ranks(arriving.pop(0)(), stage.counts), index.order, index.inverse)
            rows = reorder(run_stage(stage, index, rows, weights), index.inverse, index.order)
            returning.append(transfers.start(COMBINE, stage, transfers.sum_over_tensor_ranks(rows, stage.counts)))
        parts = [returning.pop(0)() for _ in plan]
    out = collect(parts, tokens, len(x))
    return out if shared is None else out + shared.view_as(out)


def _share_counts(
    routing_map: Tensor, facts: _Facts, group: ProcessGroup, world: int
) -> tuple[np.ndarray, set[_Facts]]:
    """The table, and the ranks' facts. This is the layer's one wait for the device."""
    flags = (facts.has_parts, *facts.needs_gradient)
    # As one number, because a list would need a copy to the device.
    mine = torch.nn.functional.pad(routing_map.sum(0), (0, 1), value=sum(flag << i for i, flag in enumerate(flags)))
    everyone = mine.new_empty(group.size() * len(mine))
    collectives.all_gather(everyone, mine, group)
    counts = everyone.cpu().numpy().reshape(world, group.size() // world, -1).swapaxes(0, 1)
    unpacked = ([bool(word >> i & 1) for i in range(len(flags))] for word in set(counts[..., -1].flat))
    table = counts[..., :-1].reshape(len(counts), world, world, -1)
    return table, {_Facts(tuple(needs), has_parts) for has_parts, *needs in unpacked}


def _obstacle(experts: Experts, groups: ExpertGroups, facts: set[_Facts]) -> str | None:
    """Why the layer's form keeps it from the vendor's operators. It is the same on every rank."""
    if groups.tensor:
        return "the MoE operators take no expert tensor parallelism"
    if not experts.is_grouped:
        return "the MoE operators take only grouped experts (--moe-grouped-gemm)"
    if any(fact.has_parts for fact in facts):
        return "the MoE operators take no adapters, and no eight bits"
    return "the ranks differ in which gradients they need" if len(facts) > 1 else None


def _upload(
    table: np.ndarray, plan: Sequence[stages.Stage], tp_rank: int, rank: int, device: torch.device
) -> list[_Indices]:
    """In one copy, while the device is still idle."""
    arrays = [
        array
        for stage in plan
        for array in (
            stages.sent_rows(table, stage, tp_rank, rank),
            stages.received_rows(table, stage, rank),
            *stages.regrouping(stage, rank),
            stage.counts[:, :, rank].sum((0, 1)).cumsum(),
        )
    ]
    tensors = torch.from_numpy(np.concatenate(arrays)).to(device, non_blocking=True).split([*map(len, arrays)])
    return [_Indices(*tensors[first : first + 5]) for first in range(0, len(tensors), 5)]


class _Transfers:
    """With expert tensor parallelism, the ranks that split an expert then swap what each has received."""

    def __init__(self, choice: all_to_all.Choice, tensor_group: ProcessGroup | None, trains: bool) -> None:
        self._choice, self._trains, self._rank = choice, trains, choice.call.group.rank()
        self.tp_rank, self._tp_size = (tensor_group.rank(), tensor_group.size()) if tensor_group else (0, 1)
        self._inner = choice._replace(
            call=choice.call._replace(group=tensor_group or choice.call.group, step=NO_STEP),
            plan=_SERIAL,
            exposed_because="the transfers of expert tensor parallelism are not overlapped",
        )

    def start(self, op: str, stage: stages.Stage, rows: Tensor) -> Wait:
        if stage.is_local:
            return lambda: rows
        send = partial(all_to_all.start, self._choice, op, stage.counts[self.tp_rank].sum(-1))
        return start(rows, send, op == COMBINE and self._trains)

    def start_rider(self, probs: Tensor, table: np.ndarray) -> Wait:
        arrived = start(
            probs, partial(all_to_all.start_rider, self._choice.call, DISPATCH, table[self.tp_rank].sum(-1))
        )
        return lambda: self.across_tensor_ranks(arrived(), table, is_rider=True)

    def across_tensor_ranks(self, rows: Tensor, table: np.ndarray, is_rider: bool = False) -> Tensor:
        """An all-gather of uneven shards, which only an all-to-all does on every backend."""
        if self._tp_size == 1:
            return rows
        send = partial(all_to_all.start_rider, self._inner.call) if is_rider else partial(all_to_all.start, self._inner)
        return start(torch.cat([rows] * self._tp_size), partial(send, DISPATCH, self._inner_counts(table)))()

    def sum_over_tensor_ranks(self, rows: Tensor, table: np.ndarray) -> Tensor:
        if self._tp_size == 1:
            return rows
        terms = start(rows, partial(all_to_all.start, self._inner, COMBINE, self._inner_counts(table)))()
        return terms.view(self._tp_size, len(terms) // self._tp_size, terms.shape[1]).sum(0)

    def _inner_counts(self, table: np.ndarray) -> np.ndarray:
        return table[:, :, self._rank].sum((1, 2))[:, None].repeat(self._tp_size, 1)
