"""How to cut a call on an accelerator: add up what each way would cost, from the call's shape and a few rates.

Every rank must reach the same answer, so the rates are constants, and nothing is asked of the device.
"""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from mc2.core.call import ALL_REDUCE, GATHER, LOOKUP, MATMUL, SERIAL, BackendPlan, SharedCall

OWN_ROWS_APART = ("collective", "direct")


class Rates(NamedTuple):
    """Round figures, by the microsecond. Only their ratios count, and those are much alike on an A2, A3, A100, H100."""

    flops: float = 300e6  # of a 16-bit matmul. A 32-bit one is taken to be four times as slow
    memory_bytes: float = 1.3e6
    link_bytes: float = 183e3  # that one rank receives
    collective: float = 65  # to start one
    kernel: float = 6  # likewise
    idle_waves: float = 0.4  # lost at the end of a matmul, while some cores have no tile left


RATES = Rates()
_NPU_CORES, _GPU_CORES, _TILE = 24, 120, 128 * 256
_GROWTHS = (1, 1.5, 2 / 3, 2, 1 / 2, 3)  # from each piece to the next
_FEATURE_UNIT, _ROW_UNIT = 256, 64  # pieces end on the edge of a tile
_LEAST_GAIN = 0.04  # over one whole transfer, since the rates are rough


class _Shape(NamedTuple):
    """All that the costs depend on."""

    op: str
    compute: str
    world: int
    rows: int
    k: int
    n: int
    itemsize: int
    row_bytes: int
    keep_gathered: bool
    on_npu: bool
    rates: Rates


def cheapest(call: SharedCall, schedules: tuple[str, ...], counts: Sequence[int], or_serial: bool) -> BackendPlan:
    return _cheapest(_shape(call), schedules, counts, or_serial)


def sizes(call: SharedCall, plan: BackendPlan) -> tuple[int, ...]:
    """The pieces of the plan: in features, or in rows of a shard."""
    return _best_cut(_shape(call), plan.schedule, plan.chunks)[1]


def _shape(call: SharedCall) -> _Shape:
    extent = len(call.shards), call.rows, call.k, call.n, call.dtype.itemsize, call.row_bytes
    return _Shape(call.op, call.compute, *extent, call.keep_gathered, call.device.type == "npu", RATES)


@functools.lru_cache(maxsize=1024)
def _cheapest(shape: _Shape, schedules: tuple[str, ...], counts: Sequence[int], or_serial: bool) -> BackendPlan:
    times = {SERIAL: _time(shape, "serial", (1,)) * (1 - _LEAST_GAIN)} if or_serial else {}
    for count, schedule in product(counts, schedules):
        times[BackendPlan("pipelined", schedule, count)] = _best_cut(shape, schedule, count)[0]
    return min(times, key=times.__getitem__)


@functools.lru_cache(maxsize=8192)
def _best_cut(shape: _Shape, schedule: str, count: int) -> tuple[float, tuple[int, ...]]:
    """Pieces grow or shrink steadily, so that each transfer takes about as long as the matmul that hides it."""
    if schedule == "features":
        total, unit = shape.k if shape.op == GATHER else shape.n, _FEATURE_UNIT
    else:
        total, unit = shape.rows // (1 if shape.op == ALL_REDUCE else shape.world), _ROW_UNIT
    count = min(count, total)
    while unit > 1 and total < 2 * count * unit:
        unit //= 2
    cuts = (_cut(total, count, growth ** min(1, 4 / count), unit) for growth in _GROWTHS)
    return min(((_time(shape, schedule, cut), cut) for cut in cuts if min(cut) > 0), key=lambda timed: timed[0])


def _cut(total: int, count: int, growth: float, unit: int) -> tuple[int, ...]:
    *starts, whole = accumulate((growth**i for i in range(count)), initial=0.0)
    edges = [round(total * start / whole / unit) * unit for start in starts]
    return tuple(end - first for first, end in pairwise([*edges, total]))


def _time(shape: _Shape, schedule: str, cut: tuple[int, ...]) -> float:
    """Until the compute stream and the link are both idle."""
    rates, shares = shape.rates, [size / sum(cut) for size in cut]
    moved = shape.rows * shape.row_bytes * (1 - 1 / shape.world) * (2 if shape.op == ALL_REDUCE else 1)
    transfers = [rates.collective + share * moved / rates.link_bytes for share in shares]
    first, pieces, last = (_by_features if schedule == "features" else _by_tokens)(shape, schedule, shares)
    if shape.op == GATHER:  # each transfer starts together with the work ahead of its own
        return sum(map(max, transfers, [first, *pieces])) + pieces[-1] + last
    link = 0.0
    for ready, transfer in zip(accumulate(pieces), transfers, strict=True):
        link = max(link, ready) + transfer
    return link


_Work = tuple[float, list[float], float]
"""The compute stream's time ahead of the first piece, for each piece, and after the last."""


def _by_tokens(shape: _Shape, schedule: str, shares: list[float]) -> _Work:
    narrow, wide = (shape.n, shape.k) if shape.op == GATHER else (shape.k, shape.n)
    own = 1 / shape.world if shape.op == GATHER and schedule in OWN_ROWS_APART else 0
    is_cut = len(shares) > 1 or own > 0
    # A piece that holds rows of several ranks lies apart, so the matmul's other side is copied to or from its places.
    lies_apart = shape.compute == MATMUL and not (own and shape.world == 2)
    copied = wide * (shape.keep_gathered + own) + narrow * lies_apart
    copying = _pass(shape, 2 * shape.rows * copied) if is_cut and shape.op != ALL_REDUCE else 0
    extra = shape.rates.kernel + _idle(shape, shape.k) if is_cut else 0

    def work(share: float) -> float:
        return _matmul(shape, shape.rows * share, shape.k, shape.n) + copying * share + extra

    return work(own) if own else 0, [work(share * (1 - own)) for share in shares], 0


def _by_features(shape: _Shape, schedule: str, shares: list[float]) -> _Work:
    rows, k, n, rates = shape.rows, shape.k, shape.n, shape.rates
    if shape.op == GATHER:
        matmuls = [_matmul(shape, rows, k * share, n) for share in shares]
        later = _pass(shape, 3 * rows * n) if shape.on_npu else 0  # only a GPU's matmul adds to its output for free
    else:
        matmuls, later = [_matmul(shape, rows, k, n * share) for share in shares], _idle(shape, k)
    copying = _pass(shape, 2 * rows * (k if shape.op == GATHER else n) / shape.world)
    pieces = [matmul + copying * share + rates.kernel for matmul, share in zip(matmuls, shares, strict=True)]
    weight_gradient = (len(shares) - 1) * (rates.kernel + _idle(shape, rows))  # which is then cut too
    return 0, [pieces[0], *(piece + later for piece in pieces[1:])], weight_gradient * shape.keep_gathered


def _matmul(shape: _Shape, rows: float, k: float, n: float) -> float:
    if shape.compute == LOOKUP:
        return shape.rates.kernel + _pass(shape, 3 * rows * n)
    return shape.rates.kernel + max(2 * rows * k * n / _flops(shape), _pass(shape, rows * (k + n) + k * n))


def _idle(shape: _Shape, k: int) -> float:
    cores = 0 if shape.compute == LOOKUP else _NPU_CORES if shape.on_npu else _GPU_CORES
    return shape.rates.idle_waves * cores * _TILE * 2 * k / _flops(shape)


def _flops(shape: _Shape) -> float:
    return shape.rates.flops / (4 if shape.itemsize > 2 else 1)


def _pass(shape: _Shape, values: float) -> float:
    """Reading or writing so many values."""
    return values * shape.itemsize / shape.rates.memory_bytes
