"""The warning about linears that a step used and mc2 never saw."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import mc2
from mc2.core import state
from mc2.core.log import logger
from mc2.patches.monitor import bypasses
from tests.support import models
from tests.support.pool import on_ranks


def warnings_of(step, model):
    with mock.patch.object(logger, "handle") as handle:
        step()
        torch.optim.SGD(model.parameters()).step()
    assert state.reached is None and not torch.nn.modules.module._global_forward_pre_hooks
    return [text for call in handle.call_args_list if "are not fused" in (text := call.args[0].getMessage())]


def multiply_by_the_weights(mlp):
    mlp.forward = lambda x, *_, **__: (F.linear(F.linear(x, mlp.linear_fc1.weight), mlp.linear_fc2.weight), None)


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
@pytest.mark.parametrize("frozen", [False, True])
def test_only_the_bypassed_linears_are_named(frozen):
    from megatron.core.tensor_parallel import ColumnParallelLinear

    models.start()
    model, idle_model = models.build(), models.build(seed=1)  # both before enable()
    mc2.enable()
    model.decoder.linear_spare = ColumnParallelLinear(8, 8, config=model.config, init_method=torch.nn.init.zeros_)
    model.decoder.requires_grad_(not frozen)
    for layer in (*model.decoder.layers, *idle_model.decoder.layers):
        multiply_by_the_weights(layer.mlp)
    said = warnings_of(lambda: models.gradients(model, models.tokens()), model)
    assert said == [
        f"on rank 0, these linears ({kind}ParallelLinear) bypassed mc2 and are not fused: "
        f"decoder.layers.*.mlp.linear_{name} (2 layers)."
        for kind, name in (("Column", "fc1"), ("Row", "fc2"))
        if dist.get_rank() == 0
    ]


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_experts_and_an_output_layer_with_a_row_in_the_report_raise_no_alarm():
    models.start(tp=2, ep=2)
    mc2.enable()
    model = models.build("moe")
    for expert in model.decoder.layers[0].mlp.experts.local_experts:
        multiply_by_the_weights(expert)
    twin = models.build("moe").output_layer
    model.output_layer.forward = lambda x, *_, **__: twin(x, weight=model.output_layer.weight * 1)
    assert warnings_of(lambda: models.gradients(model, models.tokens()), model) == []


@pytest.mark.megatron
@on_ranks(4, cpu_only=True)
def test_each_stage_speaks_once():
    models.start(tp=2, pp=2)
    mc2.enable()
    model = torch.nn.Sequential(type("OtherRowParallelLinear", (torch.nn.Linear,), {})(2, 2), torch.nn.Linear(2, 2))
    said = warnings_of(lambda: model(torch.ones(2)), model)
    assert ["OtherRowParallelLinear" in text for text in said] == [True] * (dist.get_rank() % 2 == 0)


@on_ranks(1, cpu_only=True)
def test_a_job_with_no_optimizer_is_not_watched_for_ever():
    mc2.enable()
    layer = torch.nn.Identity()
    with mock.patch.object(bypasses, "_PATIENCE", 3):
        for _ in range(5):
            assert state.reached is not None
            layer(0)
    assert state.reached is None and not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.megatron
@on_ranks(2, cpu_only=True)
def test_the_summary_opens_with_the_bypassed_linears_before_and_after_the_first_step():
    models.start()
    mc2.enable(chunks=2)
    model = models.build()
    for layer in model.decoder.layers:
        multiply_by_the_weights(layer.mlp)
    models.gradients(model, models.tokens())
    for later in (lambda: None, torch.optim.SGD(model.parameters()).step, mc2.disable):
        later()
        assert mc2.report().summary.startswith("4 of the linears bypassed mc2")
    mc2.report(reset=True)
    assert mc2.report().summary == "No call has reached mc2."
