"""Megatron's distributed optimizer on torch's Adam."""

import copy

import pytest
import torch

from tests.support import models
from tests.support.pool import on_ranks


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_a_fresh_optimizer_resumes_and_counts_each_step_once():
    models.start()
    trained, fresh = (models.Trainer(models.build(num_layers=1), distributed_optimizer=True) for _ in range(2))
    trained.run(range(2))
    fresh.optimizer.load_state_dict(fresh.optimizer.state_dict())  # as Megatron does before it reads a checkpoint
    fresh.optimizer.load_state_dict(copy.deepcopy(trained.optimizer.state_dict()))
    for parameter in fresh.model.parameters():  # a sharded checkpoint holds no count beside the moments
        tensors = dict.fromkeys(("param", "exp_avg", "exp_avg_sq"), torch.tensor(0.01))
        fresh.optimizer.chained_optimizers[0]._set_main_param_and_optimizer_states(parameter, tensors)
    fresh.step(2)
    assert {state["step"].item() for state in fresh.optimizer.optimizer.state.values()} == {3}
