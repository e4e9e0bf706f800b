"""Overlap on torch.distributed, for any device, dtype and group size. The schedules are in their own modules."""

import torch.distributed as dist
from torch import Tensor

from mc2.backends import chunked, direct
from mc2.core.call import ALL_REDUCE, BackendPlan, Meanwhile, SharedCall
from mc2.core.config import Settings

# Every piece packs the weight again, which costs about as much as 20 more rows.
_CPU_PIECE_ROWS = 256
_CPU_PIECE_BYTES = 512 * 1024
# An accelerator needs far larger pieces to fill its cores and to outweigh a collective's launch.
_ACCELERATOR_PIECE_ROWS = 2048
_MOST_CHUNKS = 4


def refusal(call: SharedCall) -> str | None:
    if len(call.shards) == 1:
        return "the group has one rank, so nothing is transferred"
    if 0 in (call.rows, call.k, call.n):
        return "the input is empty"
    if call.is_uneven and not can_send_directly(call):
        return "uneven shards are sent directly, which gloo does only for CPU tensors"
    return None


def can_send_directly(call: SharedCall) -> bool:
    """gloo sends only CPU tensors."""
    return call.device.type == "cpu" or dist.get_backend(call.group) != "gloo"


def plan_for(call: SharedCall, settings: Settings) -> BackendPlan:
    """The fixed rule: the settings where they are given, and otherwise the device and the shape."""
    schedule = settings.schedule
    if schedule == "serial":
        return BackendPlan("pipelined", "serial" if can_send_directly(call) else "collective", 1)
    if call.is_uneven and (schedule == "collective" or call.device.type != "cpu"):
        schedule = "direct"  # a collective would send padding
    elif not can_send_directly(call) or (schedule == "auto" and call.device.type != "cpu"):
        schedule = "collective"
    elif schedule == "auto":
        left_to_mc2 = settings.backend == "auto" and settings.chunks is None
        schedule = "serial" if left_to_mc2 and _longest_block(call) < _CPU_PIECE_ROWS else "direct"
    return BackendPlan("pipelined", schedule, 1 if schedule == "serial" else settings.chunks or _chunks(call, schedule))


def _chunks(call: SharedCall, schedule: str) -> int:
    if call.has_meanwhile:
        return 1
    rows = call.rows if schedule == "collective" else _longest_block(call)
    if call.device.type == "cpu":
        most = min(rows // _CPU_PIECE_ROWS, rows * call.row_bytes // _CPU_PIECE_BYTES)
    else:
        most = rows // _ACCELERATOR_PIECE_ROWS
    # A chunked all-reduce exposes a piece at both ends, and a short shard hides less, so both need smaller pieces.
    finer = call.is_uneven or (call.op == ALL_REDUCE and schedule == "collective")
    count = max(1, min(most, _MOST_CHUNKS * (2 if finer else 1)))
    # A direct all-reduce's pieces rise and fall, and one more in the middle makes those at the ends smaller.
    return count | 1 if call.op == ALL_REDUCE and schedule == "direct" else count


def _longest_block(call: SharedCall) -> int:
    """The most rows that one rank owns in a direct exchange."""
    return call.rows // len(call.shards) if call.op == ALL_REDUCE else max(call.shards)


def start_all_gather(call: SharedCall, plan: BackendPlan, x: Tensor) -> direct.WholeGather | chunked.Gather:
    """Begin a bare gather. Its ``wait()`` returns every rank's rows."""
    return chunked.Gather(call, x) if plan.schedule == "collective" else direct.WholeGather(call, x)


def all_gather_matmul(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
    return (chunked if plan.schedule == "collective" else direct).all_gather_matmul(call, plan, x, w)


def matmul_reduce_scatter(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor, meanwhile: Meanwhile) -> Tensor:
    return (chunked if plan.schedule == "collective" else direct).matmul_reduce_scatter(call, plan, x, w, meanwhile)


def matmul_all_reduce(call: SharedCall, plan: BackendPlan, x: Tensor, w: Tensor) -> Tensor:
    return (direct if plan.schedule == "direct" else chunked).matmul_all_reduce(call, plan, x, w)
