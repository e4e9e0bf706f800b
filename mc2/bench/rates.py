"""Measures the rates of this machine that ``mc2 estimate --machine FILE`` needs."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate
from torch.distributed import ProcessGroup

from mc2.backends.ascend.limits import vendor
from mc2.bench.shapes import DEFAULT_SHAPE, Shape
from mc2.bench.timing import Variant, milliseconds
from mc2.core import collectives

COLLECTIVES = ("gather", "scatter", "all_to_all")
MIB = 2**20
# A matmul that fills the device, and the MiB of a collective's whole tensor.
_ON_CPU, _ON_AN_ACCELERATOR = (DEFAULT_SHAPE, (2, 8)), (Shape(8192, 8192, 8192), (16, 64, 256))

Start = Callable[[], Any]
"""Starts a collective, and gives its handle."""


def measure(group: ProcessGroup, device: torch.device, dtype: torch.dtype, repeats: int) -> dict[str, Any]:
    """Every rank calls this, and gets the same rates."""
    shape, sizes = _ON_CPU if device.type == "cpu" else _ON_AN_ACCELERATOR

    def random(*size: int) -> torch.Tensor:
        return torch.randn(size, device=device, dtype=dtype)

    def microseconds(*runs: Callable[[], object]) -> list[float]:
        samples = milliseconds([Variant("", run) for run in runs], repeats, device)
        return [1e3 * statistics.median(times) for times in samples]

    matmul = partial(torch.mm, random(shape.rows, shape.k), random(shape.n, shape.k).t())
    wholes = [random(group.size(), size * MIB // dtype.itemsize // group.size()).flatten() for size in sizes]
    matmul_us, copy_us = microseconds(matmul, wholes[-1].clone)
    rates: dict[str, Any] = {
        "tflops": 2 * math.prod(shape) / matmul_us / 1e6,
        "cores": _cores(device),
        "memory_gb_s": 2 * wholes[-1].nbytes / copy_us / 1e3,
        "soc_version": vendor().npu.get_soc_version() if device.type == "npu" else None,
    }
    for name in COLLECTIVES:
        starts = [_starter(name, whole.zero_(), group) for whole in wholes]
        alone = microseconds(*(partial(_beside, start, ()) for start in starts))
        fixed, per_mib = line_through(sizes, alone)
        cover = [matmul] * math.ceil(1.25 * alone[-1] / matmul_us)  # enough to outlast the largest transfer
        apart, together = microseconds(partial(_beside, None, cover), partial(_beside, starts[-1], cover))
        taken = min(max(0.0, together - apart) / sizes[-1], per_mib)
        rates[name] = {"fixed_us": fixed, "us_per_mib": per_mib, "compute_us_per_mib": taken}
    return rates


def line_through(sizes: Sequence[float], times: Sequence[float]) -> tuple[float, float]:
    """The fixed part and the part for each unit. Noise, or a link that saves up a burst, must make neither negative."""
    slope, intercept = statistics.linear_regression(sizes, times)
    return (intercept, slope) if min(slope, intercept) > 0 else (0.0, sum(times) / sum(sizes))


def table(rates: dict[str, Any]) -> str:
    rows = [(name, *rates[name].values()) for name in COLLECTIVES]
    headers = ("", "fixed us", "us for each MiB", "of which a matmul beside it loses")
    title = f"rates: matmul {rates['tflops']:.3g} TFLOPS, memory {rates['memory_gb_s']:.0f} GB/s"
    return f"{title}\n{tabulate(rows, headers, floatfmt='.1f')}"


def _starter(name: str, whole: torch.Tensor, group: ProcessGroup) -> Start:
    shard = whole.new_zeros(len(whole) // group.size())
    if name == "gather":
        return partial(collectives.all_gather, whole, shard, group, async_op=True)
    if name == "scatter":
        return partial(collectives.reduce_scatter, shard, whole, group, async_op=True)
    return partial(dist.all_to_all_single, torch.empty_like(whole), whole, group=group, async_op=True)


def _beside(start: Start | None, kernels: Sequence[Callable[[], object]]) -> None:
    work = start and start()
    for kernel in kernels:
        kernel()
    if work is not None:
        work.wait()


def _cores(device: torch.device) -> int:
    """How many tiles of a matmul the device works on at once. A CPU's threads share out any matmul evenly."""
    if device.type == "cpu":
        return 1
    properties = torch.get_device_module(device.type).get_device_properties(device)
    # An older torch_npu does not tell. The model then counts no waste in a matmul's last wave.
    return getattr(properties, "cube_core_num" if device.type == "npu" else "multi_processor_count", 0) or 1
