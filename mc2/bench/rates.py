"""Measures the rates of this machine that ``mc2 estimate --machine FILE`` needs."""

import math
import operator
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
    trials = Trials(group, device, dtype)
    return trials.rates(milliseconds(trials.variants, repeats, device))


class Trials:
    """What is timed. All of it runs in turn, so that a drift in the machine's speed falls on every rate alike."""

    def __init__(self, group: ProcessGroup, device: torch.device, dtype: torch.dtype) -> None:
        shape, sizes = _ON_CPU if device.type == "cpu" else _ON_AN_ACCELERATOR
        self._device, self._shape, self._sizes = device, shape, sizes
        random = partial(torch.randn, device=device, dtype=dtype)
        matmul = partial(torch.mm, random(shape.rows, shape.k), random(shape.n, shape.k).t())
        shards = [size * MIB // dtype.itemsize // group.size() for size in sizes]
        wholes = [torch.zeros(group.size() * shard, device=device, dtype=dtype) for shard in shards]
        self._copied_bytes = 2 * wholes[-1].nbytes
        self.variants = [Variant("matmul", matmul), Variant("copy", wholes[-1].clone)]
        for name in COLLECTIVES:
            starts = [_starter(name, whole, group) for whole in wholes]
            alone = [
                Variant(f"{name} {size}", partial(_beside, each, ())) for size, each in zip(sizes, starts, strict=True)
            ]
            (matmul_ms,), (largest_ms,) = milliseconds([self.variants[0], alone[-1]], 1, device)
            cover = [matmul] * math.ceil(1.5 * largest_ms / matmul_ms)  # enough to outlast the largest transfer
            apart, together = partial(_beside, None, cover), partial(_beside, starts[-1], cover)
            self.variants += [*alone, Variant(f"{name} apart", apart), Variant(f"{name} together", together)]

    def rates(self, samples: Sequence[Sequence[float]]) -> dict[str, Any]:
        """From the milliseconds of each variant."""
        times = {variant.name: [1e3 * ms for ms in each] for variant, each in zip(self.variants, samples, strict=True)}
        median = {name: statistics.median(each) for name, each in times.items()}
        rates: dict[str, Any] = {
            "tflops": 2 * math.prod(self._shape) / median["matmul"] / 1e6,
            "cores": _cores(self._device),
            "memory_gb_s": self._copied_bytes / median["copy"] / 1e3,
            "soc_version": vendor().npu.get_soc_version() if self._device.type == "npu" else None,
        }
        for name in COLLECTIVES:
            fixed, per_mib = line_through(self._sizes, [median[f"{name} {size}"] for size in self._sizes])
            longer = statistics.median(map(operator.sub, times[f"{name} together"], times[f"{name} apart"]))
            taken = min(max(0.0, longer) / self._sizes[-1], per_mib)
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
