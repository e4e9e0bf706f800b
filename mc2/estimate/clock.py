"""The model: how long a machine takes for a rank's events. Kernels share one stream; each communicator has its own."""

import math
from collections import defaultdict
from collections.abc import Sequence

from mc2.bench.rates import MIB
from mc2.estimate.events import Event, Kernel, Matmul, Operator, Transfer, Wait
from mc2.estimate.machines import NODE, Collective, Machine

# Rows, columns, and the share of the full rate that such a tile reaches.
_TILES = ((128, 256, 1), (256, 128, 1), (128, 128, 0.9), (64, 128, 0.75))
_FREE = Collective(0, 0)


def elapsed_us(events: Sequence[Event], machine: Machine, ranks: int) -> float:
    """Until every stream is idle."""
    compute = links = last_start = 0.0  # when the compute stream is free, and when the links are
    streams: dict[str, float] = defaultdict(float)
    ends: dict[int, float] = {}

    def send(transfer: Transfer, start: float) -> float:
        """Transfers on different communicators overlap their fixed parts, and share the links for the rest."""
        nonlocal links
        rates: Collective = getattr(machine, transfer.collective)
        links = max(start + rates.fixed, links) + rates.per_mib * node_mib(transfer.bytes, machine, ranks)
        streams[transfer.communicator] = links
        return links

    for index, event in enumerate(events):
        ready = max(compute, last_start) if machine.one_queue else compute
        match event:
            case Wait(transfer):
                compute = max(compute, ends[transfer])
            case Transfer(collective, size, communicator):
                last_start = max(ready, streams[communicator])
                ends[index] = send(event, last_start)
                compute += getattr(machine, collective).compute_per_mib * node_mib(size, machine, ranks)
            case Operator(matmul, inner):
                last_start = max(ready, streams[inner.communicator])
                parts = matmul_us(matmul, machine), send(inner, last_start) - last_start
                compute = last_start + machine.launch_us + sum(parts) - machine.operators_hide * min(parts)
            case Matmul():
                last_start, compute = ready, ready + machine.launch_us + matmul_us(event, machine)
            case Kernel(moved):
                last_start, compute = ready, ready + machine.launch_us + _memory_us(moved, machine)
    return max(compute, links)


def with_free_link(machine: Machine) -> Machine:
    return machine._replace(gather=_FREE, scatter=_FREE, all_to_all=_FREE)


def matmul_us(matmul: Matmul, machine: Machine) -> float:
    """A library picks the tile that wastes least of its last wave, and small tiles run slower."""
    (batch, m, k, n, item_size), cores = matmul, machine.cores
    padded = min(
        math.ceil(batch * math.ceil(m / rows) * math.ceil(n / columns) / cores) * cores * rows * columns / rate
        for rows, columns, rate in _TILES
    )
    return max(2 * padded * k / machine.tflops / 1e6, _memory_us(item_size * (batch * m * (k + n) + k * n), machine))


def _memory_us(moved: float, machine: Machine) -> float:
    return moved / machine.memory_gb_s / 1e3


def node_mib(moved: float, machine: Machine, ranks: int) -> float:
    """The whole tensor that would keep a full node's links as busy as this rank's bytes keep this group's."""
    return moved / MIB * NODE / ((ranks if machine.mesh else NODE) - 1)
