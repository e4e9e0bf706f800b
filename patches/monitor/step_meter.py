"""Measures a training step over the whole job, so that every rank gets the same figures."""

import contextlib
import re
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from mc2.core import collectives, devices, ranges, state, training_steps
from mc2.core.errors import Mc2RuntimeError
from mc2.core.patching import Feature

UNTIL_A_LAYER = Feature("counting a step's tokens", asked_by=["compare"])


class Step(NamedTuple):
    seconds: float  # from when the last rank began until the last rank ended
    tokens: int  # of the rank with the most. Only their ratio between steps has a meaning
    peak_bytes: int  # of the rank with the most, or 0 if the device does not tell
    is_disturbed: bool  # whether any rank checked, tuned or profiled in it
    is_skipped: bool


def share(value: Any) -> list[Any]:
    """Over the default group, with plain collectives. So no group is made, and none changes its place on an A2."""
    return collectives.share(value, None, devices.transfer_device()) if dist.is_initialized() else [value]


class _Meter:
    """Each rank counts time from the end of the last exchange, which all ranks leave together.

    So a step needs no barrier at its start. There, a rank may still be writing a checkpoint, while the others wait
    for it in their first transfer.
    """

    def start(self) -> None:
        self._device = devices.transfer_device() if dist.is_initialized() else torch.device("cpu")
        self._counting = contextlib.ExitStack()
        self._reset()
        UNTIL_A_LAYER.apply()

    def stop(self) -> None:
        UNTIL_A_LAYER.undo()
        self._counting.close()

    def _reset(self) -> None:
        self._origin, self._began, self._tokens = perf_counter(), 0.0, 0
        self._slow_calls, self._was_profiled, self._has_peak = state.slow_calls, False, False

    def step_began(self, with_memory: bool) -> None:
        self._slow_calls, self._was_profiled, self._tokens = state.slow_calls, _is_profiled(), 0
        self._has_peak = with_memory and _reset_peak(self._device)
        self._began = self._now()

    def step_ended(self) -> Step:
        """A collective of every rank."""
        ended = self._now()
        peak = _peak(self._device) if self._has_peak else 0
        is_disturbed = state.slow_calls != self._slow_calls or self._was_profiled or _is_profiled()
        everyone = share((self._began, ended, self._tokens, peak, is_disturbed, training_steps.was_skipped()))
        began, ended, *rest = map(max, zip(*everyone, strict=True))
        self._reset()
        return Step(ended - began, *rest)

    def _now(self) -> float:
        if self._device.type != "cpu":
            # Not the whole device: another stream may hold a receive, whose sender waits for this rank.
            torch.get_device_module(self._device.type).current_stream().synchronize()
        return perf_counter() - self._origin

    def count_tokens_of(self, layer: Module, x: Tensor) -> None:
        self._device = x.device
        self._counting.enter_context(layer.register_forward_pre_hook(_count_tokens))


meter = _Meter()


@UNTIL_A_LAYER.hooks("torch.nn.modules.module:register_module_forward_pre_hook", "finds the rank's first layer")
def _find_layer(module: Module, args: tuple[Any, ...]) -> None:
    if torch.compiler.is_compiling():
        return
    _refuse_graphs(getattr(module, "config", None))
    if module.training and _tokens_in(args) and next(module.parameters(recurse=False), None) is not None:
        UNTIL_A_LAYER.undo()
        meter.count_tokens_of(module, args[0])


def _count_tokens(_: Module, args: tuple[Any, ...]) -> None:
    if not torch.compiler.is_compiling():
        meter._tokens += _tokens_in(args)


def _tokens_in(args: tuple[Any, ...]) -> int:
    """Of token ids, or of activations."""
    if not (args and isinstance(x := args[0], Tensor)):
        return 0
    return x.shape[:-1].numel() if x.is_floating_point() else x.numel()


def _refuse_graphs(config: Any) -> None:
    is_asked = getattr(config, "enable_cuda_graph", False) or getattr(config, "external_cuda_graph", False)
    if is_asked or getattr(config, "cuda_graph_impl", "none") != "none":
        raise Mc2RuntimeError(
            "--mc2-compare cannot switch mc2 inside a captured graph, which replays one of the two. "
            "Turn Megatron's CUDA graphs off, or drop --mc2-compare."
        )


def _is_profiled() -> bool:
    return ranges.observer is not None or torch.autograd._profiler_enabled()


def _reset_peak(device: torch.device) -> bool:
    """Whether that was possible. On a CPU it is the process's resident memory, which only Linux resets."""
    if device.type != "cpu":
        torch.get_device_module(device.type).reset_peak_memory_stats()
        return True
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _peak(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device.type).max_memory_allocated()
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0
