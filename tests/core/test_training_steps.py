"""Where a training step begins and ends, in each kind of loop."""

import contextlib
import sys
import types
from unittest import mock

import pytest
import torch

from mc2.core import training_steps
from tests.support import models
from tests.support.pool import on_ranks


@contextlib.contextmanager
def told():
    """A list that gets ( as a step begins, and ) as it ends, or ! if it was skipped."""
    events = []
    listener = training_steps.Listener(
        began=lambda: events.append("("), ended=lambda: events.append(")!"[training_steps.was_skipped()])
    )
    training_steps.listen(listener)
    try:
        yield events
    finally:
        training_steps.stop_listening(listener)
        training_steps.FEATURE.undo()
    assert not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("scaled", [False, True])
def test_a_plain_loop_with_two_optimizers_evaluation_and_an_overflow(scaled):
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    with told() as events:
        for size in (1.0, torch.inf, 1.0):
            model.zero_grad()
            for _ in range(2):
                scaler.scale(model(x).sum() * size).backward()
                events.append("m")
                assert not torch.nn.modules.module._global_forward_pre_hooks
            for optimizer in optimizers:
                scaler.step(optimizer) if scaled else optimizer.step()
                events.append("o")
            scaler.update()
            with torch.no_grad():
                model(x)
            torch.nn.MSELoss()(model.eval()(x), x)
            model.train()
            events.append("e")
    assert "".join(events) == f"(mm)ooe(mmo{'!' if scaled else ')'}oe(mmo)oe"


@on_ranks(1)
def test_train_step_marks_a_step_whatever_runs_inside_it():
    model, loop = torch.nn.Linear(2, 2), types.ModuleType("megatron.training.training")
    optimizer = torch.optim.SGD(model.parameters())

    def train_step(updates):
        events.append("data")
        for _ in range(updates):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        events.append("log")
        return {}, int(not updates)

    loop.train_step = train_step
    with mock.patch.dict(sys.modules, {loop.__name__: loop}), told() as events:
        for updates in (2, 0):
            loop.train_step(updates)
    assert events == ["(", "data", "log", ")", "(", "data", "log", "!"]


@pytest.mark.megatron
@on_ranks(2)
def test_megatrons_schedule_and_optimizer_mark_a_step_even_if_it_is_skipped():
    from megatron.core.optimizer.optimizer import FP32Optimizer

    models.start(tp=1, pp=2)
    trainer = models.Trainer(models.build())
    with told() as events:
        trainer.ddp.register_forward_hook(lambda *_: events.append("m"))
        trainer.step(0)
        with mock.patch.object(FP32Optimizer, "prepare_grads", return_value=True):  # as after an overflow
            assert not trainer.optimizer.step()[0]
    assert "".join(events) == "(mm)!"


def test_steps_go_on_when_the_optimizer_is_replaced_or_one_steps_only_once():
    model = torch.nn.Linear(2, 2)
    first, once, second = (torch.optim.SGD(model.parameters()) for _ in range(3))
    with told() as events:
        for optimizers in ([first, once], [first], [first], [first], [second], [second]):
            model(torch.ones(2)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            events.append(".")
    assert "".join(events) == "().(.).().().()."


def test_an_optimizer_inside_backward_ends_no_step():
    """Another pipeline stage may still be waiting for this backward."""
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD([model.bias])
    model.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with told() as events:
        model(torch.ones(2)).sum().backward()
    assert events == ["("]
