"""Times a case's variants in turn, so that a change in the machine's speed affects them all equally."""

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

STOCK = "stock"  # the variant that runs Megatron's own code, which mc2's report does not see
# A sample repeats a short call for about this long, so that synchronizing the ranks costs little beside it.
_SAMPLE_SECONDS = 0.03


class Variant(NamedTuple):
    """Variants that share a name are ways to do one thing, and only the fastest is reported."""

    name: str
    run: Callable[[], object]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext


def compare(
    variants: list[Variant], repeats: int, device: torch.device, tick: Callable[[], object] = lambda: None
) -> dict[str, dict[str, Any]]:
    """For each name: the median and quartiles of the slowest rank's time, the memory, and the path taken."""
    gc.collect()
    memory, taken = [], []
    for variant in variants:
        with variant.setting():
            memory.append(measure_memory(variant.run, device))
            taken.append(_path(variant))
    samples = milliseconds(variants, repeats, device, tick)

    results: dict[str, dict[str, Any]] = {}
    for variant, times, (peak, saved), path in zip(variants, samples, memory, taken, strict=True):
        low, median, high = statistics.quantiles(times, method="inclusive") if repeats > 1 else times * 3
        if variant.name not in results or median < results[variant.name]["median_ms"]:
            results[variant.name] = {
                "median_ms": median,
                "quartiles_ms": [low, high],
                "peak_bytes": peak,
                "saved_bytes": saved,
                "path": path,
            }
    return results


def milliseconds(
    variants: list[Variant], repeats: int, device: torch.device, tick: Callable[[], object] = lambda: None
) -> list[list[float]]:
    """Each variant's samples of the slowest rank's time."""
    gc.freeze()  # a garbage collection over all of torch would slow one sample down
    calls = []
    for variant in variants:
        with variant.setting():
            calls.append(math.ceil(_SAMPLE_SECONDS / _sample(variant, 1, device)))
    samples: list[list[float]] = [[] for _ in variants]
    for _ in range(repeats):
        for variant, count, times in zip(variants, calls, samples, strict=True):
            with variant.setting():
                times.append(_sample(variant, count, device) * 1e3)
        tick()
    gc.unfreeze()
    return samples


def _path(variant: Variant) -> str:
    mc2.report(reset=True)
    variant.run()
    named = " + ".join(filter(None, ["megatron" * (variant.name == STOCK), paths.summary(mc2.report())]))
    return named or paths.plain(variant.run)


def _sample(variant: Variant, calls: int, device: torch.device) -> float:
    variant.run()  # the previous variant has left the caches and the buffers cold
    devices.line_up(None, device)
    start = time.perf_counter()
    for _ in range(calls):
        variant.run()
    devices.synchronize(device)
    return max(collectives.share((time.perf_counter() - start) / calls, None, device))
