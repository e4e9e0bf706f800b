"""Times a case's contenders in turn, so that a drift in the machine's speed falls on all alike."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

import mc2
from mc2.bench import paths
from mc2.bench.memory import measure_memory
from mc2.core import collectives, devices

# A sample repeats a short call for about this long, so that lining the ranks up does not swamp it.
_SAMPLE_SECONDS = 0.03


class Contender(NamedTuple):
    """Contenders that share a name are ways to do one thing, and the fastest stands for them."""

    name: str
    run: Callable[[], object]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    is_stock: bool = False  # it runs Megatron's own code, which mc2's report does not see


def compare(
    contenders: list[Contender], repeats: int, device: torch.device, tick: Callable[[], object] = lambda: None
) -> dict[str, dict[str, Any]]:
    """For each name: the median and quartiles of the slowest rank's time, the memory, and the path taken."""
    gc.collect()
    gc.freeze()  # a collection that walks all of torch would land in someone's sample
    calls, memory, taken = [], [], []
    for contender in contenders:
        with contender.setting():
            memory.append(measure_memory(contender.run, device))
            calls.append(math.ceil(_SAMPLE_SECONDS / _sample(contender, 1, device)))
            taken.append(_path(contender))
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(repeats):
        for contender, count, times in zip(contenders, calls, samples, strict=True):
            with contender.setting():
                times.append(_sample(contender, count, device) * 1e3)
        tick()
    gc.unfreeze()

    results: dict[str, dict[str, Any]] = {}
    for contender, times, (peak, saved), path in zip(contenders, samples, memory, taken, strict=True):
        low, median, high = statistics.quantiles(times, method="inclusive") if repeats > 1 else times * 3
        if contender.name not in results or median < results[contender.name]["median_ms"]:
            results[contender.name] = {
                "median_ms": median,
                "quartiles_ms": [low, high],
                "peak_bytes": peak,
                "saved_bytes": saved,
                "path": path,
            }
    return results


def _path(contender: Contender) -> str:
    mc2.report(reset=True)
    contender.run()
    named = " + ".join(filter(None, ["megatron" * contender.is_stock, paths.summary(mc2.report())]))
    return named or paths.plain(contender.run)


def _sample(contender: Contender, calls: int, device: torch.device) -> float:
    contender.run()  # the previous contender has left the caches and the buffers cold
    devices.line_up(None, device)
    start = time.perf_counter()
    for _ in range(calls):
        contender.run()
    devices.synchronize(device)
    return max(collectives.share((time.perf_counter() - start) / calls, None, device))
