"""``mc2.profile()``: traces, and time and bytes by shape and path."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tabulate import tabulate

from mc2.core import ranges
from mc2.core.call import ALL_REDUCE, COMBINE, DISPATCH, GATHER, BackendPlan, SharedCall
from mc2.core.config import trace_file
from mc2.core.errors import Mc2RuntimeError
from mc2.core.files import replacing, user_path
from mc2.core.log import global_rank, logger

_NO_TRACE = (
    "torch_npu writes none in a daemon process, from an atexit hook, or into a path with = + : @ or a comma. "
    "Its own log says which it was."
)


class _Timings:
    def __init__(self) -> None:
        self._readings: dict[tuple[str, str], list[Callable[[], float]]] = defaultdict(list)
        self._bytes: dict[tuple[str, str], int] = defaultdict(int)

    @contextmanager
    def observe(self, call: SharedCall, plan: BackendPlan) -> Iterator[None]:
        key = (call.describe() + (", backward" if call.is_backward else ""), str(plan))
        self._bytes[key] += call.row_bytes * _rows_sent(call)
        with torch.profiler.record_function(f"mc2.{key[0]} [{plan}]"), _stopwatch(call.device, self._readings[key]):
            yield

    def table(self) -> str:
        rows = []
        for key, readings in self._readings.items():
            total = sum(read() for read in readings)
            rows.append((*key, len(readings), total, total / max(len(readings), 1), self._bytes[key] / 1e6))
        rows.sort(key=lambda row: -row[3])
        return tabulate(rows, ("call", "path", "calls", "total ms", "ms a call", "MB sent"), floatfmt=".3f")


def _rows_sent(call: SharedCall) -> int:
    """By this rank, if the transport sends no more than it must."""
    own, world = call.shards[call.group.rank()], len(call.shards)
    if call.op in (DISPATCH, COMBINE):
        return own
    if call.op == ALL_REDUCE:
        return 2 * own * (world - 1) // world
    return own * (world - 1) if call.op == GATHER else call.rows - own


@contextmanager
def _stopwatch(device: torch.device, readings: list[Callable[[], float]]) -> Iterator[None]:
    """Append a function that gives the block's milliseconds. On an accelerator nothing waits until it is called."""
    if device.type == "cpu":
        began = time.perf_counter()
        yield
        elapsed = (time.perf_counter() - began) * 1e3
        readings.append(lambda: elapsed)
        return
    start, end = (torch.get_device_module(device.type).Event(enable_timing=True) for _ in range(2))
    start.record()
    yield
    end.record()

    def read() -> float:
        end.synchronize()
        return start.elapsed_time(end)

    readings.append(read)


@contextmanager
def profile(directory: str | os.PathLike[str] = "mc2-profile") -> Iterator[Any]:
    """Profile a block, and yield the profiler: torch's, or torch_npu's on an NPU.

    Each rank writes the Chrome trace ``directory/rank<N>.json``, and rank 0 prints its time and bytes.
    """
    if ranges.observer is not None:
        raise Mc2RuntimeError("a profile is already running. End it first, or drop --mc2-profile.")
    user_path(directory).mkdir(parents=True, exist_ok=True)
    timings, rank, file = _Timings(), global_rank(), trace_file(user_path(directory))
    with _profiler() as profiler, torch.profiler.record_function("mc2.profile"):
        ranges.observer = timings.observe
        try:
            yield profiler
        finally:
            ranges.observer = None
    try:
        with replacing(file) as draft:
            profiler.export_chrome_trace(str(draft))
    except OSError as error:
        logger.warning("rank %d wrote no trace (%s). %s", rank, error, _NO_TRACE)  # not worth a training job
    if rank == 0:
        print(f"mc2 profile of rank 0; the traces are in {directory}\n{timings.table()}", flush=True)


def _profiler() -> Any:
    profiler = getattr(sys.modules.get("torch_npu"), "profiler", None)
    if profiler is None:
        return torch.profiler.profile()
    return profiler.profile(activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU])
