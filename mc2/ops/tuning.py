"""``--mc2-tune``: time the candidates when a group first meets a shape, and have the group agree on one."""

import os
import statistics
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from mc2.backends import schedules
from mc2.core import collectives, devices, files, state
from mc2.core.call import ALL_REDUCE, ASCEND, REFERENCE, SERIAL, BackendPlan, SharedCall
from mc2.core.config import Settings
from mc2.core.errors import Mc2ValueError
from mc2.core.log import logger
from mc2.ops import plan_file

FASTEST = "the fastest when tuned"
_REPEATS = 3
_CHUNKS = (1, 2, 4, 8)
# The fixed rule keeps its place unless another candidate wins by more than timing noise.
_WINNING_MARGIN = 0.97

_agreed: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[Any, ...], BackendPlan]] = weakref.WeakKeyDictionary()


def applies(call: SharedCall, settings: Settings, by_rule: BackendPlan) -> bool:
    """Explicit settings win over tuning. A plan would not suit other uneven sizes, or other overlapped work."""
    return settings.leaves_plan_to_mc2 and by_rule != REFERENCE and not (call.has_overlapped_work or call.is_uneven)


def tuned_plan(
    call: SharedCall, file: str | os.PathLike[str], by_rule: BackendPlan, execute: Callable[[BackendPlan], object]
) -> BackendPlan:
    rows = 1 << (call.rows - 1).bit_length()
    agreed = _agreed.setdefault(call.group, {})
    shape = f"{call.op} rows<={rows} k={call.k} n={call.n} {call.precision}"
    # The operators may refuse some row counts of a shape, and only some of its calls can be cut by features.
    key = (file, shape, call.device.type, by_rule == ASCEND, schedules.can_take("features", call))
    if key not in agreed:
        state.slow_calls += 1
        agreed[key] = _agree(call, files.user_path(file), shape, by_rule, execute)
    return agreed[key]


def _agree(
    call: SharedCall, path: Path, shape: str, by_rule: BackendPlan, execute: Callable[[BackendPlan], object]
) -> BackendPlan:
    """Ranks may see different files, so none decides alone: all take the plan of the lowest rank that has one."""
    machine = f"{devices.hardware_name(call.device)}, {dist.get_backend(call.group)}, {len(call.shards)} ranks"
    stored = problem = None
    try:
        stored = plan_file.read(path, machine, shape)
    except ValueError as error:
        problem = str(error)
    views = collectives.share((stored, problem), call.group, call.device)
    for rank, (_, problem) in enumerate(views):
        if problem:
            raise Mc2ValueError(f"on rank {rank} of the group, {problem}")
    for plan in (BackendPlan(*fields) for fields, _ in views if fields):
        if _can_run(plan, call, by_rule):
            return plan

    seconds = _time(call, _candidates(call, by_rule), execute)
    best = min(seconds, key=lambda plan: seconds[plan] * (_WINNING_MARGIN if plan == by_rule else 1))
    if call.group.rank() == 0:
        try:
            plan_file.add(path, machine, shape, best, {str(plan): round(s * 1e3, 3) for plan, s in seconds.items()})
        except (OSError, ValueError) as error:
            # Raising on this rank alone would leave its peers waiting.
            logger.warning("the plan for %s is in use, but could not be kept in %s: %s", shape, path, error)
    return best


def _can_run(plan: BackendPlan, call: SharedCall, by_rule: BackendPlan) -> bool:
    if plan == ASCEND:
        return by_rule == ASCEND
    return schedules.can_take(plan.schedule, call)


def _candidates(call: SharedCall, by_rule: BackendPlan) -> list[BackendPlan]:
    plans = [by_rule, REFERENCE, SERIAL]
    # An all-reduce's chunked schedule is its collective one.
    names = ("collective", "direct") if call.op == ALL_REDUCE else ("collective", "direct", "chunked", "features")
    plans += [BackendPlan("pipelined", name, chunks) for name in names for chunks in _CHUNKS]
    return [plan for plan in dict.fromkeys(plans) if _can_run(plan, call, by_rule)]


def _time(
    call: SharedCall, plans: list[BackendPlan], execute: Callable[[BackendPlan], object]
) -> dict[BackendPlan, float]:
    """Each plan's median time on its slowest rank. Every rank gets the same figures."""
    samples: list[list[float]] = [[] for _ in plans]
    for _ in range(1 + _REPEATS):
        for plan, times in zip(plans, samples, strict=True):
            devices.line_up(call.group, call.device)
            start = time.perf_counter()
            execute(plan)
            devices.synchronize(call.device)
            times.append(time.perf_counter() - start)
    medians = collectives.share([statistics.median(times[1:]) for times in samples], call.group, call.device)
    return dict(zip(plans, map(max, zip(*medians, strict=True)), strict=True))
