"""The schedules of the pipelined backend, and the fixed rule that chooses one.

collective   a rank multiplies its own rows while one collective for each piece brings or takes the others
direct       the same, by point-to-point sends. It also takes uneven shards
chunked      all-gathers or reduce-scatters, each of which holds rows of every rank
features     all-gathers or reduce-scatters, each of which holds some columns of all rows
serial       one transfer beside one whole matmul, for calls that cutting would not speed up
"""

import numpy as np
import torch.distributed as dist

from mc2.backends import costs
from mc2.backends.costs import OWN_ROWS_APART
from mc2.backends.exchange import ALL_TO_ALL, COLLECTIVES, SENDS, Exchange
from mc2.backends.pieces import Round, rounds_of
from mc2.core.call import ALL_REDUCE, DISPATCH, GATHER, MATMUL, SCATTER, SERIAL, BackendPlan, SharedCall
from mc2.core.config import Settings

# Every piece packs the weight again, which costs about as much as 20 more rows.
_CPU_PIECE_ROWS = 256
_CPU_PIECE_BYTES = 512 * 1024
# For uneven shards and experts. An accelerator needs far larger pieces to fill its cores.
_ACCELERATOR_PIECE_ROWS = 1024
_MOST_CHUNKS = 4


def refusal(call: SharedCall) -> str | None:
    if call.op == DISPATCH:
        return None  # an MoE's all-to-all takes any counts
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


def can_take(schedule: str, call: SharedCall) -> bool:
    if schedule == "features":
        # Eight-bit matmuls cannot add to their output, and a forward would have to join the blocks that it keeps.
        is_plain = call.compute == MATMUL and not (call.quantized or call.is_uneven)
        return is_plain and call.op != ALL_REDUCE and (call.is_backward or not call.keep_gathered)
    return schedule != "direct" or can_send_directly(call)


def plan_for(call: SharedCall, settings: Settings) -> BackendPlan:
    """The settings where they are given, and otherwise the device and the shape."""
    is_small = settings.leaves_plan_to_mc2 and call.device.type == "cpu" and _rows_cut(call) < _CPU_PIECE_ROWS
    if not call.compute or settings.schedule == "serial" or is_small:
        return SERIAL
    names = _schedules(call, settings.schedule)
    if not _is_costed(call):
        return BackendPlan("pipelined", names[0], settings.chunks or _chunks(call, names[0]))
    is_free = settings.schedule == "auto" and settings.chunks is None
    if is_free and call.has_overlapped_work:
        return SERIAL
    counts = (settings.chunks or 1,) if settings.chunks or call.has_overlapped_work else range(1, _MOST_CHUNKS + 1)
    return costs.cheapest(call, names, counts, or_serial=is_free)


def _is_costed(call: SharedCall) -> bool:
    """Whether ``costs`` cuts the call. Otherwise its count of rows decides."""
    return call.device.type != "cpu" and not call.is_uneven


def _schedules(call: SharedCall, asked: str) -> tuple[str, ...]:
    """Those that the rule chooses from."""
    if call.is_uneven:
        return ("direct",)
    if asked != "auto":
        return (asked if can_take(asked, call) else "collective",)
    if call.device.type == "cpu":
        # Other work hides a whole reduce-scatter, which needs no inbox.
        return (
            "chunked" if call.op == SCATTER and call.has_overlapped_work and len(call.shards) > 2 else "collective",
        )
    by_tokens = "chunked" if call.op == SCATTER else "collective"
    if not can_take("features", call):
        return (by_tokens,)
    if call.device.type != "npu":
        return ("features",)
    # CANN's matmul would copy a column layer's weight, whose slices have gaps. A row layer's have none.
    is_row_layer = (call.op == SCATTER) != call.is_backward
    return (by_tokens, "features") if is_row_layer else (by_tokens,)


def plan_for_experts(call: SharedCall, settings: Settings, table: np.ndarray) -> BackendPlan:
    """For an MoE layer, whose chunks are its stages. ``table`` counts the rows of all ranks."""
    world, split = len(call.shards), len(table)
    rows, piece = int(table.sum()) // world, _CPU_PIECE_ROWS if call.device.type == "cpu" else _ACCELERATOR_PIECE_ROWS
    chunks = settings.chunks or max(1, min(rows // piece, _MOST_CHUNKS))
    if settings.schedule == "serial" or (settings.schedule == "auto" and chunks == 1):
        return SERIAL
    # An expert whose own rows are taken apart runs twice, which only many rows pay for.
    is_few = settings.schedule == "auto" and settings.chunks is None and 2 * rows < split * world * chunks * piece
    return BackendPlan("pipelined", "chunked" if is_few or settings.schedule == "chunked" else "collective", chunks)


def why_exposed(call: SharedCall, plan: BackendPlan, settings: Settings) -> str:
    """Why nothing runs while the plan's transfer is in flight, or "" if something does."""
    if plan.backend == "reference":
        return refusal(call) or "the reference backend overlaps nothing"
    if plan.backend == "ascend" or call.has_overlapped_work:
        return ""
    if not call.compute:
        return "there is no matmul to hide it behind"
    if plan.chunks > 1 or plan.schedule == "direct" or (plan.schedule == "collective" and call.op != ALL_REDUCE):
        return ""
    if settings.schedule == "serial" or settings.chunks == 1:
        return "the settings ask for one piece"
    if _is_costed(call):
        return "cutting it into pieces would cost more than it hides"
    return "there are too few rows to gain from cutting them into pieces"


def exchange(call: SharedCall, plan: BackendPlan) -> Exchange:
    return Exchange(call, _means(call, plan))


def rounds(call: SharedCall, plan: BackendPlan, shards: tuple[int, ...]) -> list[Round]:
    with_own, by_all_gather = plan.schedule not in OWN_ROWS_APART, _means(call, plan) == COLLECTIVES
    return rounds_of(shards, call.group.rank(), weights(call, plan), with_own, by_all_gather)


def _means(call: SharedCall, plan: BackendPlan) -> str:
    # Uneven shards can leave a rank nothing to send, and HCCL documents no empty all-to-all.
    if plan.schedule == "direct" or call.is_uneven:
        return SENDS
    # A gather sends every peer the same rows, of which an all-to-all needs a copy for each.
    # And only gloo's reduce-scatter is slower than an all-to-all and a sum.
    is_cpu = call.device.type == "cpu"
    if plan.schedule == "collective":
        return COLLECTIVES if call.op == GATHER and (len(call.shards) > 2 or not is_cpu) else ALL_TO_ALL
    return ALL_TO_ALL if is_cpu and call.op != GATHER and plan.schedule != "chunked" else COLLECTIVES


def weights(call: SharedCall, plan: BackendPlan) -> tuple[float, ...]:
    """The pieces' relative sizes. Those that cannot overlap, a gather's last and a sum's first, are the smallest."""
    if plan.chunks == 1:
        return (1,)
    if _is_costed(call):
        return costs.sizes(call, plan)
    count, world = plan.chunks if plan.schedule == "features" else min(plan.chunks, max(call.shards)), len(call.shards)
    if call.op == ALL_REDUCE:
        return tuple(min(i + 1, count - i) for i in range(count))
    if call.is_uneven or plan.schedule not in OWN_ROWS_APART:
        return (1,) * count  # with few rows of its own, or none, a rank has nothing to hide a large piece behind
    # With a ratio of (W - 1) / W, no piece waits when link and matmul take equally long.
    falling = tuple(((world - 1) / world) ** i for i in range(count))
    return falling if call.op == GATHER else falling[::-1]


def _chunks(call: SharedCall, schedule: str) -> int:
    if call.has_overlapped_work:
        return 1
    rows = call.rows if schedule in ("chunked", "features") else _rows_cut(call)
    if call.device.type == "cpu":
        most = min(rows // _CPU_PIECE_ROWS, rows * call.row_bytes // _CPU_PIECE_BYTES)
    else:
        most = rows // _ACCELERATOR_PIECE_ROWS
    # An all-reduce exposes a piece at both ends, and a short shard hides less, so both need smaller pieces.
    return max(1, min(most, _MOST_CHUNKS * (2 if call.is_uneven or call.op == ALL_REDUCE else 1)))


def _rows_cut(call: SharedCall) -> int:
    """The most rows that a rank takes in pieces."""
    return call.rows if call.op == ALL_REDUCE else call.rows - min(call.shards)
