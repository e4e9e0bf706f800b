"""Forward and backward through a job's real layers and mc2's real rules, as one rank with no memory and no peers."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

import mc2
from mc2.bench.shapes import Model
from mc2.core.config import Settings
from mc2.estimate import clock
from mc2.estimate.events import Event, issued
from mc2.estimate.group import without_peers
from mc2.estimate.layers import Parts
from mc2.estimate.machines import Device, Machine
from mc2.estimate.operators import Operators
from mc2.estimate.tracing import Kernels
from mc2.ops.reporting import Report
from mc2.patches.device import meta

LAYER, LOGITS = "layer", "logits"
_OF_LORA = ("lora_rank", "lora_dropout", "lora_targets")


class Job(NamedTuple):
    model: Model
    ranks: int
    frozen: bool = False
    settings: Settings = Settings()
    part: str = LAYER  # the method of Parts that is run

    def with_settings(self, **changes: object) -> "Job":
        return self._replace(settings=self.settings.replace(**changes))


class Trace(NamedTuple):
    events: tuple[Event, ...]
    report: Report


class Times(NamedTuple):
    """Modelled microseconds."""

    stock: float
    mc2: float
    free_link: float  # stock's, if transfers took no time

    @property
    def speedup(self) -> float:
        return self.stock / self.mc2


def modelled_times(job: Job, machine: Machine) -> Times:
    """It needs a process that has no process group. Traces are kept, so further machines cost little."""
    stock, ours = stock_trace(job, machine.device).events, mc2_trace(job, machine.device).events
    runs = (stock, machine), (ours, machine), (stock, clock.with_free_link(machine))
    return Times(*(clock.elapsed_us(events, on, job.ranks) for events, on in runs))


def stock_trace(job: Job, device: Device) -> Trace:
    """Megatron's own layers, which issue the same on every device. Any adapters make plain collectives."""
    settings = Settings(backend="reference", **{name: getattr(job.settings, name) for name in _OF_LORA})
    return _trace(job._replace(settings=settings), Device("cuda", dtype=device.dtype), False)


def mc2_trace(job: Job, device: Device) -> Trace:
    return _trace(job, device, True)


@functools.lru_cache(maxsize=64)
def _trace(job: Job, device: Device, with_mc2: bool) -> Trace:
    model, ranks, frozen, settings, part = job
    # The settings that shape a job's model as it is built are applied here, by mc2.lora.inject.
    for_the_calls = {name: value for name, value in vars(settings).items() if name not in _OF_LORA}
    with _playing_a_rank(ranks, device), mc2.turbo_config.override(**for_the_calls), ExitStack() as stack:
        if with_mc2:
            mc2.enable()
            stack.callback(mc2.disable)
        parts = Parts(model, ranks, device.dtype).requires_grad_(not frozen)
        if settings.lora_rank:
            mc2.lora.inject(parts, settings.lora_rank, dropout=settings.lora_dropout, targets=settings.lora_targets)
        shape = model.length // ranks, model.batch, model.hidden
        x = torch.empty(shape, dtype=device.dtype, device="meta", requires_grad=True)
        mc2.report(reset=True)
        issued.clear()
        with Kernels():
            out = getattr(parts, part)(x)
            out.backward(torch.empty_like(out))
        return Trace(tuple(issued), mc2.report(reset=True))


@contextmanager
def _playing_a_rank(ranks: int, device: Device) -> Iterator[None]:
    """Each trace has new groups, because a group remembers what its ranks agreed about the operators."""
    from megatron.core import parallel_state

    with without_peers(ranks), meta.playing(device.type, Operators(device.soc_version)):
        parallel_state.initialize_model_parallel(ranks, create_gloo_process_groups=False)
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()
