"""Dispatch, experts and combine, stage by stage. Every rank runs every stage, even one in which it has no rows."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.autograd.moving import Send, collect, reorder, spread, start
from mc2.backends import scaled
from mc2.backends.ascend.moe_operators import Form
from mc2.backends.exchange import Wait
from mc2.backends.grouped import Groups
from mc2.core.call import ASCEND, COMBINE, DISPATCH, EXPERTS, GATHER, NO_COMPUTE, REFERENCE, ParallelContext, SharedCall
from mc2.layers.experts.grouped import Fused, Halfway
from mc2.moe import stages
from mc2.moe.experts import Experts
from mc2.ops import all_to_all, dispatch
from mc2.ops.all_to_all import Link, Route


class ExpertGroups(NamedTuple):
    parallel: ParallelContext  # its group holds all the experts
    tensor: ProcessGroup | None = None  # the ranks that split each expert, if there are several
    both: ProcessGroup | None = None


class _Facts(NamedTuple):
    """What may differ between the ranks, and decides which transfers they all must join."""

    needs_gradient: tuple[bool, ...]  # the input, the probabilities, and the experts' two linears
    has_addons: bool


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
    parallel, group, hidden = groups.parallel, groups.parallel.group, x.shape[1]
    call = SharedCall(DISPATCH, (0,) * group.size(), hidden, hidden, x.dtype, x.device, group, EXPERTS)
    call = call._replace(keep_gathered=torch.is_grad_enabled())  # so a recomputation is checked too, with its backward
    if parallel.settings.precision == "fp8":
        scaled.require_fp8(x.device)
    # The places that are set, sorted by expert. masked_select would wait for the device, and an NPU sorts only floats.
    places = routing_map.t().flatten().float().argsort(descending=True, stable=True)
    needs = (x.requires_grad, probs.requires_grad, *experts.trains())
    mine = _Facts(tuple(need and torch.is_grad_enabled() for need in needs), experts.has_addons())
    table, facts = _share_counts(routing_map, mine, groups)
    form = Form(experts.top_k, experts.widths, _obstacle(experts, groups, facts))
    route = all_to_all.route_for(call, parallel, table, form)
    transfers = _Transfers(route, groups.tensor, trains=any(any(fact.needs_gradient) for fact in facts))

    plan = stages.cut(table, route.decision.plan)
    indices = _upload(table, plan, transfers.tp_rank, group.rank(), x.device)
    places = places[: table[transfers.tp_rank, group.rank()].sum()]
    tokens = [places[index.sent] % max(len(x), 1) for index in indices]
    wait_for_probs = transfers.start_probs(probs.t().flatten().index_select(0, places), table)
    link, by_kernel = route.link, parallel.settings.wants_operators(x.device)

    def run_stage(
        stage: stages.Stage, index: _Indices, rows: Tensor, weights: Tensor, fused: Fused, halfway: Halfway
    ) -> Tensor:
        counts = stage.counts[:, :, group.rank()].sum((0, 1)).tolist()
        return experts(rows, weights, stage.experts, Groups(counts, index.ends if by_kernel else None), fused, halfway)

    def run_shared() -> Tensor | None:
        # The view keeps its backward in this place. Megatron would move its first part ahead of every transfer.
        return shared_expert and link.computed(shared_expert().view_as(x))

    if route.decision.plan == ASCEND:
        (stage,), (index,) = plan, indices
        shared = run_shared()
        fused = [partial(all_to_all.fused_product, route, op, table[0], index[2:4]) for op in (DISPATCH, COMBINE)]
        # The probabilities arrive before an operator starts, so the operator never shares its communicator.
        weights = wait_for_probs().index_select(0, index.received)
        parts = [run_stage(stage, index, spread(x, tokens)[0], weights, fused, None)]
    else:
        dispatches = _Dispatches(transfers, link, plan, spread(x, tokens))
        shared = run_shared()
        returning = []
        stage_probs = spread(wait_for_probs(), [index.received for index in indices])
        for stage, index, weights in zip(plan, indices, stage_probs, strict=True):
            rows, halfway = dispatches.take(stage)
            rows = reorder(transfers.across_tensor_ranks(rows, stage.counts), index.order, index.inverse)
            rows = link.computed(run_stage(stage, index, rows, weights, (None, None), halfway))
            dispatches.keep_ahead()  # if the experts did not call back, the ranks' transfers still have one order
            rows = transfers.sum_over_tensor_ranks(reorder(rows, index.inverse, index.order), stage.counts)
            returning.append(transfers.start(COMBINE, stage, rows))
        parts = [returning.pop(0)() for _ in plan]
    out = collect(parts, tokens, len(x))
    return out if shared is None else out + shared


def _share_counts(routing_map: Tensor, facts: _Facts, groups: ExpertGroups) -> tuple[np.ndarray, set[_Facts]]:
    """The table, and the ranks' facts. This is the layer's one wait for the device."""
    world, group = groups.parallel.group.size(), groups.both or groups.parallel.group
    flags = (facts.has_addons, *facts.needs_gradient)
    # As one number, because a list would need a copy to the device. An NPU would pad int64 on its slow AI CPU.
    packed = sum(flag << i for i, flag in enumerate(flags))
    mine = torch.nn.functional.pad(routing_map.sum(0, dtype=torch.int32), (0, 1), value=packed)
    call = SharedCall(GATHER, (1,) * group.size(), len(mine), len(mine), mine.dtype, mine.device, group, NO_COMPUTE)
    with dispatch.moving(call, groups.parallel._replace(group=group, layer="expert_counts"), mine[None]) as wait:
        everyone = wait()
    counts = everyone.cpu().numpy().astype(np.int64).reshape(world, group.size() // world, -1).swapaxes(0, 1)
    unpacked = ([bool(word >> i & 1) for i in range(len(flags))] for word in set(counts[..., -1].flat))
    table = counts[..., :-1].reshape(len(counts), world, world, -1)
    return table, {_Facts(tuple(needs), has_addons) for has_addons, *needs in unpacked}


def _obstacle(experts: Experts, groups: ExpertGroups, facts: set[_Facts]) -> str | None:
    """Why the vendor's operators cannot run this kind of layer. It is the same on every rank."""
    if groups.tensor:
        return "the MoE operators take no expert tensor parallelism"
    if not experts.is_grouped:
        # Without MindSpeed, that flag would ask for a CUDA package.
        advice = "add --moe-grouped-gemm" if "mindspeed" in sys.modules else "run with MindSpeed, which supplies them"
        return f"the MoE operators take only grouped experts: {advice}"
    if any(fact.has_addons for fact in facts):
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


def _for_probs(route: Route, probs: Tensor) -> Route:
    return route.bare(k=1, n=1, dtype=probs.dtype).decided(layer="expert_probs")._replace(in_fp8=False)


class _Transfers:
    """With expert tensor parallelism, the ranks that split an expert then swap what each has received."""

    def __init__(self, route: Route, tensor_group: ProcessGroup | None, trains: bool) -> None:
        self._route, self._trains, self._rank = route, trains, route.call.group.rank()
        self.tp_rank, self._tp_size = (tensor_group.rank(), tensor_group.size()) if tensor_group else (0, 1)
        inner = route.bare(group=tensor_group or route.call.group)._replace(link=Link())
        self._inner = inner.decided(exposed_because="the transfers of expert tensor parallelism are not overlapped")
        self._last: Wait | None = None

    def start(self, op: str, stage: stages.Stage, rows: Tensor) -> Wait:
        if stage.is_local:
            return lambda: rows
        send = partial(all_to_all.start, self._route, op, stage.counts[self.tp_rank].sum(-1))
        return self._in_turn(rows, send, op == COMBINE and self._trains)

    def start_probs(self, probs: Tensor, table: np.ndarray) -> Wait:
        route = _for_probs(self._route, probs)
        if route.decision.plan != REFERENCE:
            route = route.decided(reason="they travel ahead of the rows", exposed_because="")
        arrived = self._in_turn(probs, partial(all_to_all.start, route, DISPATCH, table[self.tp_rank].sum(-1)))
        return lambda: self.across_tensor_ranks(arrived(), table, is_probs=True)

    def _in_turn(self, rows: Tensor, send: Send, needs_backward: bool = False) -> Wait:
        """Where a start blocks, the wait for the transfer before it comes here, so that backward takes turns too."""
        if not self._route.link.blocks:
            return start(rows, send, needs_backward)
        if self._last:
            self._last()
        self._last = cache(start(rows, send, needs_backward))
        return self._last

    def across_tensor_ranks(self, rows: Tensor, table: np.ndarray, is_probs: bool = False) -> Tensor:
        """An all-gather of uneven shards, which only an all-to-all does on every backend."""
        if self._tp_size == 1:
            return rows
        route = _for_probs(self._inner, rows) if is_probs else self._inner
        send = partial(all_to_all.start, route, DISPATCH, self._inner_counts(table))
        return start(torch.cat([rows] * self._tp_size), send)()

    def sum_over_tensor_ranks(self, rows: Tensor, table: np.ndarray) -> Tensor:
        if self._tp_size == 1:
            return rows
        terms = start(rows, partial(all_to_all.start, self._inner, COMBINE, self._inner_counts(table)))()
        return terms.view(self._tp_size, len(terms) // self._tp_size, terms.shape[1]).sum(0)

    def _inner_counts(self, table: np.ndarray) -> np.ndarray:
        return table[:, :, self._rank].sum((1, 2))[:, None].repeat(self._tp_size, 1)


class _Dispatches:
    """All start at once, unless a start blocks. Then only the last one would be hidden, so the transfers take turns.

    link     | in 0 | in 1 | out 0 | in 2 | out 1 | out 2 |
    experts  | own  |  0   |      1       |   2   |  own  |
    """

    def __init__(self, transfers: _Transfers, link: Link, plan: Sequence[stages.Stage], rows: Sequence[Tensor]) -> None:
        self._transfers, self._link, self._unsent = transfers, link, deque(zip(plan, rows, strict=True))
        self._arriving: deque[Wait] = deque()
        self._follows_a_combine, self._is_grad_enabled = False, torch.is_grad_enabled()
        self.keep_ahead()

    def take(self, stage: stages.Stage) -> tuple[Tensor, Halfway]:
        """The next stage's rows, and what to call in the middle of its work."""
        rows = self._arriving.popleft()()
        if stage.is_local or not self._unsent:
            return rows, None
        if self._follows_a_combine:
            return rows, self._halfway
        self._follows_a_combine = True
        self.keep_ahead()
        return rows, None

    def _halfway(self, rows: Tensor) -> None:
        if torch.is_grad_enabled() == self._is_grad_enabled:  # inside a checkpoint, a transfer would have no backward
            self._link.computed(rows)
            self.keep_ahead()

    def keep_ahead(self) -> None:
        if self._arriving:
            return
        while self._unsent:
            stage, rows = self._unsent.popleft()
            self._arriving.append(self._transfers.start(DISPATCH, stage, rows))
            if self._link.blocks and not stage.is_local:
                return
