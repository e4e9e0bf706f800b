"""Dispatch, experts and combine, stage by stage. Every rank runs every stage, even one in which it has no rows."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mc2.autograd.moving import reorder, spread
from mc2.backends import scaled
from mc2.backends.ascend.moe_operators import Form
from mc2.backends.grouped import Groups
from mc2.core.call import ASCEND, COMBINE, DISPATCH, EXPERTS, ParallelContext, SharedCall
from mc2.moe import counts, sorting, stages
from mc2.moe.experts import Experts
from mc2.moe.stages import OWN, Position, Stage
from mc2.moe.traffic import Channel, Hop, Hops, Traffic
from mc2.ops import all_to_all
from mc2.ops.all_to_all import Link, Route

SPLIT_NAME = "expert_tp"  # in the report, for the transfers between the ranks that split an expert
_ONE_COMMUNICATOR = "HCCL_OP_EXPANSION_MODE=AIV runs no communicators in parallel, and split experts use several"


class ExpertGroups(NamedTuple):
    parallel: ParallelContext  # its group holds all the experts
    tensor: ProcessGroup | None = None  # the ranks that split each expert, if there are several
    both: ProcessGroup | None = None

    @property
    def everyone(self) -> ProcessGroup:
        return self.both or self.parallel.group


class SharedExpert(NamedTuple):
    run: Callable[[], Tensor]
    group: ProcessGroup  # of its linears' transfers


class _Indices(NamedTuple):
    """One stage's, on the device."""

    probs: Tensor  # among this rank's own, or among those that arrive
    order: Tensor
    inverse: Tensor
    ends: Tensor


def run(
    x: Tensor, routes: sorting.Routes, experts: Experts, groups: ExpertGroups, shared_expert: SharedExpert | None
) -> Tensor:
    """``x`` is ``[tokens, hidden]``."""
    parallel, group, hidden = groups.parallel, groups.parallel.group, x.shape[1]
    call = SharedCall(DISPATCH, (0,) * group.size(), hidden, hidden, x.dtype, x.device, group, EXPERTS)
    call = call._replace(keep_gathered=torch.is_grad_enabled())  # so a recomputation is checked too, with its backward
    if parallel.settings.precision == "fp8":
        scaled.require_fp8(x.device)
    mine = counts.facts_of(x, routes.probs, experts)
    table, anyone, _ = agreed = counts.share(routes.map, mine, parallel._replace(group=groups.everyone), group.size())
    form = Form(routes.top_k, experts.widths, _obstacle(experts, groups, agreed))
    must_block = _ONE_COMMUNICATOR if groups.tensor and anyone.runs_one_communicator else None
    route = all_to_all.route_for(call, parallel, table, form, must_block)

    me = Position(groups.tensor.rank() if groups.tensor else 0, group.rank())
    plan = stages.cut(table, route.decision.plan)
    repeated, indices = _upload(table, plan, me, x.device)
    sorter = sorting.sorter_for(x, routes, table, plan, me, route.decision.checked)
    # Otherwise every dispatch starts at once, which keeps the link busier. A gather's copies would then all be held.
    takes_turns = bool(groups.tensor) or anyone.has_one_queue or route.blocks
    within = route.on(groups.tensor, SPLIT_NAME) if groups.tensor else None
    hops = Hops(route, within, me, takes_turns, (anyone.needs.input, any(anyone.needs)))
    for_probs = Channel(takes_turns) if groups.tensor else hops.outer
    probs_route = route.for_probs(groups.everyone, routes.probs.dtype)
    links = {hops.outer.link, hops.inner.link, for_probs.link}

    def groups_of(stage: Stage, index: _Indices) -> Groups:
        by_kernel = parallel.settings.wants_operators(x.device)
        return Groups(stage.taken(me).sum((0, 1)).tolist(), index.ends if by_kernel else None)

    @cache
    def shared_output() -> Tensor | None:
        # The view keeps its backward in this place. Megatron would move its first part ahead of every transfer.
        return shared_expert and _computed(links, shared_expert.run().view_as(x), len(x))

    if shared_expert and not _may_run_beside(shared_expert.group, groups, anyone):
        shared_output()
    send_probs = _probs_hop(probs_route, for_probs, table, anyone.needs.probs)
    weights_of = _start_probs(sorter.probs(), send_probs, repeated, plan, indices)

    def run_stage(stage: Stage, index: _Indices, weights: Tensor) -> None:
        taken = groups_of(stage, index)
        before, after = experts.halves(taken)
        since_last_start = before + after

        def halfway(rows: Tensor) -> None:
            nonlocal since_last_start
            if traffic.can_start():
                _computed(links, rows, before, in_backward=anyone.needs.input or mine.needs.first_linears)
                since_last_start = after
                traffic.halfway()

        rows = reorder(traffic.take(), index.order, index.inverse)
        rows = experts(rows, weights, stage.experts, taken, (None, None), halfway if takes_turns else None)
        rows = reorder(_computed(links, rows, since_last_start), index.inverse, index.order)
        traffic.give_back(stage, rows)

    if route.decision.plan == ASCEND:
        (stage,), (index,) = plan, indices
        shared = shared_output()
        fused = [partial(all_to_all.fused_product, route, op, table[0], index[1:3]) for op in (DISPATCH, COMBINE)]
        # The probabilities arrive before an operator starts, so the operator never shares its communicator.
        weights = weights_of(0)
        parts = [experts(sorter.sort(x)[0], weights, stage.experts, groups_of(stage, index), fused, None)]
    else:
        traffic = Traffic(hops, plan, sorter.sort(x))
        shared = shared_output()
        for number, (stage, index) in enumerate(zip(plan, indices, strict=True)):
            run_stage(stage, index, weights_of(number))
        parts = traffic.results()
    out = sorter.unsort(parts)
    return out if shared is None else out + shared


def _may_run_beside(group: ProcessGroup, groups: ExpertGroups, anyone: counts.Facts) -> bool:
    """Whether a linear's transfers may run while the layer's are in flight. A fused operator needs its group free."""
    is_taken = group in (groups.parallel.group, groups.tensor, groups.both)
    return group.size() == 1 or not (is_taken or anyone.runs_one_communicator)


def _computed(links: set[Link], rows: Tensor, count: int, in_backward: bool = True) -> Tensor:
    """``count`` rows have just been multiplied, which gave these. That hides what is in flight, in both passes."""
    for link in links if count else ():
        link.work()
        if in_backward and rows.requires_grad:
            rows.register_hook(link.work)
    return rows


def _probs_hop(route: Route, channel: Channel, table: np.ndarray, needs_backward: bool) -> Hop:
    """They are small, so one transfer takes them to every rank that splits their expert."""
    sent = table.sum(-1).swapaxes(0, 1).reshape(-1, table.shape[2]).repeat(len(table), axis=1)
    return partial(channel.start, route, DISPATCH, sent, needs_backward)


def _start_probs(
    probs: Tensor, send: Hop, repeated: Tensor, plan: Sequence[Stage], indices: Sequence[_Indices]
) -> Callable[[int], Tensor]:
    """The result gives a stage's probabilities. It waits only for a stage that has other ranks' rows."""
    arrived = send(spread(probs, [repeated])[0] if plan[0].is_split else probs)

    @cache
    def by_stage(is_own: bool) -> dict[int, Tensor]:
        numbers = [number for number, stage in enumerate(plan) if (stage.takes == OWN) == is_own]
        parts = spread(probs if is_own else arrived(), [indices[number].probs for number in numbers])
        return dict(zip(numbers, parts, strict=True))

    return lambda number: by_stage(plan[number].takes == OWN)[number]


def _obstacle(experts: Experts, groups: ExpertGroups, agreed: counts.Shared) -> str | None:
    """Why the vendor's operators cannot run this kind of layer. It is the same on every rank."""
    if groups.tensor:
        return "the MoE operators take no expert tensor parallelism"
    if not experts.is_grouped:
        # Without MindSpeed, that flag would ask for a CUDA package.
        advice = "add --moe-grouped-gemm" if "mindspeed" in sys.modules else "run with MindSpeed, which supplies them"
        return f"the MoE operators take only grouped experts: {advice}"
    if agreed.anyone.has_addons:
        return "the MoE operators take no adapters, and no eight bits"
    return "the ranks differ in which gradients they need" if agreed.needs_differ else None


def _upload(
    table: np.ndarray, plan: Sequence[Stage], me: Position, device: torch.device
) -> tuple[Tensor, list[_Indices]]:
    """The probabilities to send if the experts are split, and each stage's indices."""
    arrays = [stages.repeated_rows(table, me) if plan[0].is_split else np.empty(0, dtype=np.int64)]
    for stage in plan:
        probs = (stages.sent_rows if stage.takes == OWN else stages.received_rows)(table, stage, me)
        arrays += [probs, *stages.regrouping(stage, me), stage.taken(me).sum((0, 1)).cumsum()]
    repeated, *rest = sorting.upload(arrays, device)
    return repeated, [_Indices(*rest[first : first + 4]) for first in range(0, len(rest), 4)]
