"""Tells listeners where each training step begins and ends. Evaluation and checkpoints lie between steps.

Megatron-LM's loop marks a step with ``train_step``. In any other loop, a step begins with one of Megatron's schedules
or with the first forward that trains, and ends with the optimizer's step, even one that is skipped for an overflow.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from mc2.core.patching import Feature, Hook

_SCHEDULE = "megatron.core.pipeline_parallel.schedules:forward_backward"
FEATURE = Feature("following the training steps")


class Listener(NamedTuple):
    ended: Callable[[], None]
    """Every rank calls it once a step. It comes with no ``began`` if the step's start was not seen."""

    began: Callable[[], None] | None = None
    """It must not communicate: a later pipeline stage may get here only after an earlier one has sent to it."""


class _Steps:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.is_open = False
        self.is_marked = False  # whether a call is running whose return will end the step
        self.was_skipped = False
        self.updates = 0  # by torch's optimizers
        self.forget_optimizers()

    def forget_optimizers(self) -> None:
        self._last: int | None = None  # the one whose step ends a training step
        self._known: set[int] = set()
        self._stepped: set[int] = set()  # in this training step

    def begin(self) -> None:
        if not self.is_open:
            self.is_open = True
            self.await_forward()
            for began in [listener.began for listener in self.listeners if listener.began]:
                began()

    def end(self) -> None:
        self.is_open = False
        for listener in list(self.listeners):
            if listener in self.listeners:  # an earlier one may have stopped it
                listener.ended()
        self.was_skipped = False
        self._stepped.clear()
        self.await_forward()

    def await_forward(self) -> None:
        if not self.is_open and any(listener.began for listener in self.listeners):
            UNTIL_A_FORWARD.apply()
        else:
            UNTIL_A_FORWARD.undo()

    def end_after(self, optimizer: Any) -> None:
        """Of several optimizers that step in a row, the last ends the step. The first step shows which that is."""
        if self.is_marked or _is_in_backward():
            return
        key = id(optimizer)
        is_new = key not in self._known
        ends = self._last in (None, key) or key in self._stepped or (is_new and self.is_open)
        self._known.add(key)
        if ends or is_new:
            self._last = key
        if ends:
            self.end()
        else:
            self._stepped.add(key)

    def run_as_one(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """No optimizer inside this call ends the step."""
        earlier, self.is_marked = self.is_marked, True
        try:
            return stock(*args, **kwargs)
        finally:
            self.is_marked = earlier


_steps = _Steps()


def listen(listener: Listener) -> None:
    """A listener may start or stop at any time, also while it is being told of a step."""
    if not _steps.listeners:
        _steps.is_open = _steps.was_skipped = False
        _steps.forget_optimizers()
    _steps.listeners.append(listener)
    FEATURE.apply()
    _steps.await_forward()


def stop_listening(listener: Listener) -> None:
    if listener in _steps.listeners:
        _steps.listeners.remove(listener)
    _steps.await_forward()


def was_skipped() -> bool:
    """For a listener's ``ended``: whether an optimizer made no update, as after an overflow in fp16."""
    return _steps.was_skipped


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _has_train_step(module: Any) -> bool:
    return hasattr(module, "train_step")


@FEATURE.wraps("megatron.training.training:train_step", "marks a step", when=_has_train_step, everywhere=True)
def _train_step(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _steps.begin()
    result = _steps.run_as_one(stock, *args, **kwargs)
    if isinstance(result, tuple) and len(result) > 1 and isinstance(skipped := result[1], int):
        _steps.was_skipped |= bool(skipped)
    if not _steps.is_marked:  # another package's wrapper may hold an earlier copy of this one
        _steps.end()
    return result


@FEATURE.wraps(f"{_SCHEDULE}_no_pipelining", "begins a step of another loop")
@FEATURE.wraps(f"{_SCHEDULE}_pipelining_without_interleaving", "begins a step of another loop")
@FEATURE.wraps(f"{_SCHEDULE}_pipelining_with_interleaving", "begins a step of another loop")
def _schedule(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("forward_only"):
        _steps.begin()
    return stock(*args, **kwargs)


def _forward(module: Module, _: Any) -> None:
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and module.training) or _is_in_backward():
        return
    if any(parameter.requires_grad for parameter in module.parameters()):
        _steps.begin()


@FEATURE.wraps(
    "megatron.core.optimizer.optimizer:MegatronOptimizer.step", "ends a step of another loop", everywhere=True
)
@FEATURE.wraps("torch.amp.grad_scaler:GradScaler.step", "ends a step of another loop", everywhere=True)
def _step_or_skip(stock: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    updates, result = _steps.updates, _steps.run_as_one(stock, owner, *args, **kwargs)
    if isinstance(owner, torch.amp.GradScaler):
        _steps.was_skipped |= _steps.updates == updates
        owner = args[0] if args else kwargs["optimizer"]  # one scaler can serve several
    else:
        _steps.was_skipped |= isinstance(result, tuple) and result[0] is False
    _steps.end_after(owner)
    return result


@FEATURE.hooks("torch.optim.optimizer:register_optimizer_step_post_hook", "ends a step of another loop")
def _after_torch_step(optimizer: Any, *_: Any) -> None:
    _steps.updates += 1
    _steps.end_after(optimizer)


UNTIL_A_FORWARD = Feature(
    FEATURE.name,
    [Hook("torch.nn.modules.module:register_module_forward_pre_hook", _forward, "begins a step of another loop")],
)
"""Applied only between steps, and only for a listener's ``began``. So a step's calls pay nothing for it."""
